"""Cleans up document folders that a crash would otherwise leave behind.

Before a folder is made, or a commit drops files from it, a marker of the same name is synced. Once the marker's lock
is free, whoever finds it removes every file of that folder that the catalog does not name.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from retro_mem.storage.files import PRIVATE_FILE, private, sync_folder


class Pending:
    def __init__(self, markers: Path, documents: Path) -> None:
        self._markers, self._documents = markers, documents

    def __bool__(self) -> bool:
        return any(self._markers.glob("*"))

    def claim(self, name: str) -> FileLock:
        """Marks a folder that is about to be written. It is left alone for as long as the returned lock is held."""
        lock = self._lock(name)
        lock.acquire()
        sync_folder(self._markers)
        return lock

    def mark(self, names: Iterable[str]) -> None:
        for name in names:
            open(self._markers / name, "ab", opener=private).close()
        sync_folder(self._markers)

    def sweep(self, files_in_use: Callable[[str], set[str]]) -> None:
        """The caller must keep writers out."""
        for marker in list(self._markers.glob("*")):
            try:
                with self._lock(marker.name).acquire(timeout=0):
                    folder, kept = self._documents / marker.name, files_in_use(marker.name)
                    if folder.is_dir() and not folder.is_symlink():
                        for file in folder.iterdir():
                            if file.name not in kept:
                                file.unlink()
                        if not kept:
                            folder.rmdir()
                    marker.unlink(missing_ok=True)
            except Timeout:
                continue

    def _lock(self, name: str) -> FileLock:
        return FileLock(self._markers / name, mode=PRIVATE_FILE, thread_local=False)
