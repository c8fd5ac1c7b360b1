"""Files on this machine, pinned to their size and modification time."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from tensorgraft.errors import InputError
from tensorgraft.storage.source import Folder, Source, changed
from tensorgraft.text import did_you_mean

_FOLDER_DEPTH = 3
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.pt)(@.+)?"


class LocalFile(Source):
    """A file is opened for each read, so a model may have more shards than a process has files."""

    def __init__(self, location: str, status: os.stat_result | None = None) -> None:
        status = status or os.stat(location)
        self.location, self.path = location, os.path.abspath(location)
        self.size, self.modified = status.st_size, status.st_mtime_ns

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self.opened() as descriptor:
            self._fill(descriptor, offset, buffer)

    def read_rows(self, offset: int, stride: int, length: int, buffer: memoryview) -> None:
        with self.opened() as descriptor:
            for start in range(0, len(buffer), length):
                row = buffer[start : start + length]
                if os.preadv(descriptor, [row], offset) != length:
                    self._fill(descriptor, offset, row)
                offset += stride

    def beside(self) -> Folder:
        return folder(os.path.dirname(self.location) or ".")

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor to read from. Leaving the block fails if the file has changed."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise _unreadable(self.location, error) from None
        try:
            yield descriptor
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise changed(self.location)

    def _fill(self, descriptor: int, offset: int, buffer: memoryview) -> None:
        while buffer:
            try:
                count = os.preadv(descriptor, [buffer], offset)
            except OSError as error:
                raise _unreadable(self.location, error) from None
            if count == 0:
                raise changed(self.location)
            buffer, offset = buffer[count:], offset + count


class _Listing(Mapping[str, Source]):
    """The files under a folder. Links are followed but not resolved: siblings are found by name."""

    def __init__(self, location: str) -> None:
        self._location = location

    @cached_property
    def _files(self) -> dict[str, Source]:
        try:
            return dict(_walk(self._location, "", _FOLDER_DEPTH))
        except OSError as error:
            raise _unreadable(self._location, error) from None

    def __getitem__(self, name: str) -> Source:
        return self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _walk(location: str, prefix: str, depth: int) -> Iterator[tuple[str, Source]]:
    for entry in sorted(os.scandir(location), key=lambda entry: entry.name):
        if entry.is_file():
            yield prefix + entry.name, LocalFile(os.path.normpath(entry.path), entry.stat())
        elif entry.is_dir() and depth and not entry.name.startswith("."):
            if os.access(entry.path, os.R_OK | os.X_OK):
                yield from _walk(entry.path, f"{prefix}{entry.name}/", depth - 1)


def folder(location: str) -> Folder:
    path = os.path.abspath(location)
    repository, marker, commit = path.partition(f"{os.sep}snapshots{os.sep}")
    name = os.path.basename(repository)
    if marker and name.startswith("models--") and os.sep not in commit:
        # A snapshot in the Hub cache is named for its commit, and its repository two levels up.
        return Folder(location, name.rpartition("--")[2], _Listing(location), commit)
    return Folder(location, os.path.basename(path), _Listing(location))


def locate(location: str) -> Source | Folder:
    """The file or folder at a path."""
    try:
        status = os.stat(location)
    except FileNotFoundError:
        raise InputError(f"{location} does not exist{_hint(location)}") from None
    except OSError as error:
        raise _unreadable(location, error) from None
    except ValueError:
        raise InputError(f"{location!r} is not a path") from None
    if stat.S_ISDIR(status.st_mode):
        return folder(location)
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{location} is a pipe or a device; save it to a file first")
    return LocalFile(location, status)


def _hint(location: str) -> str:
    parent, name = os.path.split(location.rstrip(os.sep))
    if os.path.islink(location):
        return f"\n  it is a link to {os.readlink(location)}, which is gone"
    if os.access(parent or ".", os.R_OK) and os.path.isdir(parent or "."):
        if near := did_you_mean(name, os.listdir(parent or ".")):
            return near
    if re.fullmatch(_HUB_NAME, location):
        return f"\n  for a model on the Hugging Face Hub, write hf://{location}"
    return ""


def _unreadable(location: str, error: OSError) -> InputError:
    return InputError(f"cannot read {location}: {error.strerror}")
