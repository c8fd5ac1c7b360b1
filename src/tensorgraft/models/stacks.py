"""The stacks of layers in a model's names, and the part of its config that describes each."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from tensorgraft.families import layers as tables
from tensorgraft.families.roles import STACKS

Config = Mapping[str, Any]

_NUMBERED = re.compile(r"((?:[^.]*\.)*?)(0|[1-9][0-9]{0,8})(?=\.|\Z)")


@dataclass(frozen=True)
class Stack:
    """Numbered modules. Those inside another numbered module are not a stack of their own."""

    prefix: str  # up to the number: `model.layers.`
    layers: Mapping[int, list[str]]  # the names in each

    @property
    def name(self) -> str:
        return self.prefix[:-1]

    @property
    def word(self) -> str:
        """The last part of its name."""
        return self.name.rpartition(".")[2]

    @property
    def size(self) -> int:
        """The number of tensors."""
        return sum(map(len, self.layers.values()))

    @property
    def is_whole(self) -> bool:
        """Whether its numbers run from 0 without a gap."""
        return max(self.layers) == len(self.layers) - 1

    @property
    def is_named_so(self) -> bool:
        """Whether its name calls it a stack of layers, as that of `mlp.0`, `mlp.2` does not."""
        return self.word in STACKS

    @property
    def is_decoder(self) -> bool:
        sides = [word for word in words(self.name) if word in ("encoder", "decoder", "dec")]
        return bool(sides) and sides[-1] != "encoder"

    def inside(self, name: str) -> str:
        """What follows the number in one of its names: `.mlp.up_proj.weight`."""
        return name[len(self.prefix) :].lstrip("0123456789")


def find_stacks(names: Iterable[str]) -> list[Stack]:
    found: dict[str, dict[int, list[str]]] = {}
    for name in names:
        if numbered := _NUMBERED.match(name):
            found.setdefault(numbered[1], {}).setdefault(int(numbered[2]), []).append(name)
    return [Stack(prefix, layers) for prefix, layers in found.items()]


def words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())


def is_number(value: object) -> TypeGuard[int]:
    return type(value) is int


@dataclass(frozen=True)
class Section:
    """The fields of a config, of a tower's config inside it, or of a GGUF architecture."""

    fields: Config
    family: str
    path: tuple[str, ...] = ()
    prefix: str = ""  # of each of a GGUF file's keys

    @staticmethod
    def of(config: Config, tower: str = "") -> Section:
        """The outermost section."""
        architecture = config.get("general.architecture")
        if not isinstance(architecture, str):
            return Section(config, _family(config, "this model"))
        prefix = f"{architecture}.{tower}"
        fields = {k.removeprefix(prefix): v for k, v in config.items() if k.startswith(prefix)}
        return Section(fields, f"gguf/{architecture}", prefix=prefix)

    @property
    def is_gguf(self) -> bool:
        return bool(self.prefix)

    def label(self, key: str) -> str:
        """A field as a message names it."""
        return ".".join([*self.path, self.prefix + key])

    def children(self) -> Iterator[Section]:
        for key, value in self.fields.items():
            if isinstance(value, Mapping):
                family = _family(value, f"{self.family}_{key.removesuffix('_config')}")
                yield Section(value, family, (*self.path, key))

    def walk(self) -> Iterator[Section]:
        """This section and all those inside it."""
        yield self
        for child in self.children():
            yield from child.walk()

    def numbers(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that hold a whole number."""
        return [key for key in keys if is_number(self.fields.get(key))]

    def marks(self, causes: Iterable[str]) -> list[str]:
        """Those of `causes` that are this section's family, or a field of it that is set."""
        return [cause for cause in causes if cause == self.family or self.fields.get(cause)]

    def counts(self, stack: Stack) -> list[str]:
        """The fields that could give a stack's length, the most specific first."""
        own = self.numbers([tables.OWN_COUNTS.get(stack.word, "")])
        decoder = self.numbers(tables.DECODER_COUNTS) if stack.is_decoder else []
        return own or decoder or self.numbers(tables.COUNTS)

    def extra_layers(self) -> int:
        """How many layers for predicting further tokens may follow the others."""
        return next((max(0, self.fields[key]) for key in self.numbers(tables.EXTRA_COUNTS)), 0)

    def gives_length(self, key: str, stack: Stack) -> bool:
        uncounted = 0 if self.is_gguf else self.extra_layers()
        return bool(0 <= len(stack.layers) - self.fields[key] <= uncounted)

    def updated(self, config: Config, changes: Config) -> dict[str, Any]:
        """The whole config, with these changes made in this section."""
        if not self.path:
            return {**config, **{self.prefix + key: value for key, value in changes.items()}}
        first, inner = self.path[0], replace(self, path=self.path[1:])
        return {**config, first: inner.updated(config[first], changes)}


def _family(fields: Config, default: str) -> str:
    return str(fields.get("model_type") or fields.get("_class_name") or default)


def section_of(config: Config, stack: Stack) -> Section:
    """The tower that a stack's name points to; failing that, the language model."""
    section = Section.of(config, tables.GGUF_TOWERS.get(stack.name, ""))
    named = words(stack.name)
    while children := list(section.children()):
        places = [(place, child) for child in children if (place := _place(child, named))]
        text = [child for child in children if child.path[-1] in tables.TEXT_SECTIONS]
        if not places and not text:
            break
        section = min(places, key=lambda pair: pair[0])[1] if places else text[0]
    return section


def _place(section: Section, named: list[str]) -> tuple[int, int] | None:
    """Where a name first mentions a section, and how poorly the rest of its key fits."""
    key = [word for word in words(section.path[-1]) if word != "config"]
    if not key or not (section.path[-1].endswith("_config") or section.numbers(tables.COUNTS)):
        return None
    if named[: len(key)] == key:
        return 0, -len(key)
    spellings = next((s for s in tables.TOWER_WORDS.values() if key[0] in s), key[:1])
    at = next((i for i, word in enumerate(named) if word in spellings), None)
    return None if at is None else (at, sum(word not in named for word in key[1:]))
