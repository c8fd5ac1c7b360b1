"""Finding tensors that are the same bytes under another name."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping

from tensorgraft.families.roles import role_of
from tensorgraft.models.diff.report import Renamed
from tensorgraft.tensor import Tensor, boxes, streaming, work
from tensorgraft.text import natural

Tensors = Mapping[str, Tensor]
Group = tuple[list[str], list[str]]  # names in A and in B that may be the same tensors

_SAMPLE_ELEMENTS = 1024
_NUMBERS = re.compile(r"(?<![^.])[0-9]+(?![^.])")

# Among tensors of equal content, such as norms that are all ones, like names go together.
_LIKENESSES: tuple[Callable[[str], Hashable], ...] = (
    lambda name: (*_NUMBERS.findall(name), *name.split(".")[-2:]),
    lambda name: (*_NUMBERS.findall(name), role_of(name)),
    lambda name: _NUMBERS.sub("", name),
    lambda name: None,
)


def find_renames(a: Tensors, b: Tensors) -> list[Renamed]:
    """Pair off the tensors of equal content. Only those that begin alike are read in full."""
    groups = _split(
        [(list(a), list(b))], lambda n: (a[n].dtype, a[n].shape), lambda n: (b[n].dtype, b[n].shape)
    )
    for fingerprint in (_sample, _digest):
        groups = [(olds, news) for olds, news in groups if len({*olds, *news}) > 1]
        found = _fingerprints(fingerprint, a, b, groups)
        groups = _split(groups, found[0].__getitem__, found[1].__getitem__)
    renamed: dict[str, str] = {}
    for likeness in _LIKENESSES:
        for olds, news in _split(groups, likeness, likeness):
            renamed.update(zip(sorted(olds, key=natural), sorted(news, key=natural), strict=False))
        taken = set(renamed.values())
        groups = [
            ([n for n in olds if n not in renamed], [n for n in news if n not in taken])
            for olds, news in groups
        ]
    return [Renamed(old, renamed[old]) for old in a if old in renamed]


def _split(
    groups: list[Group], key_a: Callable[[str], Hashable], key_b: Callable[[str], Hashable]
) -> list[Group]:
    """The parts of the groups whose keys agree, and which have a name on both sides."""
    parts: dict[Hashable, Group] = {}
    for number, group in enumerate(groups):
        for side, key in enumerate((key_a, key_b)):
            for name in group[side]:
                parts.setdefault((number, key(name)), ([], []))[side].append(name)
    return [part for part in parts.values() if all(part)]


def _fingerprints(
    fingerprint: Callable[[Tensor], bytes], a: Tensors, b: Tensors, groups: list[Group]
) -> list[dict[str, bytes]]:
    sides = [{n: side[n] for group in groups for n in group[i]} for i, side in enumerate((a, b))]
    tensors = list(dict.fromkeys(tensor for side in sides for tensor in side.values()))
    found = dict(zip(tensors, work.each(fingerprint, tensors), strict=True))
    return [{name: found[tensor] for name, tensor in side.items()} for side in sides]


def _sample(tensor: Tensor) -> bytes:
    first = next(boxes.cover(tensor.grid, _SAMPLE_ELEMENTS), None)
    return streaming.digest(streaming.computed(tensor, [] if first is None else [first]))


def _digest(tensor: Tensor) -> bytes:
    return streaming.digest(streaming.chunks(tensor))
