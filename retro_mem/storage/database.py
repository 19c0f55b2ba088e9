"""A folder of arrays and a catalog, which one process at a time changes and any number read."""

import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from retro_mem.errors import StoreError
from retro_mem.storage.catalog import Catalog
from retro_mem.storage.files import damaged, remove_file, reporting_full_disk, sync
from retro_mem.storage.table import GENERATION, Table

_T = TypeVar("_T")
_CATALOG_FILE = re.compile(r"catalog(?:-([1-9]\d*))?\.lmdb(-lock|-size|\.new)?")
_LOCK_FREE_TRIES = 3


def catalog_name(number: int) -> str:
    return f"catalog-{number}.lmdb" if number else "catalog.lmdb"


class Database:
    """Keeps its owner's view of the folder at the latest commit, by calling `load` whenever it falls behind.

    Readers take no lock. A commit may free pages and files that the next writer reuses, so a read counts only if
    nothing was committed while it ran; otherwise it runs again. Of several catalogs, the highest number counts.
    """

    def __init__(self, path: Path, load: Callable[[Table], None] = lambda _: None) -> None:
        self.path, self._load = path, load
        self._lock = threading.RLock()
        self._generation: int | None = None
        self._number, catalog = self._open_current()
        self._catalog: Catalog | None = catalog
        _databases.add(self)

    def close(self) -> None:
        with self._lock:
            if self._catalog is not None:
                self._catalog.close()
                self._catalog = None

    def generation(self) -> int:
        """A number that every commit raises."""
        with self._lock, self._transaction() as table:
            return self._generation_of(table)

    def read(self, work: Callable[[Table], _T]) -> _T:
        with self._lock:
            for _ in range(_LOCK_FREE_TRIES):
                with self._transaction() as table:
                    generation = self._generation_of(table)
                    try:
                        self._catch_up(table)
                        result = work(table)
                    except Exception:
                        if self.generation() == generation:
                            raise
                        continue
                if self.generation() == generation:
                    return result
            with self.alone() as table:
                return work(table)

    def glance(self, work: Callable[[Table], _T]) -> _T:
        """Runs once, with no lock, so a commit meanwhile may make its files look damaged."""
        with self._lock, self._transaction() as table:
            self._catch_up(table)
            return work(table)

    @contextmanager
    def alone(self) -> Iterator[Table]:
        """The latest commit, with writers kept out."""
        with self._lock, reporting_full_disk(self.path), self._transaction(write=True) as table:
            self._catch_up(table)
            yield table

    @contextmanager
    def write(self) -> Iterator[Table]:
        """One commit. The body must sync what it wrote to files. After an exception, the view is loaded afresh."""
        with self._lock:
            with self.alone() as table:
                generation, self._generation = self._generation_of(table) + 1, None
                table.start_checksum()
                yield table
                table.put_json(GENERATION, generation)
            self._generation = generation

    @property
    def is_mostly_free(self) -> bool:
        """Within `alone`."""
        return self._catalog is not None and self._catalog.is_mostly_free

    def supersede(self, latest: Table, source: Table) -> None:
        """Within `alone`, which gave `latest` and has changed nothing: commits a new catalog, a copy of `source`."""
        path = self.path / catalog_name(self._number + 1)
        draft = path.with_name(f"{path.name}.new")
        try:
            Catalog.create(draft, source, self._generation_of(latest) + 1)
            os.replace(draft, path)  # no file has that name yet
        finally:
            draft.unlink(missing_ok=True)
        sync([self.path])

    def sweep(self) -> bool:
        """Within `alone`: removes the files of all other catalogs. Returns whether it could."""
        others = [name for name, number, _ in self._files() if number != self._number]
        if others:
            sync([self.path])  # whoever committed this catalog may have been killed before that
        return all([remove_file(self.path / name) for name in others])  # noqa: C419

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[Table]:
        while True:
            if self._catalog is None:
                raise StoreError(f"{self.path} is closed. Open it again.")
            with self._catalog.transaction(write) as table:
                in_place = self._catalog.is_in_place
                if self._current() == self._number:
                    if not in_place:
                        raise StoreError(f"{self.path} has been removed or replaced. Open it again.")
                    yield table
                    return
            old, (self._number, self._catalog) = self._catalog, self._open_current()
            old.close()

    def _open_current(self) -> tuple[int, Catalog]:
        while True:
            number = self._current()
            try:
                return number, Catalog.open(self.path / catalog_name(number))
            except (OSError, StoreError):
                if self._current() == number:
                    raise

    def _current(self) -> int:
        return max((number for _, number, suffix in self._files() if not suffix), default=0)

    def _files(self) -> list[tuple[str, int, str | None]]:
        matches = map(_CATALOG_FILE.fullmatch, os.listdir(self.path))
        return [(match[0], int(match[1] or 0), match[2]) for match in matches if match]

    def _generation_of(self, table: Table) -> int:
        if not (value := table.get(GENERATION) or b"0").isdigit():
            raise damaged(self.path / catalog_name(self._number), "it has no valid generation")
        return int(value)

    def _catch_up(self, table: Table) -> None:
        if (generation := self._generation_of(table)) != self._generation:
            self._generation = None
            self._load(table)
            self._generation = generation


def _after_fork() -> None:
    """The thread that held a lock is not in the child, and may have been halfway through a change to the view."""
    for database in _databases:
        database._lock, database._generation = threading.RLock(), None


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
