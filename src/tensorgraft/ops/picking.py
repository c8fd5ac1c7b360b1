"""Keeping and removing tensors."""

from __future__ import annotations

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.errors import PatternError
from tensorgraft.ops.selection import Patterns, choose, listed, refuse_parts


def find(
    checkpoint: Checkpoint, *patterns: Patterns, where: Patterns = None, exclude: Patterns = None
) -> list[str]:
    """The names that match, possibly none.

    >>> tg.find(model, "model.layers.1.self_attn.{q,k}_proj")
    ['model.layers.1.self_attn.q_proj.weight', 'model.layers.1.self_attn.k_proj.weight']
    """
    return choose(
        checkpoint,
        listed(*patterns),
        where=where,
        exclude=exclude,
        required=False,
        whole_groups=False,
    ).names


def select(
    checkpoint: Checkpoint, *patterns: Patterns, where: Patterns = None, exclude: Patterns = None
) -> Checkpoint:
    """Only the tensors that match. A part leaves behind the config, which describes the whole.

    >>> len(tg.select(model, "model.layers.0", where="*.mlp"))
    3
    """
    given = {"patterns": listed(*patterns), "where": listed(where), "exclude": listed(exclude)}
    chosen = choose(checkpoint, given["patterns"], where=given["where"], exclude=given["exclude"])
    held = {entry.tensor for entry in chosen.entries.values() if not entry.implied}
    is_whole = checkpoint.stored.keys() <= chosen.entries.keys()
    return checkpoint.edit(
        {"op": "select", **given},
        {name: entry for name, entry in chosen.entries.items() if entry.tensor in held},
        scope=(*checkpoint.scope, chosen.admits),
        config=checkpoint.config if is_whole else None,
        files=checkpoint.files if is_whole else {},
    )


def drop(
    checkpoint: Checkpoint, *patterns: Patterns, where: Patterns = None, exclude: Patterns = None
) -> Checkpoint:
    """All but the tensors that match.

    >>> tg.find(tg.drop(model, "*.mlp"), "*.mlp")
    []
    """
    given = {"patterns": listed(*patterns), "where": listed(where), "exclude": listed(exclude)}
    if not given["patterns"]:
        raise PatternError("drop needs a pattern")
    gone = choose(
        checkpoint,
        given["patterns"],
        where=given["where"],
        exclude=given["exclude"],
        whole_groups=False,
    )
    refuse_parts(checkpoint, gone.entries, "dropping")
    warnings = [
        f"{name} was not stored: the config ties it to the embedding, and a loader will restore it"
        for name, embedding, is_alias in checkpoint.config_ties
        if name in gone.entries and embedding not in gone.entries
        if not (is_alias or name in checkpoint)
    ]
    return checkpoint.edit(
        {"op": "drop", **given},
        {name: entry for name, entry in checkpoint.entries.items() if name not in gone.entries},
        scope=(*checkpoint.scope, lambda name: not gone.admits(name)),
        warnings=warnings,
    )
