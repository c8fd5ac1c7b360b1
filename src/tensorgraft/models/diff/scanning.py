"""One pass over pairs of tensors. Equal blocks cost a comparison of bytes, and no arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

from tensorgraft.deferred import np
from tensorgraft.models.diff.measuring import Settings, Sums, add_changed, add_unchanged
from tensorgraft.tensor import Tensor, streaming, work
from tensorgraft.tensor.boxes import Box
from tensorgraft.tensor.maths import single_threaded_blas
from tensorgraft.tensor.scanning import read_run, runs


class Pair(NamedTuple):
    """Two tensors of one shape. If either is packed, they have one dtype."""

    a: Tensor
    b: Tensor


_Task = tuple[Pair, list[Box]]


class _Run(NamedTuple):
    pair: Pair
    sums: Sums | None  # None if no byte differs
    skipped: int  # the equal blocks before the first that differs, which the sums leave out


def measure(pairs: Iterable[Pair], settings: Settings) -> dict[Pair, Sums]:
    """The sums of each pair whose bytes differ. Of a packed pair, they say only that."""
    pairs = list(dict.fromkeys(pairs))
    for side in zip(*pairs, strict=True):
        streaming.expect(side)
    found: dict[Pair, Sums] = {}
    skipped: dict[Pair, list[int]] = {}
    with ExitStack() as stack:
        scan = partial(
            _scan,
            settings=settings,
            advance=work.meter("comparing", sum(pair.a.nbytes for pair in pairs)),
            # Limiting BLAS imports NumPy, which equal models never need.
            limit_blas=cache(lambda: stack.enter_context(single_threaded_blas())),
        )
        tasks = ((pair, run) for pair in pairs for run in runs(*pair))
        for pair, sums, count in work.each(scan, tasks):
            skipped.setdefault(pair, []).append(count)
            if sums and found.setdefault(pair, sums) is not sums:
                found[pair].add(sums)
        # Only now is it known which tensors need the norm of their equal blocks.
        wanted = {p: skipped[p] for p in found if any(skipped[p]) and not p.a.dtype.packed}
        for pair, sums in work.each(_norm, _skipped_blocks(wanted)):
            found[pair].add(sums)
    return found


def _scan(
    task: _Task,
    settings: Settings,
    advance: Callable[[int], None],
    limit_blas: Callable[[], None],
) -> _Run:
    pair, run = task
    a, b = pair
    sums, skipped = None, 0
    for box, old, new in zip(run, read_run(a, run), read_run(b, run), strict=True):
        advance(len(old))
        same = a.dtype == b.dtype and old == new
        if same and sums is None:
            skipped += 1
            continue
        sums = sums or Sums()
        if a.dtype.packed:
            break
        limit_blas()
        values = np.frombuffer(old, a.dtype.numpy), np.frombuffer(new, b.dtype.numpy)
        with np.errstate(all="ignore"):
            if same:
                add_unchanged(sums, values[0])
            else:
                add_changed(sums, *values, box[0] if box else range(1), settings)
    return _Run(pair, sums, skipped)


def _skipped_blocks(counts: dict[Pair, list[int]]) -> Iterator[_Task]:
    for pair in counts:
        for run, count in zip(runs(*pair), counts[pair], strict=True):
            if count:
                yield pair, run[:count]


def _norm(task: _Task) -> tuple[Pair, Sums]:
    pair, blocks = task
    sums = Sums()
    with np.errstate(all="ignore"):
        for box in blocks:
            add_unchanged(sums, pair.a.read(box))
    return pair, sums
