"""What a format is told when it reads and when it lays out."""

from __future__ import annotations

from typing import NamedTuple

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.text import some

MAX_AXES = 32  # of a tensor in any format


class ReadOptions(NamedTuple):
    root: str | None = None
    variant: str | None = None


class WriteOptions(NamedTuple):
    shard_size: int | None = None
    keep_objects: bool = False


def envelope_losses(checkpoint: Checkpoint) -> list[str]:
    """What is lost by a format that has no place for the checkpoint's envelope."""
    contents = checkpoint.envelope.contents if checkpoint.envelope else []
    return (
        [f"this format holds only tensors, and leaves out {some(contents, 8)}"] if contents else []
    )
