"""Repositories on the Hugging Face Hub, pinned to one commit, and what the cache has of them."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin

from huggingface_hub import constants, get_token

from tensorgraft.errors import InputError
from tensorgraft.storage import http, local, public, remote
from tensorgraft.storage.source import Folder, Source
from tensorgraft.text import did_you_mean

MAX_PAGE_BYTES = 50_000_000
MAX_PAGES = 1000

_COMMIT = r"[0-9a-f]{40}"
_REPOSITORY = r"(?:(?P<kind>model|dataset|space)s/)?(?P<id>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Repository:
    """The endpoint, token and cache are not held: each process has its own."""

    kind: str
    id: str
    revision: str  # a commit, once it is pinned
    location: str

    @property
    def cache(self) -> Path:
        root = os.path.expanduser(os.environ.get("HF_HUB_CACHE") or constants.HF_HUB_CACHE)
        return Path(os.path.expandvars(root), f"{self.kind}s--{self.id.replace('/', '--')}")

    def api(self, route: str) -> str:
        return f"{_endpoint()}/api/{self.kind}s/{self.id}/{route}/{quote(self.revision, safe='')}"

    def address(self, path: str) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{_endpoint()}/{kind}{self.id}/resolve/{self.revision}/{quote(path)}"


def parse(url: str) -> tuple[Repository, str]:
    """The repository of `hf://org/name[@revision][/path]`, and the path in it."""
    found = re.fullmatch(rf"({_REPOSITORY}(?:@{_REVISION})?)(?:/(?P<path>.*))?", url[5:], re.ASCII)
    revision = unquote(found["revision"] or "main") if found else ""
    if not found or "?" in url or not remote.is_plain_name(revision):
        raise InputError(
            f"{public(url)} is not a place on the Hub; write hf://org/name[@revision][/path]"
        )
    repository = Repository(found["kind"] or "model", found["id"], revision, f"hf://{found[1]}")
    return repository, (found["path"] or "").strip("/")


def from_web_address(url: str) -> str | None:
    """The hf:// form of the address of a page or a file on the Hub."""
    start, address = f"{public(_endpoint())}/", public(url).rstrip("/")
    route = rf"{_REPOSITORY}(?:/(?:resolve|blob|tree)/{_REVISION}(?P<path>/.*)?)?"
    found = re.fullmatch(route, address.removeprefix(start)) if address.startswith(start) else None
    if not found:
        return None
    kind = f"{found['kind']}s/" if found["kind"] else ""
    revision = f"@{found['revision']}" if found["revision"] else ""
    return f"hf://{kind}{found['id']}{revision}{unquote(found['path'] or '')}"


def locate(url: str, warn: Callable[[str], object]) -> Source | Folder:
    repository, path = parse(url)
    root, whole = _open(repository)
    if not whole and not _offline():
        warn(
            f"the Hub is out of reach, so {root.location} is read from the cache, "
            f"at commit {str(root.revision)[:12]}"
        )
    if not path:
        return root
    if path in root.files:
        return root.files[path]
    folder = _child(root, path)
    if not folder.files:
        fault = "does not exist" if whole else "is not in the cache, and the Hub is out of reach"
        raise InputError(f"{folder.location} {fault}{did_you_mean(path, root.files)}")
    return folder


class HubFile(http.HttpFile):
    def __init__(self, repository: Repository, path: str, size: int) -> None:
        super().__init__(f"{repository.location}/{path}", http.Version(size), repository.revision)
        self.repository, self.key = repository, path

    def fetch(self, offset: int, buffer: memoryview) -> None:
        if _offline():
            raise InputError(f"{self.location} is not in the cache, and HF_HUB_OFFLINE is set")
        with _explained(self.repository):
            self.fetch_from(self.repository.address(self.key), offset, buffer, _token())

    def beside(self) -> Folder:
        return _beside(self.repository, self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _file, (self.repository, self.key, self.size)


class CachedFile(local.LocalFile):
    """A file of the cache under its name on the Hub, from where other machines read it."""

    def __init__(self, repository: Repository, path: str) -> None:
        super().__init__(str(repository.cache / "snapshots" / repository.revision / path))
        self.location, self.revision = f"{repository.location}/{path}", repository.revision
        self.repository, self.key = repository, path

    def beside(self) -> Folder:
        return _beside(self.repository, self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _file, (self.repository, self.key, self.size)


def _file(repository: Repository, path: str, size: int) -> Source:
    with suppress(OSError):
        if (cached := CachedFile(repository, path)).size == size:
            return cached
    return HubFile(repository, path, size)


def _beside(repository: Repository, path: str) -> Folder:
    root, parent = _open(repository)[0], posixpath.dirname(path)
    return _child(root, parent) if parent else root


def _child(root: Folder, path: str) -> Folder:
    return replace(root.child(path), name=posixpath.basename(path))


def _open(repository: Repository) -> tuple[Folder, bool]:
    """A repository's files, and whether they are all of them or only those in the cache."""
    failure = InputError(f"{repository.location} is not in the cache, and HF_HUB_OFFLINE is set")
    if not _offline():
        try:
            with _explained(repository):
                pinned = _pinned(repository)
                return _folder(pinned, dict(_sizes(pinned))), True
        except http.UnreachableError as error:
            failure = error  # like huggingface_hub, make do with the cache
    commit = repository.revision
    with suppress(OSError, ValueError):
        commit = (repository.cache / "refs" / commit).read_text().strip()
    snapshot = repository.cache / "snapshots" / commit
    if not re.fullmatch(_COMMIT, commit) or not snapshot.is_dir():
        raise failure
    sizes = {name: file.size for name, file in local.folder(str(snapshot)).files.items()}
    return _folder(replace(repository, revision=commit), sizes), False


def _folder(repository: Repository, sizes: dict[str, int]) -> Folder:
    files = {path: _file(repository, path, sizes[path]) for path in sorted(sizes)}
    name = posixpath.basename(repository.id)
    return Folder(repository.location, name, files, repository.revision, remote=True)


def _pinned(repository: Repository) -> Repository:
    if re.fullmatch(_COMMIT, repository.revision):
        return repository
    answer, _ = _ask(f"{repository.api('revision')}?expand=sha", repository)
    commit = answer.get("sha") if isinstance(answer, dict) else None
    if not isinstance(commit, str) or not re.fullmatch(_COMMIT, commit):
        raise _not_a_hub()
    return replace(repository, revision=commit)


def _sizes(repository: Repository) -> Iterator[tuple[str, int]]:
    url, count = f"{repository.api('tree')}?recursive=true&expand=false", 0
    for _ in range(MAX_PAGES):
        entries, following = _ask(url, repository)
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise _not_a_hub()
        for entry in (entry for entry in entries if entry.get("type") == "file"):
            path, size = entry.get("path"), entry.get("size")
            if not isinstance(path, str) or type(size) is not int or size < 0:
                raise _not_a_hub()
            if remote.is_plain_name(path):
                yield path, size
        count += len(entries)
        if following is None:
            return
        if count > remote.MAX_LISTED_FILES:
            break
        # A mirror may name the Hub itself for the next page; only its cursor is taken.
        url = urljoin(url, f"?{following.partition('?')[2]}")
    raise remote.too_many_files(repository.location)


def _ask(url: str, repository: Repository) -> tuple[Any, str | None]:
    data, following = http.document(url, repository.location, _token(), MAX_PAGE_BYTES)
    try:
        return json.loads(data), following
    except (ValueError, RecursionError):
        raise _not_a_hub() from None


@contextmanager
def _explained(repository: Repository) -> Iterator[None]:
    try:
        yield
    except http.RefusedError as error:
        name, hint = repository.location, "" if _token() else f"; {_LOG_IN}"
        if error.code == "GatedRepo":
            page = repository.address("").partition("/resolve/")[0]
            message = f"{name} is gated\n  ask for access at {public(page)}{hint}"
        elif error.code == "RevisionNotFound":
            message = f"hf://{repository.id} has no revision {repository.revision!r}"
        elif error.code == "RepoNotFound" or (error.status == 401 and hint):
            message = f"{name} does not exist, or is private\n  check the name{hint}"
        elif error.status == 401:
            message = f"the Hub does not accept your token for {name}\n  {_LOG_IN}"
        else:
            raise
        raise InputError(message) from None


def _not_a_hub() -> InputError:
    return InputError(
        f"{public(_endpoint())} does not answer as the Hugging Face Hub does\n  check HF_ENDPOINT"
    )


# huggingface_hub reads its settings once, when it is imported; a notebook may set them later.


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def _is_set(name: str) -> bool:
    given = os.environ.get(name)
    return given.upper() in constants.ENV_VARS_TRUE_VALUES if given else getattr(constants, name)


def _offline() -> bool:
    return _is_set("HF_HUB_OFFLINE")


def _token() -> str | None:
    token = None if _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") else get_token()
    if token and not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"your Hugging Face token has a space or an accent in it\n  {_LOG_IN}")
    return token
