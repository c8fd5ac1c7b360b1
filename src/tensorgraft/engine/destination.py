"""Which outputs may be written, decided before any byte is."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator

from tensorgraft.errors import OutputError
from tensorgraft.plan import Plan
from tensorgraft.text import human_size

_CACHE_LAYOUT = re.compile(r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs|refs)(/|$)")


def resolve(output: str) -> str:
    """The absolute path of an output. If that is a link, it is the link and not its target."""
    parent, name = os.path.split(os.path.expanduser(output).rstrip(os.sep) or os.sep)
    if name in (".", ".."):
        return os.path.realpath(os.path.join(parent, name))
    return os.path.join(os.path.realpath(parent), name)


def is_occupied(path: str) -> bool:
    if os.path.isdir(path) and not os.path.islink(path):
        return bool(os.listdir(path))
    return os.path.lexists(path)


def files_in(folder: str) -> Iterator[str]:
    """The relative names of everything under a folder; a linked folder counts as one file."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in (*files, *links):
            yield os.path.relpath(os.path.join(parent, name), folder)


def check_place(output: str, plan: Plan, force: bool) -> None:
    path = resolve(output)
    if in_hub_cache(path):
        raise OutputError(f"{output} is in the Hugging Face cache, which is never written")
    if plan.folder and _is_within(os.getcwd(), path):
        raise OutputError(f"{output} is or holds the working directory; name a folder of its own")
    if plan.folder and os.path.ismount(path):
        raise OutputError(
            f"{output} is a mount point, which cannot be replaced; name a folder in it"
        )
    if not os.path.isdir(parent := _nearest_parent(path)):
        raise OutputError(f"cannot write {output}: {parent} is a file, not a folder")
    is_folder = os.path.isdir(path)
    check_occupant(
        output,
        plan,
        force,
        beside=lambda name: os.path.lexists(os.path.join(os.path.dirname(path), name)),
        other_kind=os.path.exists(path) and is_folder != bool(plan.folder),
        occupied=is_occupied(path),
        inside=files_in(path) if is_folder and os.listdir(path) else None,
    )


def check_occupant(
    output: str,
    plan: Plan,
    force: bool,
    *,
    beside: Callable[[str], object],
    other_kind: bool,
    occupied: bool,
    inside: Iterable[str] | None,
) -> None:
    """The rules for what is already at an output, on a disk or in an object store.

    `beside` says whether a file of some name lies next to it, `other_kind` whether it is a file
    in place of a folder or the reverse, and `inside` names the files of a folder that is not empty.
    """
    for name in filter(beside, plan.conflicts):
        raise OutputError(
            f"{output} would lie beside {name}, and a loader would silently take one of them"
            "\n  write the whole folder, or choose another name"
        )
    if other_kind:
        found, wanted = ("file", "folder") if plan.folder else ("folder", "file")
        raise OutputError(f"{output} is a {found}, and this output is a {wanted}")
    if occupied and not force:
        raise OutputError(f"{output} already exists; use --force to replace it")
    if plan.folder and inside is not None and not any(map(plan.folder.is_model, inside)):
        raise OutputError(f"{output} holds no model, so --force will not replace it")


def check_space(output: str, size: int, shared: Callable[[], int] = lambda: 0) -> None:
    """`shared` gives the bytes that will take no new space; it is asked only if that matters."""
    free = shutil.disk_usage(_nearest_parent(resolve(output))).free
    if size > free and (size := size - shared()) > free:
        raise OutputError(
            f"not enough space for {output}: it needs {human_size(size)}, "
            f"and {human_size(free)} is free"
        )


def _nearest_parent(path: str) -> str:
    parent = os.path.dirname(path)
    return parent if os.path.exists(parent) else _nearest_parent(parent)


def _is_within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def in_hub_cache(path: str) -> bool:
    home = os.environ.get("HF_HOME") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    cache = os.environ.get("HF_HUB_CACHE") or os.path.join(home, "hub")
    cache = os.path.realpath(os.path.expanduser(cache))
    return _is_within(path, cache) or bool(_CACHE_LAYOUT.search(path))
