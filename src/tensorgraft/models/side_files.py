"""The JSON files that travel beside a model's config."""

from __future__ import annotations

from typing import Any

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.errors import FormatError
from tensorgraft.formats.naming import PIPELINE_INDEX
from tensorgraft.jsontext import parse_object

GENERATION_CONFIG = "generation_config.json"
MAX_SETTINGS_BYTES = 50_000_000


def is_pipeline(checkpoint: Checkpoint) -> bool:
    """Whether it is a diffusers pipeline, and not a part that was taken from one."""
    return checkpoint.input.format == "diffusers" and PIPELINE_INDEX in checkpoint.files


def settings_in(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """The object in a side file; empty if there is no such file."""
    source = checkpoint.files.get(name)
    if source is None:
        return {}
    if source.size > MAX_SETTINGS_BYTES:
        raise FormatError(
            f"{source.location} has {source.size:,} bytes; the limit is {MAX_SETTINGS_BYTES:,}"
        )
    return parse_object(source.read(), source.location)
