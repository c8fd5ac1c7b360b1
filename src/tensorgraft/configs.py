"""Comparing two configs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class ConfigChange(NamedTuple):
    """A dotted key with its old and new value; None on a side that lacks it."""

    key: str
    old: Any
    new: Any


def config_changes(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[ConfigChange]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from config_changes(before, after, f"{prefix}{key}.")
        elif before != after and repr(before) != repr(after):  # NaN differs from itself
            yield ConfigChange(f"{prefix}{key}", before, after)
