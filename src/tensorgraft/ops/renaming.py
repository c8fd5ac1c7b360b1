"""Giving tensors other names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.errors import MissingTensorError, PatternError, refuse
from tensorgraft.families import quantised
from tensorgraft.ops.selection import Patterns, collected, listed, unmatched
from tensorgraft.pattern import Pattern, Rule, Template
from tensorgraft.text import did_you_mean, some


def rename(
    checkpoint: Checkpoint,
    *rules: Patterns | Mapping[str, str],
    table: Mapping[str, str] | None = None,
) -> Checkpoint:
    """Rename by rules, each `OLD=NEW` or `{OLD: NEW}`, or by a `table` of whole, literal names.

    Rules apply at once and the first match wins, so swaps work.

    >>> tg.find(tg.rename(model, "model.layers.{i:2..3}=top.{i-2}"), "top.*.up_proj")
    ['top.0.mlp.up_proj.weight', 'top.1.mlp.up_proj.weight']
    """
    parsed: list[Rule] = []
    for given in rules:
        if isinstance(given, Mapping):
            parsed += [Rule(Pattern(old), Template(new)) for old, new in given.items()]
        else:
            parsed += map(Rule.parse, listed(given))
    if not parsed and not table:
        raise PatternError("rename needs a rule, written OLD=NEW")
    names = dict(table or {})
    refuse(
        f"the table names tensors that {checkpoint.input.name} does not have:",
        [f"{n!r}{did_you_mean(n, checkpoint)}" for n in names if n not in checkpoint.entries],
        MissingTensorError,
    )
    asked = _asked_for(checkpoint, names, lambda name: False)
    for rule in parsed:
        if not any(map(rule.pattern.search, checkpoint.entries)):
            raise unmatched(checkpoint, rule.pattern)
        found = rule.apply_all(name for name in checkpoint.entries if name not in names)
        asked += _asked_for(checkpoint, found, rule.pattern.search)
        names |= found
    texts = [f"{rule.pattern.text}={rule.template.text}" for rule in parsed]
    step = {"op": "rename", "rules": texts, "table": dict(table or {})}
    return renamed(checkpoint, names, step, asked)


def _asked_for(
    checkpoint: Checkpoint, names: Mapping[str, str], takes: Callable[[str], object]
) -> list[str]:
    """The implied names among these whose stored twin the same rule does not take."""
    return [
        name
        for name in (checkpoint.entries.keys() - checkpoint.stored.keys()) & names.keys()
        if not any(t is checkpoint[name] and takes(twin) for twin, t in checkpoint.items())
    ]


def renamed(
    checkpoint: Checkpoint,
    names: Mapping[str, str],
    step: Mapping[str, Any],
    asked: Iterable[str] | None = None,
) -> Checkpoint:
    """The checkpoint under new names, in the same order. A weight's scales follow it."""
    names = with_companions(checkpoint, names)
    entries = dict(checkpoint.entries)
    for name in _asked_for(checkpoint, names, names.__contains__) if asked is None else asked:
        entries[name] = entries[name]._replace(implied=False)
    moved = zip(map(names.get, entries, entries), entries.values(), strict=True)
    return checkpoint.edit(step, collected(moved, "rename"))


def with_companions(checkpoint: Checkpoint, names: Mapping[str, str]) -> Mapping[str, str]:
    """New names for whole quantised groups, given those of some members."""
    complete, problems = dict(names), []
    for group in dict.fromkeys(g for name, g in checkpoint.groups.items() if name in names):
        weight = names.get(group.weight, group.weight)
        kept = len(group.weight.removeprefix(group.module).lstrip("."))
        old, new = group.weight[:-kept], weight[:-kept]
        for member in group.members:
            complete.setdefault(member, new + member.removeprefix(old))
        members = [complete[member] for member in group.members]
        found = quantised.groups(members).get(weight)
        if found is None or list(found.members) != members:
            problems.append(f"{some(group.members)} ({group.scheme}) would become {some(members)}")
    refuse(
        "these names would part a quantised weight from its scales; rename its module:", problems
    )
    return complete
