"""Carrying out a plan."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tensorgraft import storage
from tensorgraft.engine import destination, sharing
from tensorgraft.engine.publishing import publish
from tensorgraft.engine.staging import Stage, recover, staged
from tensorgraft.engine.verifying import verify
from tensorgraft.engine.writing import Receipt, write_files
from tensorgraft.errors import OutputError
from tensorgraft.plan import OutputFile, Plan
from tensorgraft.storage.local import LocalFile
from tensorgraft.tensor import work

Advance = Callable[[int], None]


class Settings(NamedTuple):
    force: bool = False
    verify: bool = True
    sync: bool = False
    link: bool = False
    resume: bool = False
    ray: str | None = None


@dataclass(frozen=True)
class Outcome:
    bytes_read: int = 0
    bytes_cloned: int = 0
    bytes_linked: int = 0
    files_resumed: int = 0
    tallies: dict[str, Counter[str]] = field(default_factory=dict)  # by tensor
    warnings: Sequence[str] = ()


def _unseen(size: int) -> None:
    """A worker's progress, which shows when its file is done."""


def preflight(plan: Plan, output: str, settings: Settings) -> list[str]:
    """Refuse an output that must not be written, and warn of one that may not fit."""
    if storage.scheme(output):
        from tensorgraft.engine import uploading

        uploading.check_place(output, plan, settings.force)
        return []
    with _as_output_error(output):
        destination.check_place(output, plan, settings.force)
        try:
            destination.check_space(output, plan.size)
        except OutputError as error:
            return [f"{error}, unless its bytes can be cloned or linked"]
    return []


def run(plan: Plan, output: str, settings: Settings) -> Outcome:
    """Write, verify and publish. If anything fails, the output is left as it was."""
    with _as_output_error(output):
        carry_out = _run_in_store if storage.scheme(output) else _run_locally
        receipts, resumed = carry_out(plan, output, settings)
    linked = sum(receipt.bytes_linked for receipt in receipts)
    unlinked = "--link found no untouched shard on this file system and outside the Hub cache"
    return Outcome(
        sum(receipt.bytes_read for receipt in receipts),
        sum(receipt.bytes_cloned for receipt in receipts),
        linked,
        resumed,
        {name: counts for receipt in receipts for name, counts in receipt.tallies.items()},
        [unlinked] if settings.link and not linked else [],
    )


def holds(output: str, name: str) -> bool:
    """Whether the folder at an output already has a file of this name."""
    if storage.scheme(output):
        from tensorgraft.engine import uploading

        return uploading.holds(output, name)
    return os.path.exists(os.path.join(destination.resolve(output), name))


def _run_in_store(plan: Plan, output: str, settings: Settings) -> tuple[list[Receipt], int]:
    from tensorgraft.engine import uploading

    receipts: list[Receipt] = []
    advance = work.meter("uploading", plan.size)
    with uploading.publishing(plan, output, settings.force) as urls:
        places = {file.name: url for file, url in zip(plan.files, urls, strict=True)}
        if settings.ray:
            _spread(
                partial(_upload, places, settings), plan.files, settings, receipts.append, advance
            )
        else:
            receipts = [_upload(places, settings, file, advance) for file in plan.files]
    return receipts, 0


def _upload(
    places: Mapping[str, str], settings: Settings, file: OutputFile, advance: Advance = _unseen
) -> Receipt:
    from tensorgraft.engine.uploading import upload_file

    return upload_file(file, places[file.name], settings.verify, advance)


def _run_locally(plan: Plan, output: str, settings: Settings) -> tuple[list[Receipt], int]:
    recover(output)
    destination.check_place(output, plan, settings.force)
    with staged(output, settings.resume) as stage:
        receipts: dict[str, Receipt] = {}
        ledger = None
        if settings.resume:
            from tensorgraft.engine.resuming import Ledger

            ledger = Ledger(stage, plan)
            receipts = ledger.finished(output)
        files = [file for file in plan.files if file.name not in receipts]
        size = sum(file.size for file in files)
        destination.check_space(output, size, partial(_shared_bytes, files, stage, settings))
        advance = work.meter("writing", size)

        def finished(receipt: Receipt) -> None:
            receipts[receipt.name] = receipt
            if ledger:
                ledger.enter(receipt)

        if settings.ray:
            _spread(partial(_produce_apart, stage, settings), files, settings, finished, advance)
        else:
            jobs = work.current().jobs
            for start in range(0, len(files), jobs):
                for receipt in _produce(files[start : start + jobs], stage.new, settings, advance):
                    finished(receipt)
        destination.check_place(output, plan, settings.force)
        if ledger:
            ledger.close()
        publish(stage, plan, settings.sync)
    return [receipts[file.name] for file in plan.files], len(plan.files) - len(files)


def _produce(
    files: Sequence[OutputFile], folder: str, settings: Settings, advance: Advance
) -> list[Receipt]:
    """Write some files and read them back."""
    # Reading back takes about a quarter of the time, so it fills a quarter of the bar.
    share = 0.25 if settings.verify else 0
    receipts = write_files(files, folder, lambda n: advance(n - int(n * share)), settings.link)
    if settings.verify:
        sources = [LocalFile(os.path.join(folder, file.name)) for file in files]
        verify(list(zip(files, sources, receipts, strict=True)), lambda n: advance(int(n * share)))
    return receipts


def _produce_apart(stage: Stage, settings: Settings, file: OutputFile) -> Receipt:
    """On a worker. Each attempt has its own folder, in case one thought dead is still writing."""
    import tempfile

    if not os.path.isdir(stage.work):
        raise OutputError(
            f"a Ray worker cannot see {os.path.dirname(stage.output)}"
            "\n  write to a file system that all nodes share, or to an object store"
        )
    with tempfile.TemporaryDirectory(dir=stage.work) as attempt:
        [receipt] = _produce([file], attempt, settings, _unseen)
        final = os.path.join(stage.new, file.name)
        os.makedirs(os.path.dirname(final), exist_ok=True)
        os.replace(os.path.join(attempt, file.name), final)
    return receipt


def _spread(
    produce: Callable[[OutputFile], Receipt],
    files: Sequence[OutputFile],
    settings: Settings,
    finished: Callable[[Receipt], None],
    advance: Advance,
) -> None:
    from tensorgraft.engine.cluster import spread

    sizes = {file.name: file.size for file in files}

    def note(receipt: Receipt) -> None:
        finished(receipt)
        advance(sizes[receipt.name])

    spread(str(settings.ray), produce, files, note)


def _shared_bytes(files: Sequence[OutputFile], stage: Stage, settings: Settings) -> int:
    def shared(file: OutputFile) -> int:
        original = sharing.untouched(file) if settings.link else None
        if original and os.stat(original.path).st_dev == os.stat(stage.new).st_dev:
            return file.size
        return sharing.bytes_to_clone(file, stage.new)

    return sum(map(shared, files))


@contextmanager
def _as_output_error(output: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "\n  the disk is full; free some space or write elsewhere" if full else ""
        raise OutputError(f"cannot write {output}: {error.strerror or error}{hint}") from None
