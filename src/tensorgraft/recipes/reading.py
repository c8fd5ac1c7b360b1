"""Reading a recipe or a layout from TOML, and finding every mistake that shows without a model."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorgraft import storage
from tensorgraft.errors import Error, InputError, refuse
from tensorgraft.recipes import catalogue
from tensorgraft.recipes.steps import COMMON, LITERAL_NAMES, OPERATIONS, SYNONYMS, TEXT, WHOLE, Kind
from tensorgraft.text import did_you_mean, human_size, some

VERSION = 1
MAX_BYTES = 32_000_000  # a table of 100,000 names takes about 12 MB
MAX_STEPS = 100_000
RESERVED = ("allow_lossy", "root", "variant")  # the keywords of `run` that are not inputs

_TOP = {
    "version!": Kind(f"the number {VERSION}", WHOLE.read),
    "description": TEXT,
    "inputs": LITERAL_NAMES,
    "input_layout": TEXT,
    "output_layout": TEXT,
}


class Step(NamedTuple):
    number: int  # from 1
    op: str
    options: Mapping[str, Any]
    lossy: bool | str = False
    neutral: float | None = None
    missing_ok: bool = False


class Recipe(NamedTuple):
    name: str
    folder: str  # what its paths are relative to
    steps: Sequence[Step]
    description: str = ""
    inputs: Mapping[str, str] = {"model": ""}  # the first is the one edited
    input_layout: str | None = None
    output_layout: str | None = None


def load(given: str | os.PathLike[str], kind: str = "recipe", folder: str = "") -> Recipe:
    """A built-in recipe or layout by its name, one in a file, or one written out as text."""
    if not isinstance(given, (str, os.PathLike)):
        raise InputError(f"a {kind} is a name, a path or TOML text, not a {type(given).__name__}")
    if isinstance(given, str) and "\n" in given:
        return parse(given, f"<{kind}>", folder)
    built_in = catalogue.built_in(kind)
    path = located(os.fspath(given), folder)
    if given in built_in:
        with open(built_in[str(given)], "rb") as file:
            return parse(file.read(), str(given))
    if not os.path.lexists(path) and os.sep not in path and not path.lower().endswith(".toml"):
        raise InputError(
            f"{path!r} is neither a file nor a built-in {kind}"
            + (did_you_mean(path, built_in) or f"\n  the built-in ones are {some(built_in, 20)}")
        )
    source = storage.locate(path)
    if isinstance(source, storage.Folder):
        raise InputError(f"{path} is a folder; a {kind} is a TOML file or a built-in name")
    if source.size > MAX_BYTES:
        raise InputError(f"{path} is not a {kind}: it is larger than {human_size(MAX_BYTES)}")
    return parse(source.read(), source.name, os.path.dirname(path))


def descriptions() -> dict[str, dict[str, str]]:
    """What each of the built-in `recipes` and `layouts` is for."""
    return {
        f"{kind}s": {
            name: load(path).description for name, path in catalogue.built_in(kind).items()
        }
        for kind in ("recipe", "layout")
    }


def located(location: str, folder: str) -> str:
    """A location that a file in `folder` names."""
    return location if "://" in location else os.path.join(folder, os.path.expanduser(location))


def parse(text: str | bytes, name: str = "<recipe>", folder: str = "") -> Recipe:
    """The recipe in some TOML, or an error that lists all its mistakes."""
    data = _toml(text if isinstance(text, str) else _decoded(text, name), name)
    if type(data.get("version")) is int and data["version"] != VERSION:
        raise InputError(
            f"{name} has version {data['version']}, and this tensorgraft reads version {VERSION}"
        )
    problems: list[str] = []
    tables = data.pop("step", [])
    top = _checked(data, _TOP, "", problems, also=["step"])
    inputs = top["inputs"] = top.get("inputs") or {"model": ""}
    problems += [
        f"inputs: {key!r} cannot be the name of an input; use a word such as 'model'"
        for key in inputs
        if not key.replace("-", "_").isidentifier() or key in RESERVED
    ]
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        problems.append("each step starts with [[step]], in double brackets")
        tables = []
    if len(tables) > MAX_STEPS:
        raise InputError(f"{name} has more than {MAX_STEPS:,} steps")
    steps = [_step(number, table, inputs, problems) for number, table in enumerate(tables, 1)]
    refuse(f"{name} has mistakes:", [p.replace("\n", "\n  ") for p in problems], InputError)
    del top["version"]
    return Recipe(name, folder, steps, **top)


def _decoded(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name} is not UTF-8 text, at line {line}; save it as UTF-8") from None


def _toml(text: str, name: str) -> dict[str, Any]:
    lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    try:
        return tomllib.loads("\n".join(lines))
    except ValueError as error:
        # Escapes show the no-break space or the curly quote that pasted text often has.
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        quoted = f"\n  {lines[int(place[1]) - 1]!a:.200}" if place else ""
        raise InputError(f"{name} is not valid TOML: {error}{quoted}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None


def _step(
    number: int, table: dict[str, Any], inputs: Mapping[str, str], problems: list[str]
) -> Step:
    op = table.pop("op", None)
    if not isinstance(op, str) or op not in OPERATIONS:
        word = str(op).lower()
        near = did_you_mean(SYNONYMS.get(word, word), OPERATIONS)
        hint = near or f"\n  the choices are {some(OPERATIONS, 30)}"
        fault = "is missing" if op is None else f"is {op!r}, which is not an operation"
        problems.append(f"step {number}: key 'op' {fault}{hint}")
        return Step(number, "", {})
    if "pattern" not in table and "patterns" in table:
        table["pattern"] = table.pop("patterns")
    place = f"step {number} ({op}): "
    options = _checked(table, OPERATIONS[op] | ({} if op == "expect" else COMMON), place, problems)
    if "donor" in options and options["donor"] not in inputs:
        problems.append(
            f"{place}key 'donor': {options['donor']!r} is not among the [inputs]: {some(inputs)}"
        )
    if "neutral" in options and not options.get("lossy"):
        problems.append(f"{place}key 'neutral' means nothing without 'lossy'")
    common = {key: options.pop(key) for key in COMMON if key in options}
    return Step(number, op, options, **common)


def _checked(
    table: Mapping[str, Any],
    keys: Mapping[str, Kind],
    place: str,
    problems: list[str],
    also: Sequence[str] = (),
) -> dict[str, Any]:
    """The values of a table that are right. What is wrong goes to `problems`."""
    kinds = {key.removesuffix("!"): kind for key, kind in keys.items()}
    values = {}
    for key, value in table.items():
        if key not in kinds:
            known = [*kinds, *also]
            hint = did_you_mean(key, known) or f"\n  the keys are {some(known, 30)}"
            problems.append(f"{place}unknown key {key!r}{hint}")
            continue
        if value == [] and f"{key}!" in keys:
            problems.append(f"{place}key {key!r} is empty")
            continue
        try:
            values[key] = kinds[key].read(value)
        except TypeError:
            problems.append(f"{place}key {key!r} takes {kinds[key].wanted}, not {value!r:.80}")
        except RecursionError:
            problems.append(f"{place}key {key!r} is nested too deeply")
        except Error as error:
            problems.append(f"{place}key {key!r}: {error}")
    problems += [
        f"{place}key {key!r} is missing; it takes {kind.wanted}"
        for key, kind in kinds.items()
        if f"{key}!" in keys and key not in table
    ]
    return values
