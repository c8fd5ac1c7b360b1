"""Where bytes live: local files, memory and remote stores."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable

from tensorgraft.errors import InputError
from tensorgraft.storage import local
from tensorgraft.storage.source import Extent, Folder, Memory, Source
from tensorgraft.storage.waiting import give_up_on

__all__ = [
    "Extent",
    "Folder",
    "Location",
    "Memory",
    "Source",
    "beside",
    "expect",
    "give_up_on",
    "locate",
    "public",
    "scheme",
]

Location = str | os.PathLike[str] | bytes | bytearray | memoryview

BUCKET_SCHEMES = ("s3", "gs", "az")
CONNECTIONS = 8  # the requests that are made at once

# What comes before the host. A password may hold a slash, but it is not a port.
_USER = r"(?s)^(?:[^/?#]*|[^/?#\[]*:(?!\d*/)[^?]*)@"


def scheme(location: str) -> str | None:
    """What comes before `://` in a URL; None for a path."""
    found = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", location)
    return found[1].lower() if found else None


def public(location: str) -> str:
    """A location as it may be shown: a URL loses its password, and its query, which may be one."""
    kind = scheme(location)
    if kind is None:
        return location
    rest = re.sub(_USER, "", location[len(kind) + 3 :], count=1).partition("?")[0]
    return f"{kind}://{rest.partition('#')[0] if kind.startswith('http') else rest}"


def locate(
    location: Location, warn: Callable[[str], object] = lambda warning: None
) -> Source | Folder:
    """The file or folder at a location. `warn` is told if it may be out of date."""
    if isinstance(location, (bytes, bytearray, memoryview)):
        return Memory(bytes(location))
    location = os.fspath(location)
    kind = scheme(location)
    if kind is None:
        return local.locate(os.path.expanduser(location))
    if kind in BUCKET_SCHEMES:
        from tensorgraft.storage import buckets

        return buckets.locate(location)
    if kind not in ("hf", "http", "https"):
        raise InputError(
            f"cannot read {public(location)}; use a path, hf://, https://, s3://, gs:// or az://"
        )
    from tensorgraft.storage import hub, web

    on_hub = location if kind == "hf" else hub.from_web_address(location)
    return hub.locate(on_hub, warn) if on_hub else web.locate(location)


def beside(source: Source) -> Folder:
    """The folder that holds a source, where an index finds its shards."""
    return source.beside()


def expect(extents: Iterable[Extent]) -> None:
    """Say which ranges are about to be read, in order, so that remote reads can be merged."""
    # Until that module is loaded there is no remote file, and no reason to draw the extents.
    if f"{__name__}.remote" in sys.modules:
        from tensorgraft.storage import remote

        remote.expect(extents)
