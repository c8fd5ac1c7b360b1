"""Tensor names as a tree, with runs of like layers folded into one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorgraft.errors import InputError
from tensorgraft.pattern import write_indices
from tensorgraft.text import counted, human_size, natural, printable

if TYPE_CHECKING:
    from tensorgraft.checkpoint import Checkpoint

_REPR_ROWS = 40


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


def fold(leaves: Iterable[tuple[str, Leaf]], depth: int = 64) -> Iterator[Row]:
    """The rows of the tree. Numbered siblings with equal contents become `{0..29}`."""
    root: dict[Any, Any] = {}
    for name, leaf in leaves:
        node = root
        for segment in name.split(".", depth):
            node = node.setdefault(segment, {})
        node[None] = leaf
    return _rows(_folded(root), "", 1)


def _folded(node: dict[Any, Any]) -> _Node:
    leaf = node.pop(None, None)
    if not node:
        return _Node(leaf, (), leaf.bytes if leaf else 0)
    children, numbered = [], {}
    for segment in sorted(node, key=natural) if len(node) > 1 else node:
        child = _folded(node[segment])
        if segment.isdecimal() and len(segment) < 18 and str(int(segment)) == segment:
            numbered.setdefault(child, []).append(int(segment))
        else:
            children.append((segment, 1, child))
    runs = [
        (f"{{{write_indices(indices)}}}" if indices[1:] else str(indices[0]), len(indices), child)
        for child, indices in numbered.items()
    ]
    size = sum(count * child.bytes for _, count, child in runs + children)
    return _Node(leaf, (*runs, *children), size + (leaf.bytes if leaf else 0))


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
