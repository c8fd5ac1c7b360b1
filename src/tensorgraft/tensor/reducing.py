"""Sums, means and extremes along the last axes."""

from __future__ import annotations

import math

from tensorgraft.deferred import Array, np
from tensorgraft.dtypes import DType
from tensorgraft.errors import EditError
from tensorgraft.tensor import boxes, work
from tensorgraft.tensor.base import Tensor
from tensorgraft.tensor.boxes import Box
from tensorgraft.tensor.casting import widen
from tensorgraft.tensor.reshaping import reshape

# Each reduction, with the NumPy function that combines two terms.
REDUCTIONS = {"mean": "add", "sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}

# Terms are combined in runs of this many, whatever box is asked for, so that no result depends
# on the block size or the number of threads.
_TERMS = 1024


class Reduced(Tensor):
    """A reduction of the last `count` axes, in float64."""

    dtype = DType.F64

    def __init__(self, tensor: Tensor, reduction: str, count: int = 1) -> None:
        kept = tensor.ndim - count
        self.shape, self.terms = tensor.shape[:kept], math.prod(tensor.shape[kept:])
        if not self.terms:
            raise EditError(f"an axis of length 0 has no {reduction}")
        self.inputs, self.reduction = (reshape(tensor, (*self.shape, self.terms)),), reduction

    @property
    def footprint(self) -> int:
        return 16  # a read takes its input in parts, whatever the size of the box

    @property
    def scattered(self) -> bool:
        return False

    def read(self, box: Box) -> Array:
        tensor, combine = self.inputs[0], getattr(np, REDUCTIONS[self.reduction])
        at_once = min(work.BLOCK_BYTES, work.current().share // (2 * tensor.footprint + 16))
        values = np.empty(boxes.shape_of(box))
        for part in boxes.cover(values.shape, max(1, at_once // min(self.terms, _TERMS))):
            where = tuple(axis[r.start : r.stop] for axis, r in zip(box, part, strict=True))
            total = None
            for start in range(0, self.terms, _TERMS):
                terms = widen(tensor.read((*where, range(start, min(start + _TERMS, self.terms)))))
                with np.errstate(all="ignore"):
                    run = combine.reduce(terms, axis=-1)
                    total = run if total is None else combine(total, run)
            values[boxes.slices(part)] = total
        if self.reduction == "mean":
            values /= self.terms
        return values
