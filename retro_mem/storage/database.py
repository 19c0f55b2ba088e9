"""A folder of arrays and a catalog, which one process at a time changes and any number read."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from retro_mem.errors import StoreError
from retro_mem.storage.catalog import Catalog, Table
from retro_mem.storage.files import PRIVATE_FOLDER, private, sync_folder

_T = TypeVar("_T")
_CATALOG = "catalog.lmdb"
_GENERATION = b"generation"
_LOCK_FREE_TRIES = 3


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """A private folder with an empty catalog. A new one appears at `path` whole, on a clean exit, if no other has."""
    path = path.resolve()
    if path.is_dir():  # it may be a mount point or someone's working directory, so it cannot be replaced
        path.chmod(PRIVATE_FOLDER)
        open(path / _CATALOG, "xb", opener=private).close()
        Catalog.create(path / _CATALOG)
        yield path
        sync_folder(path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".retro-mem-", dir=path.parent))
    try:
        Catalog.create(draft / _CATALOG)
        yield draft
        sync_folder(draft)
        try:
            os.replace(draft, path)
        except OSError:
            if is_vacant(path):
                raise
        sync_folder(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Database:
    """Keeps its owner's view of the folder at the latest commit, by calling `load` whenever it falls behind.

    Readers take no lock. A commit may free pages and files that the next writer reuses, so a read counts only if
    nothing was committed while it ran; otherwise it runs again.
    """

    def __init__(self, path: Path, load: Callable[[Table], None]) -> None:
        self.path = path
        self._load = load
        self._catalog: Catalog | None = Catalog.open(path / _CATALOG)
        self._lock = threading.RLock()
        self._generation: int | None = None

    def close(self) -> None:
        with self._lock:
            if self._catalog is not None:
                self._catalog.close()
                self._catalog = None

    def remove_files(self) -> None:
        for file in self.path.glob(f"{_CATALOG}*"):
            file.unlink()

    def generation(self) -> int:
        """A number that every commit raises."""
        with self._lock:
            return self._latest()

    def read(self, work: Callable[[Table], _T]) -> _T:
        with self._lock:
            for _ in range(_LOCK_FREE_TRIES):
                with self._open().transaction() as table:
                    generation = table.get_json(_GENERATION, 0)
                    try:
                        self._catch_up(table)
                        result = work(table)
                    except (OSError, StoreError):
                        if self._latest() == generation:
                            raise
                        continue
                if self._latest() == generation:
                    return result
            with self.alone() as table:
                return work(table)

    @contextmanager
    def alone(self) -> Iterator[Table]:
        """The latest commit, with writers kept out."""
        with self._lock, self._open().transaction(write=True) as table:
            self._catch_up(table)
            yield table

    @contextmanager
    def write(self) -> Iterator[Table]:
        """One commit. The body must sync what it wrote to files. After an exception, the view is loaded afresh."""
        with self._lock:
            with self._open().transaction(write=True) as table:
                generation = self._catch_up(table) + 1
                self._generation = None
                yield table
                table.put_json(_GENERATION, generation)
            self._generation = generation

    def _catch_up(self, table: Table) -> int:
        generation: int = table.get_json(_GENERATION, 0)
        if generation != self._generation:
            self._generation = None
            self._load(table)
            self._generation = generation
        return generation

    def _latest(self) -> int:
        with self._open().transaction() as table:
            return int(table.get_json(_GENERATION, 0))

    def _open(self) -> Catalog:
        if self._catalog is None:
            raise StoreError(f"{self.path} is closed. Open it again.")
        return self._catalog
