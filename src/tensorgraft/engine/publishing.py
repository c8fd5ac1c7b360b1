"""Moving a verified output into its place, so that it is always the old or the new, whole."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress

from tensorgraft.engine.destination import files_in, is_occupied
from tensorgraft.engine.staging import Stage
from tensorgraft.plan import Plan

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def publish(stage: Stage, plan: Plan, sync: bool) -> None:
    replacing = is_occupied(stage.output)
    # Like cp, a new output is left to the page cache. One that replaces data must be on disk.
    sync = sync or replacing
    new = stage.new if plan.folder else os.path.join(stage.new, plan.files[0].name)
    if sync:
        for file in plan.files:
            _sync(os.path.join(stage.new, file.name))
    if replacing and plan.folder and os.path.isdir(stage.output):
        _carry_over(stage, plan)
    if os.path.exists(stage.output) and not os.path.islink(stage.output):
        shutil.copymode(stage.output, new)
    if sync:
        for folder, _, _ in os.walk(stage.new):
            _sync(folder)
    if not (replacing and plan.folder):
        os.replace(new, stage.output)
    elif not exchange(new, stage.output):
        os.rename(stage.output, stage.old)
        os.rename(new, stage.output)
    if sync:
        _sync(os.path.dirname(stage.output))


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, where the system can."""
    if sys.platform != "linux":
        return False
    import ctypes

    call = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
    return call is not None and bool(call(*arguments) == 0)


def _carry_over(stage: Stage, plan: Plan) -> None:
    """Give the new folder all of the old one that is not being replaced."""
    assert plan.folder
    for parent, _, _ in os.walk(stage.output, onerror=_raise):
        os.makedirs(os.path.join(stage.new, os.path.relpath(parent, stage.output)), exist_ok=True)
    for name in files_in(stage.output):
        old, new = os.path.join(stage.output, name), os.path.join(stage.new, name)
        if os.path.lexists(new) or plan.folder.replaces(name):
            continue
        if os.path.islink(old) and os.path.islink(stage.output):
            os.symlink(os.path.realpath(old), new)  # a relative link would now point elsewhere
            continue
        try:
            os.link(old, new, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(old, new, follow_symlinks=False)
            with suppress(OSError):
                _sync(new)


def _raise(error: OSError) -> None:
    raise error


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
