"""Products and sums, worked out in float64 and then rounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.deferred import Array
from tensorgraft.errors import EditError, refuse
from tensorgraft.ops.regrouping import Named, in_place_of, matches, operands
from tensorgraft.ops.reworking import reworked, rounded
from tensorgraft.ops.selection import Patterns, listed, refuse_quantised
from tensorgraft.ops.sizes import size_of
from tensorgraft.pattern import Template
from tensorgraft.tensor import Tensor
from tensorgraft.tensor.casting import widen
from tensorgraft.tensor.maths import Mapped, Product
from tensorgraft.tensor.reshaping import reshape


def matmul(
    checkpoint: Checkpoint,
    *patterns: Patterns,
    other: str | None = None,
    donor: Checkpoint | None = None,
    to: str | None = None,
    keep: bool = False,
    where: Patterns = None,
    exclude: Patterns = None,
) -> Checkpoint:
    """Replace each match by `match @ other`, under its own name or the one that `to` gives.

    `other` is a name to fill in from the match, here or in `donor`. The factors are used up
    unless `keep` is given.

    >>> both = tg.matmul(model, "*.down_proj", other="*.up_proj", to="*.both")
    >>> both["model.layers.0.mlp.both.weight"]
    <Tensor BF16 [8, 8]>
    """
    if other is None and donor is None:
        raise EditError("matmul needs `other`, the name of the right factor")

    def multiply(name: str, left: Tensor, right: Tensor) -> Tensor:
        return rounded(_matrix_product(left, right), name, left, right)

    step = {"op": "matmul", "other": other, "to": to, "keep": keep}
    return _paired(checkpoint, patterns, where, exclude, donor, step, multiply)


def scale(
    checkpoint: Checkpoint,
    *patterns: Patterns,
    by: float | str | None = None,
    power: float = 1,
    other: str | None = None,
    donor: Checkpoint | None = None,
    keep: bool = False,
    where: Patterns = None,
    exclude: Patterns = None,
) -> Checkpoint:
    """Multiply each match by a number or a size to some `power`, or by an `other` tensor.

    >>> gain = tg.from_arrays({"gain": np.array([2.0, 3.0])}, config={"hidden_size": 16})
    >>> tg.scale(gain, "gain", by="hidden_size", power=0.5)["gain"].numpy()
    array([ 8., 12.])
    """
    alone = other is None and donor is None
    if by is None and (alone or power != 1):
        raise EditError("scale needs `by`, a number or a size, or else an `other` tensor")
    base = size_of(checkpoint, by, "by") if isinstance(by, str) else 1 if by is None else by
    try:
        factor = _finite(math.pow(base, power), "by")
    except (ValueError, OverflowError):
        raise EditError(f"by: {base} to the `power` {power} is not a finite number") from None
    change = partial(_elementwise, partial(_product, factor))
    step = {"op": "scale", "by": factor, "other": other, "keep": keep}
    if alone:
        return reworked(checkpoint, patterns, where, exclude, step, change)
    return _paired(checkpoint, patterns, where, exclude, donor, step, change)


def add(
    checkpoint: Checkpoint,
    *patterns: Patterns,
    value: float | None = None,
    other: str | None = None,
    donor: Checkpoint | None = None,
    times: float = 1,
    keep: bool = False,
    where: Patterns = None,
    exclude: Patterns = None,
) -> Checkpoint:
    """Add to each match a `value`, or an `other` tensor, multiplied by `times`.

    With a `donor`, the other tensor is the donor's, and by default has the same name.

    >>> delta = tg.add(tuned, "*.mlp", donor=model, times=-1)
    >>> delta["model.layers.0.mlp.up_proj.weight"]
    <Tensor BF16 [16, 8]>
    """
    if (value is None) == (other is None and donor is None):
        raise EditError("add needs either a `value`, or a tensor from `other` or `donor`")
    times = _finite(times, "times")
    if value is not None:
        amount = _finite(value * times, "value")
        change = partial(_elementwise, partial(_shifted, amount))
        return reworked(
            checkpoint, patterns, where, exclude, {"op": "add", "value": amount}, change
        )
    step = {"op": "add", "other": other, "times": times, "keep": keep}
    change = partial(_elementwise, partial(_sum, times))
    return _paired(checkpoint, patterns, where, exclude, donor, step, change)


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """As in NumPy, a vector is a row on the left and a column on the right."""
    if 1 not in (left.ndim, right.ndim) or left.shape[-1:] != right.shape[-2:][:1]:
        return Product(left, right)
    product = Product(
        reshape(left, (1, *left.shape)) if left.ndim == 1 else left,
        reshape(right, (*right.shape, 1)) if right.ndim == 1 else right,
    )
    rows, columns = left.shape[-2:-1], right.shape[1:][-1:]
    return reshape(product, (*product.shape[:-2], *rows, *columns))


def _finite(number: float, key: str) -> float:
    if not math.isfinite(number):
        raise EditError(f"{key}: {number} is not a finite number")
    return float(number)


def _product(factor: float, values: Array, other: Array | None = None) -> Array:
    return widen(values) * (factor if other is None else factor * widen(other))


def _shifted(amount: float, values: Array) -> Array:
    return widen(values) + amount


def _sum(times: float, values: Array, other: Array) -> Array:
    return widen(values) + times * widen(other)


def _elementwise(function: Callable[..., Array], name: str, *tensors: Tensor) -> Tensor:
    """`function` of the tensors, with the shape and the dtype of the first."""
    result, first = Mapped(function, tensors), tensors[0]
    if result.shape != first.shape:
        raise EditError(f"{list(tensors[-1].shape)} does not broadcast to {list(first.shape)}")
    if not tensors[-1].dtype.floating:
        raise EditError(f"arithmetic needs floating values, not {tensors[-1].dtype}")
    return rounded(result, name, first)


def _paired(
    checkpoint: Checkpoint,
    patterns: tuple[Patterns, ...],
    where: Patterns,
    exclude: Patterns,
    donor: Checkpoint | None,
    step: Mapping[str, Any],
    combine: Callable[[str, Tensor, Tensor], Tensor],
) -> Checkpoint:
    """Each match combined with its partner. `step` holds `op`, `other`, `keep` and any `to`."""
    op, source = step["op"], checkpoint if donor is None else donor
    given = {"patterns": listed(*patterns), "where": listed(where), "exclude": listed(exclude)}
    chosen = operands(checkpoint, given["patterns"], op, given["where"], given["exclude"])
    found = list(matches(given["patterns"], chosen))

    def filled(text: str | None) -> dict[str, str]:
        template = None if text is None else Template(text)
        return {match.name: template.fill(match) if template else match.name for match in found}

    partners, targets = filled(step["other"]), filled(step.get("to"))
    refuse(
        f"cannot {op}: `other` names tensors that {source.input.name} does not have:",
        [f"{p!r}, for {name!r}" for name, p in partners.items() if p not in source.entries],
    )
    refuse_quantised(source, partners.values(), op)
    source.open_shards(partners.values())
    results: dict[tuple[Tensor, Tensor], Tensor] = {}  # what was tied stays tied
    made: dict[str, Named] = {}
    problems = []
    for name, entry in chosen.items():
        partner, target = source.entries[partners[name]], targets[name]
        pair = entry.tensor, partner.tensor
        try:
            if pair not in results:
                results[pair] = combine(target, *pair)
        except EditError as error:
            problems.append(f"{name!r} with {partners[name]!r}: {error}")
        else:
            entry = entry._replace(implied=entry.implied and target == name)
            made[name] = [(target, entry.holding(results[pair], partner))]
    refuse(f"cannot {op}:", problems)
    if step["keep"]:
        used = {name for name, target in targets.items() if name == target}
    else:
        used = {*chosen, *(partners.values() if donor is None else ())}
    entries = in_place_of(checkpoint, made, used, op)
    return checkpoint.edit({"op": op, **given, **step}, entries, using=[source])
