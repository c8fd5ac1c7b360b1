"""Looking fields up in a config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def setting(config: Mapping[str, Any] | None, key: str) -> Any:
    """The value of a field, where dots lead into tables; None if it is not set."""
    if not isinstance(config, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return config.get(key) if key in config or not dot else setting(config.get(outer), inner)


def config_conflicts(config: Mapping[str, Any] | None, wanted: Mapping[str, Any]) -> list[str]:
    """A line for each field that is set, but not to the value or one of the values wanted."""
    lines = []
    for key, given in wanted.items():
        value, allowed = setting(config, key), given if isinstance(given, list) else [given]
        if value not in (None, given, *allowed):
            expected = " or ".join(map(repr, allowed)) or "it to be unset"
            lines.append(f"the config's {key} is {value!r}; expected {expected}")
    return lines
