"""Writing planned files into a local folder, hashing every span on the way."""

from __future__ import annotations

import errno
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from tensorgraft.engine.spans import Span, needs_crcs, spans
from tensorgraft.errors import VerificationError
from tensorgraft.plan import Late, OutputFile
from tensorgraft.tensor import work


class Written(NamedTuple):
    """A span as it was written."""

    offset: int
    size: int
    digest: bytes


@dataclass
class Receipt:
    """What writing one file leaves behind."""

    name: str
    written: list[Written] = field(default_factory=list)
    bytes_read: int = 0
    tallies: dict[str, Counter[str]] = field(default_factory=dict)  # by tensor
    crcs: dict[str, int] = field(default_factory=dict)  # by tensor, where the format wants them

    def add(self, span: Span, digest: bytes, crc: int | None, counts: Counter[str]) -> None:
        """Account for the next span of the file."""
        self.written.append(Written(span.offset, span.size, digest))
        self.bytes_read += counts.pop("bytes_read", 0)
        if span.name is not None and counts:
            self.tallies.setdefault(span.name, Counter()).update(counts)
        if span.name is not None and crc is not None:
            from zlib_ng.zlib_ng import crc32_combine

            self.crcs[span.name] = crc32_combine(self.crcs.get(span.name, 0), crc, span.size)


def write_files(
    files: Sequence[OutputFile], folder: str, advance: Callable[[int], None]
) -> list[Receipt]:
    """Write some files at once: a file system lets one thread at a time write to each."""
    receipts = [Receipt(file.name) for file in files]
    paths = [os.path.join(folder, file.name) for file in files]
    with_crcs = list(map(needs_crcs, files))

    def write(task: tuple[int, Span]) -> tuple[int, Span, bytes, int | None, Counter[str]]:
        i, span = task
        with work.tallied() as counts:
            digest, crc = _write_span(paths[i], span, with_crcs[i], advance)
        return i, span._replace(content=b""), digest, crc, counts

    for file, path in zip(files, paths, strict=True):
        _create(path, file.size)
    for i, *result in work.each(write, _in_turns(files)):
        receipts[i].add(*result)  # type: ignore[arg-type]
    for i, file in enumerate(files):
        crcs = dict.fromkeys(file.tensors, 0) | receipts[i].crcs if with_crcs[i] else {}
        for offset, size, content, _ in file.pieces:
            if isinstance(content, Late):
                receipts[i].add(*write((i, Span(offset, size, content.make(crcs))))[1:])
    return receipts


def _in_turns(files: Sequence[OutputFile]) -> Iterator[tuple[int, Span]]:
    for turn in itertools.zip_longest(*map(spans, files)):
        yield from ((i, span) for i, span in enumerate(turn) if span)


def _create(path: str, size: int) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "xb", buffering=0) as file:
        if size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                    raise
        file.truncate(size)


def _write_span(
    path: str, span: Span, with_crc: bool, advance: Callable[[int], None]
) -> tuple[bytes, int | None]:
    if with_crc:
        from zlib_ng.zlib_ng import crc32
    state, crc, offset = xxhash.xxh3_128(), 0, span.offset
    descriptor = os.open(path, os.O_WRONLY)
    try:
        for chunk in span.chunks():
            state.update(chunk)
            if with_crc:
                crc = crc32(chunk, crc)
            while chunk:
                count = os.pwrite(descriptor, chunk, offset)
                chunk, offset = chunk[count:], offset + count
    finally:
        os.close(descriptor)
    if offset - span.offset != span.size:
        raise VerificationError(
            f"{span.name or os.path.basename(path)} gave {offset - span.offset:,} bytes "
            f"where {span.size:,} were planned"
        )
    advance(span.size)
    return state.digest(), crc if with_crc else None
