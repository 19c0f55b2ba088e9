"""The folder of an index that was saved on its own."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from retro_mem.errors import StoreError
from retro_mem.storage import creating
from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.database import Database
from retro_mem.storage.files import PRIVATE_FILE, sync
from retro_mem.storage.manifest import require_known_format
from retro_mem.storage.table import Table

_T = TypeVar("_T")
_MARKER = "index.json"
_FORMAT = 1  # later formats changed stores only


class Home:
    """Unsaved changes go to pages that no commit names, so whoever has any holds the folder's lock."""

    def __init__(self, path: Path, on_commit: Callable[[Table], None], create: bool = False) -> None:
        if create and creating.is_vacant(path):
            creating.create(path, _MARKER, {"format": _FORMAT})
        if not (path / _MARKER).is_file():
            raise StoreError(f"{path} is not a saved index. Name one{', or a new or empty folder' * create}.")
        require_known_format(path, json.loads((path / _MARKER).read_bytes())["format"])
        self.path = path.resolve()
        self.arrays = ArrayFolder(self.path)
        self._lock = FileLock(self.path / "writer.lock", mode=PRIVATE_FILE, thread_local=False)
        self._changed = False
        self._database = Database(self.path, lambda table: None if self._changed else on_commit(table / "index"))

    def read(self, work: Callable[[], _T]) -> _T:
        return work() if self._changed else self._database.read(lambda _: work())

    def frozen(self) -> AbstractContextManager[object]:
        """The latest commit, or this object's own changes, with other saves kept out."""
        return self._database.alone()

    def state(self) -> bytes | None:
        return self._database.read(lambda table: (table / "index").get(b"state"))

    def begin_change(self) -> None:
        if not self._changed:
            try:
                self._lock.acquire(timeout=0)
            except Timeout as error:
                raise StoreError(
                    f"Another index has unsaved changes to {self.path}. Save or close it first."
                ) from error
            self._database.read(lambda _: None)
            self._changed = True

    def save(self, commit: Callable[[Table, ArrayFolder], None]) -> None:
        self.begin_change()
        with self._database.write() as table:
            commit(table / "index", self.arrays)
            sync([self.path])
        self.arrays.sweep([self.state()])
        self._end_change()

    def close(self) -> None:
        self._end_change()
        self._database.close()

    def _end_change(self) -> None:
        self._changed = False
        self._lock.release(force=True)
