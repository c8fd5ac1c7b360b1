"""Keeping the config true when a graft brings a task head or a resized embedding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensorgraft.checkpoint import Checkpoint, Entry
from tensorgraft.errors import EditError
from tensorgraft.families import heads
from tensorgraft.families.roles import parse_name, stack_of
from tensorgraft.text import counted, some

Config = Mapping[str, Any]


def grafted_config(
    base: Checkpoint, donor: Checkpoint, entries: Mapping[str, Entry], names: Mapping[str, str]
) -> tuple[Config | None, list[str]]:
    """The config for `entries`, and warnings. `names` maps grafted names to their new ones."""
    config, warnings = base.config, []
    head = [old for old, new in names.items() if old == new and heads.is_head(old)]
    if head and (behind := [n for n in donor if n not in names and n not in entries]):
        count = counted(len(behind), "tensor")
        warnings.append(f"left behind {count} that only the donor has: {some(behind)}")
    if config is None:
        return None, warnings
    warnings += _new_layers(base, names.values())
    if head and donor.config is not None:
        config = _with_head(config, donor.config, head, warnings)
        unused = [n for n in base if n in entries and n not in donor.entries and heads.is_head(n)]
        if unused and config.get("architectures") != (base.config or {}).get("architectures"):
            warnings.append(
                f"the base's own head stays, unused: {some(unused)}; "
                "name it as a pattern, with --leftovers drop, to remove it"
            )
    elif head:
        config = _with_unnamed_labels(config, base, entries, head, warnings)
    resized = [
        name
        for name in names.values()
        if name in base.entries and base[name].shape[:1] != _rows(entries, name)
    ]
    if resized:
        config = _with_rows(config, base, entries, resized, warnings)
    return config, warnings


def _new_layers(base: Checkpoint, names: Iterable[str]) -> list[str]:
    """The way out of a graft that makes a stack longer than its config says."""
    new = {(stack_of(name), parse_name(name).layer) for name in names if name not in base.entries}
    old = {(stack_of(name), parse_name(name).layer) for name in base} if new else set()
    stacks = {stack for stack, _ in new - old} & {stack for stack, _ in old}
    return [
        f"{stack} has a new layer, which the config does not count; to keep the config, repeat a "
        "layer with `layers --keep` first, and graft over the copy"
        for stack in sorted(filter(None, stacks))
    ]


def _rows(entries: Mapping[str, Entry], name: str) -> tuple[int, ...]:
    return entries[name].tensor.shape[:1]


def _with_head(config: Config, donor: Config, head: list[str], warnings: list[str]) -> Config:
    # The architecture names a class, which only a config of the same family can be loaded by.
    related = donor.get("model_type") == config.get("model_type")
    labelled = [name for name in head if heads.LABEL_ROWS.fullmatch(name)]
    if not related and not labelled:
        return config
    fields = [*heads.LABEL_FIELDS, *(key for key in heads.HEAD_DEFAULTS if config.get(key) is None)]
    if related and donor.get("architectures"):
        fields.append("architectures")
    elif not related:
        warnings.append(
            f"the config keeps its architecture: the donor is a {donor.get('model_type')} model "
            f"and the base a {config.get('model_type')} one"
        )
    updated = {**config, **{key: donor[key] for key in fields if key in donor}}
    return {k: v for k, v in updated.items() if k in donor or k not in heads.LABEL_FIELDS}


def _with_unnamed_labels(
    config: Config,
    base: Checkpoint,
    entries: Mapping[str, Entry],
    head: list[str],
    warnings: list[str],
) -> Config:
    """The best that can be said of a head whose donor has no config."""
    if any(name not in base.entries for name in head):
        warnings.append("the donor has no config, so the base's architecture stays in the config")
    for name in filter(heads.LABEL_ROWS.fullmatch, head):
        rows = _rows(entries, name)
        if rows and name in base.entries and base[name].shape[:1] != rows:
            warnings.append("the donor has no config, so its labels are called LABEL_0 and so on")
            return heads.with_unnamed_labels(config, rows[0])
    return config


def _with_rows(
    config: Config,
    base: Checkpoint,
    entries: Mapping[str, Entry],
    resized: list[str],
    warnings: list[str],
) -> Config:
    updated = dict(config)
    if isinstance(text := config.get("text_config"), Mapping):
        updated["text_config"] = _with_rows(text, base, entries, resized, warnings)
    for key, pattern in heads.ROW_FIELDS.items():
        sized = {
            name: _rows(entries, name)
            for name in filter(pattern.search, base.entries)
            if name in entries and base[name].shape[:1] == (config.get(key),)
        }
        rows = next((sized[name] for name in resized if name in sized), ())
        if not rows:
            continue
        if others := [name for name in sized if sized[name] != rows]:
            raise EditError(
                f"{key} would go from {config[key]} to {rows[0]}, which does not fit "
                f"{some(others)}\n  graft {'them' if len(others) > 1 else 'it'} too"
            )
        updated[key] = rows[0]
        if key == "vocab_size" and any("token" in file for file in base.files):
            warnings.append("the tokenizer is still the base's; copy the donor's if it has changed")
    return updated
