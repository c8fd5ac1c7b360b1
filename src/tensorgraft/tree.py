"""Tensor names as a tree, with runs of like layers folded into one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from tensorgraft.errors import InputError
from tensorgraft.pattern import write_indices
from tensorgraft.text import counted, human_size, natural, printable

if TYPE_CHECKING:
    from tensorgraft.checkpoint import Checkpoint

_REPR_ROWS = 40
_MAX_DEPTH = 64
_PLAIN_SEGMENTS = re.compile(r"\.(?:[^.0-9][^.]*\.)+")


class Leaf(NamedTuple):
    dtype: str | None = None  # None where the tensor's shard is absent
    shape: Sequence[int] | None = None
    bytes: int = 0


class Row(NamedTuple):
    label: str  # indented by its depth
    leaf: Leaf | None
    bytes: int  # of all the tensors that it stands for


class _Node(NamedTuple):
    leaf: Leaf | None
    children: tuple[tuple[str, int, _Node], ...]  # label, how many were folded, one of them
    bytes: int


# The names beneath a node, each with the dot that follows the node's own name, and their leaves.
_Members = tuple[tuple[str, Leaf], ...]


def fold(leaves: Iterable[tuple[str, Leaf]]) -> Iterator[Row]:
    """The rows of the tree. Numbered siblings with equal contents become `{0..29}`."""

    @cache  # like layers are worked out once
    def node(members: _Members, depth: int) -> _Node:
        leaf = next((leaf for rest, leaf in members if not rest), None)
        children: list[tuple[str, int, _Node]] = []
        numbered: dict[_Node, list[int]] = {}
        for segment, inside in _by_next_segment(members, depth).items():
            child = node(tuple(inside), depth + 1)
            if segment.isdecimal() and len(segment) < 18 and str(int(segment)) == segment:
                numbered.setdefault(child, []).append(int(segment))
            else:
                children.append((segment, 1, child))
        runs = [
            (f"{{{write_indices(found)}}}" if found[1:] else str(found[0]), len(found), child)
            for child, found in numbered.items()
        ]
        size = sum(count * child.bytes for _, count, child in runs + children)
        return _Node(leaf, (*runs, *children), size + (leaf.bytes if leaf else 0))

    return _rows(node(tuple((f".{name}", leaf) for name, leaf in leaves), 0), "", 1)


def _by_next_segment(members: _Members, depth: int) -> dict[str, list[tuple[str, Leaf]]]:
    """Segments that all members share are taken at once, short of a number, which may fold."""
    names = [rest for rest, _ in members if rest]
    shared = _PLAIN_SEGMENTS.match(os.path.commonprefix(names))  # noqa: RUF071
    start = shared.end() - 1 if shared else 1
    groups: dict[str, list[tuple[str, Leaf]]] = {}
    for rest, leaf in members:
        if rest:
            cut = rest.find(".", start) if depth < _MAX_DEPTH else -1
            segment, rest = (rest[1:], "") if cut < 0 else (rest[1:cut], rest[cut:])
            groups.setdefault(segment, []).append((rest, leaf))
    return {segment: groups[segment] for segment in sorted(groups, key=natural)}


def _rows(node: _Node, indent: str, times: int) -> Iterator[Row]:
    for label, count, child in node.children:
        while child.leaf is None and len(child.children) == 1:
            segment, inner, child = child.children[0]
            label, count = f"{label}.{segment}", count * inner
        yield Row(indent + label, child.leaf, times * count * child.bytes)
        yield from _rows(child, indent + "  ", times * count)


def describe(checkpoint: Checkpoint) -> str:
    """The `repr` of a checkpoint."""

    def leaf(name: str) -> Leaf:
        try:
            return Leaf(checkpoint[name].dtype, checkpoint[name].shape, checkpoint[name].nbytes)
        except InputError:
            return Leaf()

    leaves = {name: leaf(name) for name in checkpoint}
    size = sum({checkpoint[name]: leaf.bytes for name, leaf in leaves.items()}.values())
    rows = list(fold(leaves.items()))
    width = max((len(row.label) for row in rows[:_REPR_ROWS]), default=0)
    totals = f"{counted(len(leaves), 'tensor')}, {human_size(size)}"
    lines = [f"<Checkpoint {checkpoint.input.name}: {totals}>"]
    for label, found, _ in rows[:_REPR_ROWS]:
        about = f"{found.dtype} {list(found.shape or ())}" if found and found.dtype else ""
        lines.append(f"  {label:{width}}  {about}".rstrip())
    if len(rows) > _REPR_ROWS:
        lines.append(f"  and {counted(len(rows) - _REPR_ROWS, 'more row')}")
    return "\n".join(map(printable, lines))
