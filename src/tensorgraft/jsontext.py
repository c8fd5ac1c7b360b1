"""JSON as people save it: any Unicode encoding, with or without a byte-order mark."""

from __future__ import annotations

import json
from typing import Any

from tensorgraft.errors import FormatError

MAX_DEPTH = 100
MAX_ITEMS = 8_000_000  # keys and values; each takes up to 100 bytes of memory once it is parsed


def parse_object(data: bytes | str, label: str) -> dict[str, Any]:
    """The JSON object in `data`; `label` names it in errors."""
    refuse_excess(data, label)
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


def refuse_excess(data: bytes | str, label: str) -> None:
    """Refuse JSON that would take too much memory to parse, judging by its punctuation."""
    if len(data) > MAX_ITEMS:
        text = data if isinstance(data, bytes) else data.encode(errors="replace")
        if sum(map(text.count, b",:[{")) > MAX_ITEMS:
            raise FormatError(f"{label} holds more than {MAX_ITEMS:,} keys and values, the limit")


def _too_deep(label: str) -> FormatError:
    return FormatError(f"{label} is nested more than {MAX_DEPTH} levels deep")


def pretty(value: Any) -> bytes:
    """The bytes of a JSON file that people will read."""
    return (json.dumps(value, indent=2) + "\n").encode()
