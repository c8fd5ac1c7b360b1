"""Holding computed arrays until they are written, without holding them all in memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from functools import cached_property
from typing import Any

from tensorgraft.deferred import Array
from tensorgraft.dtypes import DType
from tensorgraft.errors import OutputError
from tensorgraft.storage import Memory, Source
from tensorgraft.tensor import Literal, Stored, Tensor, memory, work


class Spill:
    """Keeps arrays in a quarter of the allowed memory, and the rest in a file with no name."""

    def __init__(self) -> None:
        self._room, self._end = work.current().memory // 4, 0

    @cached_property
    def descriptor(self) -> int:
        descriptor, path = tempfile.mkstemp(prefix="tensorgraft-")
        os.unlink(path)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def keep(self, values: Array) -> Tensor:
        if values.nbytes <= self._room:
            self._room -= values.nbytes
            return Literal(values)
        source, data = _Spilled(self, self._end, values.nbytes), memory.as_bytes(values)
        try:
            while data:
                count = os.pwrite(self.descriptor, data, self._end)
                data, self._end = data[count:], self._end + count
        except OSError as error:
            raise OutputError(
                f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}"
                "\n  set TMPDIR to a folder with more room"
            ) from None
        return Stored(source, 0, DType.parse(values.dtype), values.shape)


class _Spilled(Source):
    location = "<temporary file>"

    def __init__(self, spill: Spill, start: int, size: int) -> None:
        self._spill, self._start, self.size = spill, start, size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = os.preadv(self._spill.descriptor, [buffer], self._start + offset)
            buffer, offset = buffer[count:], offset + count

    def __reduce__(self) -> tuple[Any, ...]:
        # Another machine cannot read this file.
        return Memory, (self.read(), self.location)
