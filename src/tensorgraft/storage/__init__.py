"""Where bytes live: local files, memory and remote stores."""

from __future__ import annotations

import os

from tensorgraft.storage import local
from tensorgraft.storage.source import Extent, Folder, Memory, Source

__all__ = ["Extent", "Folder", "Location", "Memory", "Source", "beside", "locate"]

Location = str | os.PathLike[str] | bytes | bytearray | memoryview


def locate(location: Location) -> Source | Folder:
    """The file or folder at a location."""
    if isinstance(location, (bytes, bytearray, memoryview)):
        return Memory(bytes(location))
    return local.locate(os.path.expanduser(location))


def beside(source: Source) -> Folder:
    """The folder that holds a source, where an index finds its shards."""
    if isinstance(source, local.LocalFile):
        return local.folder(os.path.dirname(source.location) or ".")
    return Folder(source.location, source.name, {})
