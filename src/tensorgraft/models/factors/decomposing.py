"""From matrices to factor pairs, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorgraft.checkpoint import Checkpoint, Entry
from tensorgraft.deferred import Array
from tensorgraft.dtypes import DType
from tensorgraft.errors import EditError, PatternError, refuse
from tensorgraft.models.factors.pairs import (
    ORDER_KEY,
    Pair,
    find_pairs,
    members,
    sound_pairs,
    unfit,
)
from tensorgraft.ops.selection import Patterns, choose, listed, refuse_quantised
from tensorgraft.pattern import Pattern
from tensorgraft.tensor import Tensor, casting, work
from tensorgraft.tensor.maths import Mapped, Product
from tensorgraft.tensor.spilling import Spill
from tensorgraft.tensor.svd import Approximation, approximate, check_counts
from tensorgraft.text import counted, some

MAX_NODES = 10_000


def decompose_factors(
    checkpoint: Checkpoint,
    *patterns: Patterns,
    rank: int,
    nodes: int = 1,
    where: Patterns = None,
    exclude: Patterns = None,
) -> Checkpoint:
    """Replace each matrix `<layer>.weight` that matches by `<layer>.nodes.<n>.{0,1}`, by SVD.

    Each further node factors what the earlier ones left. A rank above a matrix's own means its
    full rank. This reads the matrices, one at a time; `details["layers"]` has errors and sizes.

    >>> small = tg.decompose_factors(model, "*.up_proj", rank=2)
    >>> [small[f"model.layers.0.mlp.up_proj.nodes.0.{i}"].shape for i in (0, 1)]
    [(16, 2), (2, 8)]
    """
    given = {"patterns": listed(*patterns), "where": listed(where), "exclude": listed(exclude)}
    check_counts(rank=rank, nodes=nodes)
    if nodes > MAX_NODES:
        raise EditError(f"nodes may be at most {MAX_NODES:,}, not {nodes:,}")
    names = _matrices(checkpoint, **given)
    tensors = {checkpoint[name]: name for name in reversed(names)}
    advance = work.meter("decomposing", sum(tensor.nbytes for tensor in tensors))
    spill, found = Spill(), {}
    for tensor, name in reversed(tensors.items()):
        own = min(rank, *tensor.shape)
        found[tensor] = approximate(tensor, own, tensor.dtype, spill, name=repr(name), count=nodes)
        advance(tensor.nbytes)

    rows = {name: _row(name, checkpoint[name], found[checkpoint[name]]) for name in names}
    entries: dict[str, Entry] = {}
    for name, entry in checkpoint.entries.items():
        if name not in rows:
            entries[name] = entry
            continue
        for node, pair in enumerate(found[entry.tensor].pairs):
            for member, factor in enumerate(pair):
                held = entry.holding(factor)._replace(implied=False)
                entries[f"{rows[name]['name']}.nodes.{node}.{member}"] = held
    warnings = []
    if larger := [row["name"] for row in rows.values() if row["size"] >= 1]:
        count = counted(len(larger), "layer")
        warnings.append(f"the factors of {count} are no smaller than the matrix: {some(larger, 2)}")
    if checkpoint.config is not None:
        warnings.append("transformers does not read factor pairs; `factors merge` undoes them")
    return checkpoint.edit(
        {"op": "decompose_factors", **given, "rank": rank, "nodes": nodes},
        entries,
        metadata={**checkpoint.metadata, ORDER_KEY: "01"},
        warnings=warnings,
        details={"layers": list(rows.values())},
    )


def _matrices(
    checkpoint: Checkpoint, patterns: list[str], where: list[str], exclude: list[str]
) -> list[str]:
    """The weights that match and are matrices; biases and norms beside them stay."""
    if not patterns:
        raise PatternError("decompose needs a pattern; '*_proj' matches a Llama's projections")
    chosen = choose(checkpoint, patterns, where=where, exclude=exclude).names
    refuse_quantised(checkpoint, chosen, "decompose")
    checkpoint.open_shards(chosen)
    names = [name for name in chosen if name.endswith(".weight") and checkpoint[name].ndim == 2]
    problems = [
        f"{pattern.text!r} matches no matrix named <layer>.weight, only "
        + some(f"{name} {list(checkpoint[name].shape)}" for name in matched)
        for pattern in map(Pattern, patterns)
        if (matched := pattern.filter(chosen)) and not pattern.filter(names)
    ]
    problems += [f"{name!r} {reason}" for name in names if (reason := unfit(checkpoint[name]))]
    factored = members(checkpoint)
    problems += [
        f"{n!r} has factors already" for n in names if n.removesuffix(".weight") in factored
    ]
    layers = find_pairs(checkpoint, None).layers
    if swapped := [layer for layer, pairs in layers.items() if pairs[0].left.endswith("1")]:
        problems.append(f"new pairs have the order 01, but those of {some(swapped, 2)} have 10")
    refuse("cannot decompose:", problems)
    return names


def _row(name: str, matrix: Tensor, found: Approximation) -> dict[str, Any]:
    parameters = sum(factor.size for pair in found.pairs for factor in pair)
    return {
        "name": name.removesuffix(".weight"),
        "shape": list(matrix.shape),
        "rank": found.pairs[0][0].shape[1],
        "nodes": len(found.pairs),
        "error": found.error,
        "parameters": parameters,
        "dense_parameters": matrix.size,
        "size": parameters / matrix.size,
    }


def merge_factors(
    checkpoint: Checkpoint, *, order: str | None = None, dtype: object = None, clamp: bool = False
) -> Checkpoint:
    """Multiply the factor pairs back into `<layer>.weight`, in float64, rounding once.

    The weights have `dtype`, or else that of their factors.

    >>> small = tg.decompose_factors(model, "*.up_proj", rank=2)
    >>> tg.merge_factors(small)["model.layers.0.mlp.up_proj.weight"]
    <Tensor BF16 [16, 8]>
    """
    layers = sound_pairs(checkpoint, order, "merge the factors of")
    refuse(
        "cannot merge onto a weight that is there already; drop it or its factors:",
        [repr(f"{layer}.weight") for layer in layers if f"{layer}.weight" in checkpoint],
    )
    target = None if dtype is None else DType.parse(dtype)
    layer_of = {name: layer for layer, pairs in layers.items() for p in pairs for name in p[1:]}
    products: dict[tuple[Tensor, ...], Tensor] = {}  # so that tied factors give tied weights
    entries: dict[str, Entry] = {}
    for name, entry in checkpoint.entries.items():
        if name not in layer_of:
            entries.setdefault(name, entry)
        elif name == layers[layer_of[name]][0].left:
            weight, parts = f"{layer_of[name]}.weight", _parts(checkpoint, layers[layer_of[name]])
            factors = tuple(part.tensor for part in parts)
            if factors not in products:
                products[factors] = _product(factors, target, clamp, weight)
            entries[weight] = entry.holding(products[factors], *parts)
    return checkpoint.edit(
        {"op": "merge_factors", "order": order, "dtype": target, "clamp": clamp},
        entries,
        metadata={key: value for key, value in checkpoint.metadata.items() if key != ORDER_KEY},
        details={"merged": list(layers), "pairs": len(layer_of) // 2},
    ).with_implied_ties()


def _parts(checkpoint: Checkpoint, pairs: Sequence[Pair]) -> list[Entry]:
    return [checkpoint.entries[name] for pair in pairs for name in (pair.left, pair.right)]


def _product(factors: Sequence[Tensor], dtype: DType | None, clamp: bool, name: str) -> Tensor:
    terms = list(map(Product, factors[::2], factors[1::2]))
    if dtype is None:
        dtypes = {factor.dtype for factor in factors}
        dtype = (
            dtypes.pop() if len(dtypes) == 1 else DType.F64 if DType.F64 in dtypes else DType.F32
        )
    total = terms[0] if len(terms) == 1 else Mapped(_sum, terms)
    return casting.cast(total, dtype, clamp=clamp, name=f"the product {name!r}")


def _sum(first: Array, *rest: Array) -> Array:
    return sum(rest, first)
