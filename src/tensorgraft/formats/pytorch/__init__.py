"""What torch.save writes: a pickle in which tensors are views of storages that lie beside it."""

from __future__ import annotations

from tensorgraft.checkpoint import Checkpoint
from tensorgraft.formats.options import WriteOptions
from tensorgraft.formats.pytorch.reading import read
from tensorgraft.plan import Plan

__all__ = ["lay_out", "read"]


def lay_out(checkpoint: Checkpoint, name: str, options: WriteOptions) -> Plan:
    from tensorgraft.formats.pytorch import writing  # listing a file does not pay for this

    return writing.lay_out(checkpoint, name, options)
