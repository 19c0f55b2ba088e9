"""Arrays that grow at the end, in RAM or in a memory-mapped file."""

import math
import mmap
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import DTypeLike, NDArray

from retro_mem.storage.files import checksum, damaged, private, remove_file, require_size, sync

_ALIGNMENT = 64
_FILE_NAME = re.compile(r"[a-z]+-[0-9a-f]{16}\.bin")


class Saved(TypedDict):
    file: str
    length: int
    checksum: NotRequired[int]


class GrowingArray:
    """Rows of one shape. A file holds them raw, little-endian, and may be longer than they are.

    The length is not in the file: the owner calls `sync`, then commits the length to the catalog.
    """

    def __init__(
        self, dtype: DTypeLike, shape: tuple[int, ...] = (), path: Path | None = None, length: int = 0
    ) -> None:
        self._dtype, self._shape, self.path = np.dtype(dtype), shape, path
        self._row_bytes = self._dtype.itemsize * math.prod(shape)
        self._map: mmap.mmap | None = None
        self.summed = 0, 0  # the first rows that have a checksum, and that checksum
        self._room: NDArray[Any] = np.empty((0, *shape), dtype)
        if path is not None and length:
            require_size(path, length * self._row_bytes)
            self._attach(path, length)
        self.data: NDArray[Any] = self._room[:length]

    def __len__(self) -> int:
        return len(self.data)

    def extend(self, count: int) -> NDArray[Any]:
        """Adds rows of arbitrary content, and returns them. Earlier views of `data` may be left behind."""
        length = len(self.data)
        if length + count > len(self._room):
            self._reserve(length + count)
        self.data = self._room[: length + count]
        return self.data[length:]

    def append(self, rows: NDArray[Any]) -> None:
        self.extend(len(rows))[:] = rows

    def truncate(self, length: int) -> None:
        self.data, self.summed = self._room[:length], self.summed if self.summed[0] <= length else (0, 0)

    def checksum(self) -> int:
        """Of an array that is only appended to. It reads the new rows alone."""
        self.summed = len(self.data), checksum(self.data[self.summed[0] :], self.summed[1])
        return self.summed[1]

    def is_intact(self) -> bool:
        return checksum(self.data[: self.summed[0]]) == self.summed[1]

    def sync(self) -> None:
        if self._map is not None and self.path is not None:
            self._map.flush()
            sync([self.path])

    def _reserve(self, rows: int) -> None:
        if self.path is None:
            # Untouched memory costs nothing, and a row that starts on a cache line is read faster.
            size = max(rows, 2 * len(self._room)) * self._row_bytes
            raw = np.empty(size + _ALIGNMENT, np.uint8)
            self._room = self._rows(raw[-raw.ctypes.data % _ALIGNMENT :][:size])
            self._room[: len(self.data)] = self.data
            return
        with open(self.path, "ab", opener=private) as file:
            rows = self._grow(file, rows)
        self._attach(self.path, rows)

    def _grow(self, file: IO[bytes], rows: int) -> int:
        """Returns how many rows the file then has room for."""
        size = os.fstat(file.fileno()).st_size
        if size >= rows * self._row_bytes:
            return size // self._row_bytes
        rows = max(rows, size // self._row_bytes * 9 // 8)
        # Claiming the blocks now turns a full disk into an error, not a signal at some later write.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), size, rows * self._row_bytes - size)
        else:
            file.seek(size)
            for start in range(size, rows * self._row_bytes, 1 << 22):
                file.write(bytes(min(1 << 22, rows * self._row_bytes - start)))
            file.flush()
        return rows

    def _attach(self, path: Path, rows: int) -> None:
        if path.is_symlink():  # a store from a stranger must not have us write elsewhere
            raise damaged(path, "it is a link")
        writable = os.access(path, os.W_OK)
        with open(path, "rb+" if writable else "rb") as file:
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_COPY
            self._map = mmap.mmap(file.fileno(), rows * self._row_bytes, access=access)
        self._room = self._rows(np.frombuffer(self._map, np.uint8))

    def _rows(self, raw: NDArray[np.uint8]) -> NDArray[Any]:
        return raw.view(self._dtype).reshape(-1, *self._shape)


class ArrayFolder:
    """Makes and reopens arrays: in RAM if `path` is None, else as files with names that are never used twice."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path

    def new(self, kind: str, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> GrowingArray:
        return GrowingArray(dtype, shape, self.path and self.path / f"{kind}-{secrets.token_hex(8)}.bin")

    def open(self, saved: Saved, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> GrowingArray:
        if self.path is None or not _FILE_NAME.fullmatch(saved["file"]):
            raise damaged(self.path, f"its catalog names the file {saved['file']!r}")
        array = GrowingArray(dtype, shape, self.path / saved["file"], saved["length"])
        array.summed = (saved["length"], saved["checksum"]) if "checksum" in saved else (0, 0)
        return array

    def save(self, kind: str, array: GrowingArray, changes: bool = False) -> Saved:
        """Makes an array durable here, copying it if it lives elsewhere. Returns what the catalog must record.

        One whose rows can change has no checksum of its own.
        """
        if array.path is None or array.path.parent != self.path:
            rows, array = array.data, self.new(kind, array.data.dtype, array.data.shape[1:])
            array.append(rows)
        assert array.path is not None, "RAM is not durable"
        if changes or array.summed[0] < len(array):
            array.sync()
        saved: Saved = {"file": array.path.name, "length": len(array)}
        return saved if changes else {**saved, "checksum": array.checksum()}

    def sweep(self, states: Iterable[bytes | None]) -> None:
        """Removes each array's file that none of the committed `states` names. The caller must keep writers out."""
        kept = {name for state in states for name in _FILE_NAME.findall((state or b"").decode())}
        for file in list(self.path.glob("*.bin")) if self.path else ():
            if _FILE_NAME.fullmatch(file.name) and file.name not in kept:
                remove_file(file)
