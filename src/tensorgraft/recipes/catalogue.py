"""The recipes and layouts that ship with the package, and which of them suit a checkpoint."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.ops.settings import config_conflicts

MAX_TENSORS = 5_000  # no model with a built-in layout comes near


def built_in(kind: str) -> dict[str, str]:
    """The path of each built-in "recipe" or "layout", by its name."""
    folder = os.path.join(os.path.dirname(__file__), "data", f"{kind}s")
    names = sorted(name for name in os.listdir(folder) if name.endswith(".toml"))
    return {name.removesuffix(".toml"): os.path.join(folder, name) for name in names}


def recognise(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """The built-in `layouts` whose names it has, and the `recipes` that start from them.

    Shapes are left to `check_layout`.
    """
    if len(checkpoint) > MAX_TENSORS:
        return {}
    names, layouts, recipes = _unnumbered(checkpoint), [], []
    for layout, path in built_in("layout").items():
        tables = _skimmed(path)
        if all(names.issuperset(_spellings(key)) for key in tables["step.shapes"]):
            keys = [*tables["step.shapes"], *tables["step.optional"]]
            if names <= {name for key in keys for name in _spellings(key)}:
                layouts.append(layout)
    if not layouts:
        return {}
    for recipe, path in built_in("recipe").items():
        tables = _skimmed(path)
        wanted = {key: json.loads(value) for key, value in tables["step.config"].items()}
        if json.loads(tables[""]["input_layout"]) in layouts:
            if not config_conflicts(checkpoint.config, wanted):
                recipes.append(recipe)
    return {"layouts": layouts, "recipes": recipes}


def _skimmed(path: str) -> dict[str, dict[str, str]]:
    """The `key = value` lines under each heading of one of our own files.

    Parsing these as TOML and compiling their patterns would make `info` a quarter slower.
    """
    tables: dict[str, dict[str, str]] = defaultdict(dict)
    heading = ""
    with open(path, encoding="utf-8") as file:
        for line in file:
            key, equals, value = line.partition(" = ")
            if line.startswith("["):
                heading = line.strip("[]\n")
            elif equals and not line.startswith("#"):
                tables[heading][key.strip('"')] = value
    return tables


def _spellings(pattern: str) -> set[str]:
    def expand(text: str) -> Iterator[str]:
        start, brace, rest = text.partition("{")
        choices, _, end = rest.partition("}")
        if brace:
            yield from (start + c + tail for c in choices.split(",") for tail in expand(end))
        else:
            yield text

    return _unnumbered(expand(pattern.replace("{i}", "0")))


def _unnumbered(names: Iterable[str]) -> set[str]:
    """The names as if every layer were layer 0."""
    return set(re.sub(r"\.[0-9]+\.", ".0.", "\0".join(names)).split("\0"))
