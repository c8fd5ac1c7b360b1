"""JSON as people save it: any Unicode encoding, with or without a byte-order mark."""

from __future__ import annotations

import json
from typing import Any

from tensorgraft.errors import FormatError

MAX_DEPTH = 100


def parse_object(data: bytes | str, label: str) -> dict[str, Any]:
    """The JSON object in `data`; `label` names it in errors."""
    try:
        value = json.loads(data)
    except ValueError as error:
        raise FormatError(f"{label} is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep(label) from None
    if not isinstance(value, dict):
        raise FormatError(f"{label} holds a JSON {type(value).__name__}; expected an object")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        members = (x.values() if isinstance(x, dict) else x for x in level)
        nested = (each for each in members if not {dict, list}.isdisjoint(map(type, each)))
        level = [member for each in nested for member in each if isinstance(member, (dict, list))]
        if not level:
            return value
    raise _too_deep(label)


def _too_deep(label: str) -> FormatError:
    return FormatError(f"{label} is nested more than {MAX_DEPTH} levels deep")


def pretty(value: Any) -> bytes:
    """The bytes of a JSON file that people will read."""
    return (json.dumps(value, indent=2) + "\n").encode()
