"""The locked folder beside an output in which it is built.

`.NAME.tensorgraft-tmp/` holds `lock`, `new/`, `work/` (receipts, and files on their way into
`new/`) and, while a folder is being replaced, `old/`. A run that was killed leaves it behind, and
the next run on that output clears it or, with --resume, continues it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import xxhash

from tensorgraft.engine.destination import resolve
from tensorgraft.errors import OutputError


class Stage(NamedTuple):
    output: str  # absolute

    @property
    def path(self) -> str:
        parent, name = os.path.split(self.output)
        if len(os.fsencode(name)) > 200:
            name = xxhash.xxh3_128_hexdigest(os.fsencode(name))
        return os.path.join(parent, f".{name}.tensorgraft-tmp")

    @property
    def new(self) -> str:
        return os.path.join(self.path, "new")

    @property
    def work(self) -> str:
        return os.path.join(self.path, "work")

    @property
    def old(self) -> str:
        return os.path.join(self.path, "old")


@contextmanager
def staged(output: str, resume: bool = False) -> Iterator[Stage]:
    """An empty stage. Afterwards it is gone, with any parent folder made for a failed write.

    With `resume`, it holds what an earlier run left, and stays if this one fails too.
    """
    stage = Stage(resolve(output))
    made = _missing_parents(stage.output)
    try:
        with _locked(stage, output):
            keep = resume
            try:
                if not resume or os.path.lexists(stage.old):
                    _clear(stage)
                os.makedirs(stage.new, exist_ok=True)
                os.makedirs(stage.work, exist_ok=True)
                yield stage
                keep = False
            finally:
                if not (keep and os.path.isdir(stage.work) and os.listdir(stage.work)):
                    _clear(stage)
    finally:
        for folder in made:
            with suppress(OSError):
                os.rmdir(folder)


def recover(output: str) -> None:
    """Put back a folder that a killed run had moved aside, and clear what that run left."""
    stage = Stage(resolve(output))
    if os.path.lexists(stage.old):
        with suppress(OutputError, OSError), _locked(stage, output):
            _clear(stage)


def _missing_parents(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [] if os.path.lexists(parent) else [parent, *_missing_parents(parent)]


def _clear(stage: Stage) -> None:
    if os.path.lexists(stage.old) and not os.path.lexists(stage.output):
        os.rename(stage.old, stage.output)
    for path in (stage.work, stage.new, stage.old):
        if os.path.islink(path):
            os.unlink(path)
        elif os.path.exists(path):
            shutil.rmtree(path)


@contextmanager
def _locked(stage: Stage, output: str) -> Iterator[None]:
    path = os.path.join(stage.path, "lock")
    descriptor = None
    while descriptor is None:
        os.makedirs(stage.path, exist_ok=True)
        # The run before us may remove the stage between any two of these calls.
        with suppress(FileNotFoundError):
            descriptor = _take_lock(path, output)
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(path)
            os.rmdir(stage.path)
        os.close(descriptor)


def _take_lock(path: str, output: str) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"another run is writing {output}; wait for it to end") from None
        except OSError as error:
            # Some cluster file systems are mounted without locks.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
            raise FileNotFoundError(path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
