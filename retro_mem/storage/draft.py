"""What the model has made of a document that is not committed yet."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from retro_mem.errors import NoSpace
from retro_mem.storage.documents import part_name
from retro_mem.storage.files import PRIVATE_FOLDER, checksum, checksum_of, reporting_full_disk, write_file
from retro_mem.storage.pending import if_free, lock_for, lockable
from retro_mem.storage.quantized import rows_for
from retro_mem.storage.table import id_key

_KEPT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Shard:
    """One part of a document. A row of `keys` is a token's key in each key head, then its kNN-LM key.

    `cache` is the keys and values of every layer, as quantized blocks.
    """

    keys: NDArray[np.float32]
    cache: NDArray[np.uint8] | None

    def first(self, tokens: int) -> "Shard":
        """Of whole blocks only."""
        return Shard(self.keys[:tokens], None if self.cache is None else self.cache[: rows_for(tokens)])

    def __add__(self, later: "Shard") -> "Shard":
        cache = None if self.cache is None or later.cache is None else np.concatenate([self.cache, later.cache])
        return Shard(np.concatenate([self.keys, later.keys]), cache)


class Draft:
    """In RAM, for a short text."""

    def __init__(self) -> None:
        self._shards: dict[int, Shard] = {}

    def has(self, part: int) -> bool:
        return part in self._shards

    def put(self, part: int, shard: Shard) -> None:
        self._shards[part] = shard

    def keys(self, part: int) -> NDArray[np.float32]:
        return self._shards[part].keys

    def move_cache(self, part: int, folder: Path) -> int | None:
        """Gives a document's folder the part's cache file, if there is one, and returns its checksum."""
        cache = self._shards[part].cache if part in self._shards else None
        return None if cache is None else write_file(folder / part_name(part), [cache.data])


class SavedDraft(Draft):
    """On disk, where an interrupted job finds it again. Nothing is synced: a part that fails its checksum is redone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, part: int) -> bool:
        with suppress(OSError, ValueError):
            _, keys_checksum, is_cached, cache_checksum = self._trailer(part)
            whole = not is_cached or checksum_of(self.folder / part_name(part)) in (cache_checksum, None)
            return whole and checksum(self.keys(part)) == keys_checksum
        return False

    def put(self, part: int, shard: Shard) -> None:
        cache_checksum = 0 if shard.cache is None else write_file(self.folder / part_name(part), [shard.cache.data])
        trailer = np.array([len(shard.keys), checksum(shard.keys), shard.cache is not None, cache_checksum], "<u4")
        write_file(self._path(part), [shard.keys.tobytes(), trailer.data])

    def keys(self, part: int) -> NDArray[np.float32]:
        values, count = np.fromfile(self._path(part), np.float32)[:-4], self._trailer(part)[0]
        return values.reshape(count, len(values) // max(1, count))

    def move_cache(self, part: int, folder: Path) -> int | None:
        """If the commit then fails, the part is still read, and only goes without its cache."""
        if not (self.folder / part_name(part)).exists():
            return None
        _, _, is_cached, cache_checksum = self._trailer(part)
        if not is_cached:
            return None
        os.replace(self.folder / part_name(part), folder / part_name(part))
        return cache_checksum

    def _trailer(self, part: int) -> list[int]:
        with open(self._path(part), "rb") as file:
            file.seek(-16, os.SEEK_END)
            return list(np.frombuffer(file.read(), "<u4").tolist())

    def _path(self, part: int) -> Path:
        return self.folder / f"keys-{part}"


class Drafts:
    """The saved drafts of a store. A draft's name tells its document, and then the text and model that it is for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __bool__(self) -> bool:
        return any(self._folder.glob("*/*"))

    def find(self, id: str, version: str) -> SavedDraft:
        return SavedDraft(self._folder / f"{_short(id)}-{_short(version)}")

    @contextmanager
    def writing(self, draft: SavedDraft) -> Iterator[None]:
        """The draft outlasts an interrupt or a failure, unless that is for lack of space."""
        with lock_for(draft.folder):
            try:
                with reporting_full_disk(self._folder.parent):
                    draft.folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
                    yield
            except NoSpace:
                shutil.rmtree(draft.folder, ignore_errors=True)
                raise
            shutil.rmtree(draft.folder, ignore_errors=True)

    def sweep(self, ids: list[str], everything: bool = False) -> None:
        """Removes those of some documents, and those left for a week. One that is being written stays."""
        prefixes = set(map(_short, ids)) if (folders := lockable(self._folder)) else set()
        for folder in folders:
            with if_free(folder) as free, suppress(FileNotFoundError):
                stale = everything or folder.name.partition("-")[0] in prefixes
                if free and not folder.is_symlink() and (stale or time.time() - folder.stat().st_mtime > _KEPT_SECONDS):
                    shutil.rmtree(folder, ignore_errors=True)


def _short(text: str) -> str:
    return id_key(text).hex()[:16]
