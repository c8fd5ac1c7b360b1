"""The record of where an output came from; docs/formats.md gives its fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorgraft.checkpoint import Checkpoint, Input
from tensorgraft.errors import FormatError
from tensorgraft.jsontext import parse_object

KEY = "tensorgraft"
FILE = "tensorgraft.json"
VERSION = 1


def record(checkpoint: Checkpoint) -> dict[str, Any]:
    """The first input's own record, with this edit appended. The same edit gives the same bytes."""
    edit = {
        "sources": [_source(base.input) for base in checkpoint.inputs],
        "steps": list(checkpoint.steps),
    }
    return {"version": VERSION, "edits": [*checkpoint.history, edit]}


def _source(input: Input) -> dict[str, Any]:
    optional = {"revision": input.revision, "root": input.root, "variant": input.variant}
    return {"name": input.name, "size": input.size, **{k: v for k, v in optional.items() if v}}


def history(stored: str | bytes | None) -> Sequence[Mapping[str, Any]]:
    """The edits in a stored record. One that cannot be read is carried along as text."""
    if stored is None:
        return ()
    try:
        found = parse_object(stored, "the provenance")
    except FormatError:
        found = {}
    edits = found.get("edits")
    if found.get("version") == VERSION and isinstance(edits, list):
        if all(isinstance(edit, dict) for edit in edits):
            return tuple(edits)
    return ({"unread": stored if isinstance(stored, str) else stored.decode(errors="replace")},)
