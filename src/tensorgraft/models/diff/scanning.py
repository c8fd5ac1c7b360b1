"""One pass over pairs of tensors. Equal blocks cost a comparison of bytes, and no arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from tensorgraft.deferred import np
from tensorgraft.models.diff.measuring import Settings, Sums, add_changed, add_unchanged
from tensorgraft.tensor import Tensor, streaming, work
from tensorgraft.tensor.boxes import Box
from tensorgraft.tensor.scanning import arithmetic, read_run, runs


class Pair(NamedTuple):
    """Two tensors of one shape. If either is packed, they have one dtype."""

    a: Tensor
    b: Tensor


class _Run(NamedTuple):
    pair: Pair
    sums: Sums | None  # None if no byte differs
    skipped: int  # the equal blocks before the first that differs, which the sums leave out


def measure(pairs: Iterable[Pair], settings: Settings) -> dict[Pair, Sums]:
    """The sums of each pair whose bytes differ. Of a packed pair, they say only that."""
    pairs = list(dict.fromkeys(pairs))
    advance = work.meter("comparing", sum(pair.a.nbytes for pair in pairs))
    for side in zip(*pairs, strict=True):
        streaming.expect(side)
    tasks = ((pair, run) for pair in pairs for run in runs(*pair))
    found: dict[Pair, Sums] = {}
    skipped: dict[Pair, list[int]] = {}
    for pair, sums, count in work.each(lambda task: _scan(*task, settings, advance), tasks):
        skipped.setdefault(pair, []).append(count)
        if sums and found.setdefault(pair, sums) is not sums:
            found[pair].add(sums)
    # Only now is it known which tensors need the norm of their equal blocks.
    wanted = {p: skipped[p] for p in found if any(skipped[p]) and not p.a.dtype.packed}
    for pair, sums in work.each(lambda task: _norm(*task), _skipped_blocks(wanted)):
        found[pair].add(sums)
    return found


def _scan(pair: Pair, run: list[Box], settings: Settings, advance: Callable[[int], None]) -> _Run:
    a, b = pair
    sums, skipped = None, 0
    with ExitStack() as stack:
        for box, old, new in zip(run, read_run(a, run), read_run(b, run), strict=True):
            advance(len(old))
            if a.dtype == b.dtype and old == new:
                if sums is None:
                    skipped += 1
                else:
                    add_unchanged(sums, np.frombuffer(old, a.dtype.numpy))
                continue
            if a.dtype.packed:
                return _Run(pair, Sums(), skipped)
            if sums is None:
                sums = Sums()
                stack.enter_context(arithmetic())  # only now, as it imports NumPy
            values = np.frombuffer(old, a.dtype.numpy), np.frombuffer(new, b.dtype.numpy)
            add_changed(sums, *values, box[0] if box else range(1), settings)
    return _Run(pair, sums, skipped)


def _skipped_blocks(counts: dict[Pair, list[int]]) -> Iterator[tuple[Pair, list[Box]]]:
    for pair in counts:
        for run, count in zip(runs(*pair), counts[pair], strict=True):
            if count:
                yield pair, run[:count]


def _norm(pair: Pair, blocks: list[Box]) -> tuple[Pair, Sums]:
    sums = Sums()
    with arithmetic():
        for box in blocks:
            add_unchanged(sums, pair.a.read(box))
    return pair, sums
