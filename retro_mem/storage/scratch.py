"""Files that have no name, so that nobody else can read them and a killed process leaves none behind."""

import mmap
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from retro_mem.storage.arrays import ArrayFolder, GrowingArray


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "retro-mem"


def _scratch_folder() -> Path:
    """The cache folder if it can be, since /tmp is often RAM."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    return cache_folder() if os.access(cache_folder(), os.W_OK) else Path(tempfile.gettempdir())


def scratch_free_bytes() -> int:
    return shutil.disk_usage(_scratch_folder()).free


def scratch_file(owner: object) -> IO[bytes]:
    """Closed when its owner goes."""
    file = tempfile.TemporaryFile(dir=_scratch_folder())  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class ScratchArray(GrowingArray):
    """In RAM while it is small, since each mapped file holds descriptors."""

    _IN_RAM_BYTES = 1 << 20
    _file: IO[bytes] | None = None

    def _reserve(self, rows: int) -> None:
        if self._file is None and rows * self._row_bytes <= self._IN_RAM_BYTES:
            super()._reserve(rows)
            return
        moving, self._file = self._file is None, self._file or scratch_file(self)
        size_bytes = self._grow(self._file, rows) * self._row_bytes
        self._room = self._rows(np.frombuffer(mmap.mmap(self._file.fileno(), size_bytes), np.uint8))
        if moving:
            self._room[: len(self.data)] = self.data


class ScratchFolder(ArrayFolder):
    def new(self, kind: str, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> GrowingArray:
        return ScratchArray(dtype, shape)
