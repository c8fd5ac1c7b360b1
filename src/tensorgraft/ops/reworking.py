"""What the operations share that turn each tensor into another under the same name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.dtypes import DType
from tensorgraft.errors import EditError
from tensorgraft.ops.regrouping import operands
from tensorgraft.ops.selection import Patterns, listed, transformed
from tensorgraft.tensor import Tensor, casting


def reworked(
    checkpoint: Checkpoint,
    patterns: tuple[Patterns, ...],
    where: Patterns,
    exclude: Patterns,
    step: Mapping[str, Any],
    change: Callable[[str, Tensor], Tensor],
) -> Checkpoint:
    """The checkpoint with `change` applied to every match. `step` names the `op`."""
    op = step["op"]
    given = {"patterns": listed(*patterns), "where": listed(where), "exclude": listed(exclude)}
    chosen = operands(checkpoint, given["patterns"], op, given["where"], given["exclude"])
    entries = transformed(checkpoint, chosen, change, f"cannot {op}:")
    return checkpoint.edit({"op": op, **given, **step}, entries)


def rounded(result: Tensor, name: str, *operands: Tensor) -> Tensor:
    """A float64 result in the narrowest dtype that holds the values of all its operands."""
    dtypes = {operand.dtype for operand in operands}
    if unfit := dtypes - set(casting.TARGETS):
        raise EditError(f"arithmetic needs F64, F32, F16 or BF16, not {min(unfit)}")
    widest = DType.F64 if DType.F64 in dtypes else DType.F32
    return casting.cast(result, dtypes.pop() if len(dtypes) == 1 else widest, name=repr(name))
