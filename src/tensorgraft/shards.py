"""The shards of a folder, each opened only when a tensor in it is needed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tensorgraft.errors import FormatError, InputError, refuse
from tensorgraft.storage import CONNECTIONS, Folder, Source
from tensorgraft.tensor import Promised, Tensor, work
from tensorgraft.text import counted, natural

if TYPE_CHECKING:
    from tensorgraft.checkpoint import Checkpoint


class Shards:
    def __init__(
        self, folder: Folder, of_tensor: Mapping[str, str], read: Callable[[Source], Checkpoint]
    ) -> None:
        self.folder, self.of_tensor, self._read = folder, of_tensor, read
        self.names = sorted(set(of_tensor.values()), key=natural)
        self.opened: dict[str, Checkpoint] = {}
        self._surveyed = False
        self._promised: dict[str, Promised] = {}
        self._strays: dict[str, str] = {}

    def promise(self) -> Mapping[str, Tensor]:
        """Every tensor of the index, without opening a shard."""
        find = self.find
        self._promised = {name: Promised(find, name) for name in self.of_tensor}
        return self._promised

    def enter(self, shard: str, checkpoint: Checkpoint) -> None:
        """Take in a shard that has been read."""
        promised, of_tensor = self._promised, self.of_tensor
        for name, entry in checkpoint.entries.items():
            if of_tensor.get(name) != shard:
                verdict = f"puts in {of_tensor[name]}" if name in of_tensor else "does not name"
                self._strays[name] = f"{shard} holds {name!r}, which the index {verdict}"
            elif promised:
                promised[name].keep(entry.tensor)
        self.opened[shard] = checkpoint

    def is_absent(self, shard: str) -> bool:
        if not self._surveyed:
            self.folder.look_for(self.names)
            self._surveyed = True
        return shard not in self.folder.files

    def open(self, shard: str) -> Checkpoint:
        """One shard, as a checkpoint of its own."""
        if shard not in self.opened:
            self._refuse_absent([shard])
            self.enter(shard, self._read(self.folder.files[shard]))
        return self.opened[shard]

    def open_for(self, names: Iterable[str]) -> list[str]:
        """Open the shards that hold these tensors, and return their names."""
        needed = sorted(set(map(self.of_tensor.__getitem__, names)), key=natural)
        self.open_all(needed)
        return needed

    def open_all(self, shards: Sequence[str]) -> None:
        self._refuse_absent(shards)
        self.open_ahead(shards)
        for shard in shards:
            self.open(shard)

    def open_ahead(self, shards: Iterable[str]) -> None:
        """Open remote shards several at a time. Damaged or absent ones are left for `open`."""

        def read(shard: str) -> Checkpoint | None:
            with suppress(FormatError):
                return self._read(self.folder.files[shard])
            return None

        closed = [shard for shard in shards if self.folder.remote and shard not in self.opened]
        if len(closed) > 1:
            self.folder.look_for(closed)
            closed = [shard for shard in closed if shard in self.folder.files]
            with work.limits(jobs=CONNECTIONS):
                found = zip(closed, work.each(read, closed), strict=True)
            for shard, opened in found:
                if opened is not None:
                    self.enter(shard, opened)

    def find(self, name: str) -> Tensor:
        shard = self.of_tensor[name]
        entry = self.open(shard).entries.get(name)
        if entry is None:
            raise FormatError(f"the index puts {name!r} in {shard}, which does not hold it")
        return entry.tensor

    def strays(self) -> dict[str, str]:
        """A message for each tensor in an opened shard that the index does not put there."""
        return self._strays

    def all_strays(self) -> dict[str, str]:
        """The strays of every shard that can be opened."""
        self.open_ahead(self.names)
        for shard in self.names:
            with suppress(InputError):
                self.open(shard)
        return self.strays()

    def refuse_strays(self, wanted: Callable[[str], bool]) -> None:
        refuse(
            f"the index of {self.folder.location} is wrong; mend it, or exclude these:",
            [message for name, message in self.strays().items() if wanted(name)],
            FormatError,
        )

    def _refuse_absent(self, shards: Sequence[str]) -> None:
        self.folder.look_for(shards)
        absent = [shard for shard in shards if shard not in self.folder.files]
        if absent:
            title = f"{self.folder.location} lacks {counted(len(absent), 'shard')} that this needs:"
            refuse(title, absent, InputError)


class SharedMetadata(Mapping[str, str]):
    """The metadata on which the opened shards agree. If none is open, it opens the first."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards

    def _agreed(self) -> dict[str, str]:
        shards = self._shards
        at_hand = (shard for shard in shards.names if shard in shards.folder.files)
        chosen = sorted(shards.opened) or itertools.islice(at_hand, 1)
        opened = [shards.open(shard).metadata for shard in chosen]
        first = opened[0] if opened else {}
        return {k: v for k, v in first.items() if all(other.get(k) == v for other in opened)}

    def __getitem__(self, key: str) -> str:
        return self._agreed()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._agreed())

    def __len__(self) -> int:
        return len(self._agreed())
