"""The append-only log of keys, from which every index is derived."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from retro_mem.kernels.jit import Array
from retro_mem.storage.arrays import ArrayFolder, GrowingArray
from retro_mem.storage.files import damaged

_CHUNK_VALUES = 1 << 21


class KeyLog:
    """Rows of a key and its id. Removing one appends its number to `dead`; `compacted` gives the space back."""

    def __init__(self, dim: int, folder: ArrayFolder, state: dict[str, Any] | None = None) -> None:
        self.dim, self._folder = dim, folder
        layout = {"keys": (np.float32, (dim,)), "ids": (np.int64, ()), "dead": (np.int32, ())}
        self.arrays = {
            kind: folder.open(state[kind], *form) if state else folder.new(kind, *form) for kind, form in layout.items()
        }
        self.keys, self.ids, self._dead = self.arrays.values()
        self.next_id: int = state["next_id"] if state else 0
        # While ids only rise, as a store's do, the log itself is the sorted table that finds a row.
        self._rising: bool = state["rising"] if state else True
        self._by_id: list[tuple[Array, Array]] = []
        self._sorted_rows = 0
        self._alive: GrowingArray | None = None

    def __len__(self) -> int:
        return len(self.ids) - len(self._dead)

    @property
    def alive(self) -> Array:
        """A flag for each row."""
        if self._alive is None:
            self._alive = GrowingArray(np.bool_)
            self._alive.extend(len(self.ids))[:] = True
            self._alive.data[self._dead.data] = False
        return self._alive.data

    @property
    def mostly_dead(self) -> bool:
        return len(self._dead) > len(self)

    def live_rows(self) -> Array:
        return np.flatnonzero(self.alive).astype(np.int32)

    def chunks(self, rows: Array, most: int = _CHUNK_VALUES) -> Iterator[Array]:
        """`rows` in pieces whose keys take a few megabytes, or of `most` rows if that is less."""
        step = max(1, min(most, _CHUNK_VALUES // self.dim))
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def append(self, keys: Array, ids: Array) -> None:
        self._rising = self._rising and bool(ids[0] >= self.next_id and (ids[1:] > ids[:-1]).all())
        self.next_id = max(self.next_id, int(ids.max()) + 1)
        self.keys.append(keys)
        self.ids.append(ids)
        if self._alive is not None:
            self._alive.extend(len(ids))[:] = True

    def changes_since(self, bookmark: tuple[int, int, int]) -> tuple[Array, Array]:
        """The live rows that were added, and the older rows that were killed."""
        rows, dead, _ = bookmark
        added, killed = np.arange(rows, len(self.ids), dtype=np.int32), self._dead.data[dead:]
        return added[self.alive[rows:]] if len(killed) else added, killed[killed < rows]

    def bookmark(self) -> tuple[int, int, int]:
        return len(self.ids.data), len(self._dead.data), self.next_id

    def roll_back(self, bookmark: tuple[int, int, int]) -> None:
        rows, dead, self.next_id = bookmark
        for array, length in ((self.keys, rows), (self.ids, rows), (self._dead, dead)):
            array.truncate(length)
        self._alive, self._by_id, self._sorted_rows = None, [], 0

    def kill(self, rows: Array) -> None:
        self.alive[rows] = False
        self._dead.append(rows)

    def find(self, ids: Array) -> Array:
        """The live row of each id, or -1."""
        found = np.full(len(ids), -1, np.int32)
        if len(ids) and len(self) and ids.min() < self.next_id:
            for known, rows in [(self.ids.data, None)] if self._rising else self._sorted_runs():
                # Of an id's rows, only the last can be alive.
                places = np.searchsorted(known, ids, side="right") - 1
                candidates = places if rows is None else rows[places]
                hit = (known[places] == ids) & self.alive[candidates]
                found[hit] = candidates[hit]
        return found

    def _sorted_runs(self) -> list[tuple[Array, Array]]:
        """Sorted ids and their rows, in runs that at least halve in length, so each row is sorted O(log N) times."""
        start, stop = self._sorted_rows, len(self.ids)
        if start < stop:
            while self._by_id and len(self._by_id[-1][0]) < 2 * (stop - start):
                start -= len(self._by_id.pop()[0])
            rows = np.argsort(self.ids.data[start:stop], kind="stable") + start
            self._by_id.append((self.ids.data[rows], rows))
            self._sorted_rows = stop
        return self._by_id

    def require_intact(self) -> None:
        for array in self.arrays.values():
            if not array.is_intact():
                raise damaged(array.path)

    def compacted(self) -> "KeyLog":
        """In new arrays, which hold no trace of a dead row or of a change that was taken back."""
        self.require_intact()  # or the copy would get a checksum that hides the damage
        fresh = KeyLog(self.dim, self._folder)
        for rows in self.chunks(self.live_rows()):
            fresh.append(self.keys.data[rows], self.ids.data[rows])
        fresh.next_id = self.next_id
        return fresh

    def save(self, folder: ArrayFolder) -> dict[str, Any]:
        arrays = {kind: folder.save(kind, array) for kind, array in self.arrays.items()}
        return {**arrays, "next_id": self.next_id, "rising": self._rising}
