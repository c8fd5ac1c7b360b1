"""Carrying out a plan."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorgraft.engine import destination
from tensorgraft.engine.publishing import publish
from tensorgraft.engine.staging import recover, staged
from tensorgraft.engine.verifying import verify
from tensorgraft.engine.writing import Receipt, write_files
from tensorgraft.errors import OutputError
from tensorgraft.plan import Plan
from tensorgraft.storage.local import LocalFile
from tensorgraft.tensor import work


class Settings(NamedTuple):
    force: bool = False
    verify: bool = True
    sync: bool = False


@dataclass(frozen=True)
class Outcome:
    bytes_read: int = 0
    tallies: dict[str, Counter[str]] = field(default_factory=dict)  # by tensor


def preflight(plan: Plan, output: str, settings: Settings) -> None:
    """Refuse an output that cannot or must not be written. Nothing is changed."""
    with _as_output_error(output):
        destination.check_place(output, plan, settings.force)
        destination.check_space(output, plan.size)


def run(plan: Plan, output: str, settings: Settings) -> Outcome:
    """Write, verify and publish. If anything fails, the output is left as it was."""
    with _as_output_error(output):
        recover(output)
        destination.check_place(output, plan, settings.force)
        with staged(output) as stage:
            destination.check_space(output, plan.size)
            receipts = _write(plan, stage.new, settings)
            destination.check_place(output, plan, settings.force)
            publish(stage, plan, settings.sync)
    return Outcome(
        sum(receipt.bytes_read for receipt in receipts),
        {name: counts for receipt in receipts for name, counts in receipt.tallies.items()},
    )


def _write(plan: Plan, folder: str, settings: Settings) -> list[Receipt]:
    advance = work.meter("writing", plan.size)
    # Reading back takes about a quarter of the time, so it fills a quarter of the bar.
    share = 0.25 if settings.verify else 0
    receipts: list[Receipt] = []
    jobs = work.current().jobs
    for start in range(0, len(plan.files), jobs):
        files = plan.files[start : start + jobs]
        done = write_files(files, folder, lambda size: advance(size - int(size * share)))
        if settings.verify:
            sources = [LocalFile(os.path.join(folder, file.name)) for file in files]
            verify(list(zip(files, sources, done, strict=True)), lambda n: advance(int(n * share)))
        receipts += done
    return receipts


@contextmanager
def _as_output_error(output: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "\n  the disk is full; free some space or write elsewhere" if full else ""
        raise OutputError(f"cannot write {output}: {error.strerror or error}{hint}") from None
