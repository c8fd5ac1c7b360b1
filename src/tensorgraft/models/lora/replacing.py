"""What an adapter replaces in the base: whole parameters, and rows for some tokens."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import cache
from typing import Any

from tensorgraft.checkpoint import Entry
from tensorgraft.errors import EditError
from tensorgraft.families.adapters import TOKENIZER_FILES
from tensorgraft.families.roles import role_of
from tensorgraft.models.lora.adapter import Adapter
from tensorgraft.models.lora.draft import Draft
from tensorgraft.tensor import Tensor, casting
from tensorgraft.tensor.views import concat, take


def replace_parameters(draft: Draft, adapter: Adapter) -> None:
    """A saved parameter of the base stands for its whole tie; a trained copy for one side."""
    tied = bool(adapter.settings.values.get("ensure_weight_tying"))
    for parameters, across_ties in ((adapter.saved, True), (adapter.trained, tied)):
        new: dict[str, Entry] = {}
        for plain, stored in parameters.items():
            entry = draft.adapter.entries[stored]
            with draft.about(stored):
                name = draft.find(plain)
                _check_replacement(draft, name, entry.tensor)
                trainable = draft.entries[name].trainable
                new[name] = entry._replace(tensor=draft.supplied(name, stored), trainable=trainable)
        draft.put(new, across_ties=across_ties)


def _check_replacement(draft: Draft, name: str, new: Tensor) -> None:
    old = draft.base.checkpoint[name]
    resized = old.ndim == new.ndim and old.shape[1:] == new.shape[1:] and _per_token(draft, name)
    if (new.shape != old.shape and not resized) or (
        new.dtype != old.dtype and not (new.dtype.floating and old.dtype in casting.TARGETS)
    ):
        raise EditError(
            f"it is {new.dtype} {list(new.shape)}, but the base's is {old.dtype} {list(old.shape)}"
        )


def _per_token(draft: Draft, name: str) -> bool:
    """Whether a tensor of the base has one row for each token."""
    base = draft.base.checkpoint
    if role_of(name) not in ("embedding", "head") or "pos" in name or "wpe" in name:
        return False
    size = _vocabulary(base.config or {})
    return size is None or base[name].shape[:1] == (size,)


def _vocabulary(config: Mapping[str, Any]) -> Any:
    text = config.get("text_config")
    return config.get("vocab_size", text.get("vocab_size") if isinstance(text, Mapping) else None)


def resized_fields(draft: Draft) -> dict[str, Any]:
    """The config, tokenizer and warning for a vocabulary that the adapter has resized, if any."""
    base = draft.base.checkpoint
    changed = (name for name, entry in base.entries.items() if draft.entries[name] is not entry)
    first = next((name for name in changed if draft.tensor(name).shape != base[name].shape), None)
    if first is None:
        return {}
    old, new = base[first].shape[0], draft.tensor(first).shape[0]
    draft.problems += [
        f"{first!r} now has {new:,} tokens, but {name!r} has {draft.tensor(name).shape[0]:,}"
        for name in base.entries
        if _per_token(draft, name)
        and base[name].shape[:1] == (old,)
        and draft.tensor(name).shape[0] != new
    ]
    files = {name: file for name, file in draft.adapter.files.items() if name in TOKENIZER_FILES}
    tokenizer = "the adapter's" if files else "still the base's, since the adapter has none"
    return {
        "config": base.config and _with_vocabulary(base.config, new),
        "files": {
            **{n: file for n, file in base.files.items() if not (files and n in TOKENIZER_FILES)},
            **files,
        },
        "warnings": [f"the vocabulary went from {old:,} to {new:,}; the tokenizer is {tokenizer}"],
    }


def _with_vocabulary(config: Mapping[str, Any], size: int) -> dict[str, Any]:
    new = {**config, "vocab_size": size} if "vocab_size" in config else dict(config)
    if isinstance(text := config.get("text_config"), Mapping):
        new["text_config"] = _with_vocabulary(text, size)
    return new


def replace_tokens(draft: Draft, adapter: Adapter) -> None:
    """Trainable tokens replace rows, on both sides of a tie."""
    new: dict[str, Entry] = {}
    with_rows = cache(_with_rows)
    cast = cache(lambda tensor, dtype: casting.cast(tensor, dtype, clamp=draft.clamp))
    # PEFT may save the rows of a tied head too, under a module that its config does not name.
    known = [rows for rows in map(adapter.settings.token_rows, adapter.tokens) if rows]
    for module, stored in adapter.tokens.items():
        with draft.about(stored):
            name = draft.find(f"{module}.weight")
            if not known:
                raise EditError("the config has no trainable_token_indices to say which rows")
            rows = tuple(adapter.settings.token_rows(module) or known[0])
            weight, values = draft.tensor(name), draft.supplied(name, stored)
            if values.shape != (len(rows), *weight.shape[1:]) or max(rows) >= weight.shape[0]:
                raise EditError(
                    f"{list(values.shape)} does not fit {len(rows)} rows, up to {max(rows)}, "
                    f"of {list(weight.shape)}"
                )
            dtype = draft.rounding(name).dtype
            tensor = with_rows(cast(weight, dtype), rows, cast(values, dtype))
            new[name] = draft.entry(name, tensor, [stored])
    draft.put(new, across_ties=True)


def _with_rows(weight: Tensor, rows: tuple[int, ...], values: Tensor) -> Tensor:
    length = weight.shape[0]
    moved = dict(zip(rows, itertools.count(length)))
    return take(concat([weight, values]), [moved.get(row, row) for row in range(length)])
