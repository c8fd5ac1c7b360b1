"""Numbered tensors as one with an axis more, and back."""

from __future__ import annotations

from collections.abc import Sequence

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.errors import EditError
from tensorgraft.ops.regrouping import combined, divided
from tensorgraft.ops.selection import Patterns, listed
from tensorgraft.ops.slots import MAX_VALUES
from tensorgraft.tensor import Tensor, views


def stack(
    checkpoint: Checkpoint, *patterns: Patterns, to: str, axis: int = 0, exclude: Patterns = None
) -> Checkpoint:
    """Stack the tensors that `to` gives one name along a new axis, in numeric order.

    >>> tg.stack(model, "model.layers.{i}.mlp", to="mlps")["mlps.up_proj.weight"]
    <Tensor BF16 [4, 16, 8]>
    """

    def join(parts: Sequence[Tensor]) -> Tensor:
        kinds = dict.fromkeys(f"{part.dtype} {list(part.shape)}" for part in parts)
        if len(kinds) > 1:
            raise EditError(f"the parts differ: {' and '.join(list(kinds)[:2])}")
        return views.stack(parts, axis)

    given = listed(*patterns)
    step = {"op": "stack", "patterns": given, "exclude": listed(exclude), "to": to, "axis": axis}
    return checkpoint.edit(step, combined(checkpoint, given, exclude, to, join, "stack"))


def unstack(
    checkpoint: Checkpoint,
    *patterns: Patterns,
    to: Patterns,
    axis: int = 0,
    exclude: Patterns = None,
) -> Checkpoint:
    """One tensor for each position of an axis. A new word in braces in `to` numbers them.

    >>> tg.unstack(model, "model.embed_tokens", to="token.{t}")["token.31.weight"]
    <Tensor BF16 [8]>
    """

    def cut(tensor: Tensor) -> list[Tensor]:
        at = views.axis_of(tensor, axis)
        if not 0 < tensor.shape[at] <= MAX_VALUES:
            raise EditError(f"`axis` {at} of {list(tensor.shape)} must have 1 to {MAX_VALUES:,}")
        return [tensor[(*[slice(None)] * at, index)] for index in range(tensor.shape[at])]

    given = listed(*patterns)
    step = {"op": "unstack", "patterns": given, "exclude": listed(exclude), "to": listed(to)}
    entries = divided(checkpoint, given, exclude, to, cut, "unstack")
    return checkpoint.edit({**step, "axis": axis}, entries)
