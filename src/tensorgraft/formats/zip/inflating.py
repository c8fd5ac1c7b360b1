"""A compressed record as a source, read in bounded memory."""

from __future__ import annotations

import copy
import threading
from collections import deque

from zlib_ng import zlib_ng

from tensorgraft.errors import FormatError
from tensorgraft.storage import Extent, Source

_INPUT_BYTES = 128 * 1024
_OUTPUT_BYTES = 512 * 1024

# Deflate can only be read forwards, so each read leaves its place for a later one to go on from.
# The places are shared by all records, which bounds their memory.
_places: deque[_Cursor] = deque(maxlen=64)
_lock = threading.Lock()


class Inflated(Source):
    """The bytes that a deflate stream stands for. Reading the last one checks the CRC."""

    def __init__(self, packed: Extent, size: int, crc: int, location: str) -> None:
        self.packed, self.size, self.crc, self.location = packed, size, crc, location

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_rows(offset, 0, len(buffer) or 1, buffer)

    def read_rows(self, offset: int, stride: int, length: int, buffer: memoryview) -> None:
        cursor = self._cursor(offset)
        for start in range(0, len(buffer), length):
            if cursor.position > offset:  # the rows overlap
                cursor = self._cursor(offset)
            while cursor.position < offset:
                cursor.next(offset - cursor.position)
            row = buffer[start : start + length]
            while row:
                data = cursor.next(len(row))
                row[: len(data)] = data
                row = row[len(data) :]
            offset += stride
        if cursor.position < self.size:
            with _lock:
                _places.append(cursor)

    def _cursor(self, offset: int) -> _Cursor:
        with _lock:
            behind = [c for c in _places if c.record is self and c.position <= offset]
            if not behind:
                return _Cursor(self)
            nearest = max(behind, key=lambda cursor: cursor.position)
            if nearest.position == offset:
                _places.remove(nearest)
                return nearest
            # Another thread may be about to go on from there.
            fork = copy.copy(nearest)
            fork.stream = nearest.stream.copy()
            return fork


class _Cursor:
    def __init__(self, record: Inflated) -> None:
        self.record, self.stream = record, zlib_ng.decompressobj(-15)
        self.position = self.consumed = self.crc = 0

    def next(self, limit: int) -> bytes:
        """Up to `limit` further bytes; possibly none."""
        source, start, size = self.record.packed
        packed = self.stream.unconsumed_tail
        if not packed:
            packed = source.read(start + self.consumed, min(_INPUT_BYTES, size - self.consumed))
            self.consumed += len(packed)
        try:
            data = self.stream.decompress(packed, min(limit, _OUTPUT_BYTES))
        except zlib_ng.error:
            raise self._damaged("it cannot be decompressed") from None
        if not data and (not packed or self.stream.eof):
            raise self._damaged(f"it ends after {self.position:,} of {self.record.size:,} bytes")
        self.position += len(data)
        self.crc = zlib_ng.crc32(data, self.crc)
        if self.position == self.record.size and self.crc != self.record.crc:
            raise self._damaged("it fails its CRC")
        return data

    def _damaged(self, reason: str) -> FormatError:
        return FormatError(f"{self.record.location} is damaged: {reason}")
