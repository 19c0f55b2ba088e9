"""Cleans up document folders that a crash would otherwise leave behind.

Before folders are made, or a commit drops files from them, a marker that names them is synced. Once the marker's lock
is free, whoever finds it removes every file of those folders that the catalog does not name.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from retro_mem.storage.documents import folder_name
from retro_mem.storage.files import PRIVATE_FILE, remove_file, sync, write_file

_FOLDER_NAME = re.compile(r"[0-9a-f]{16}")


def lock_for(path: Path) -> FileLock:
    return FileLock(path.with_name(f"{path.name}.lock"), mode=PRIVATE_FILE, thread_local=False)


@contextmanager
def if_free(path: Path) -> Iterator[bool]:
    """Whether nobody holds the lock of a file or folder. If the block then removes that, the lock's file goes too."""
    lock = lock_for(path)
    with suppress(Timeout):
        lock.acquire(timeout=0)
    try:
        yield lock.is_locked
        if lock.is_locked and not path.exists():
            remove_file(Path(lock.lock_file))
    finally:
        lock.release(force=True)


def lockable(folder: Path) -> set[Path]:
    """Whatever is in a folder, or has left a lock's file there."""
    return {path.with_name(path.name.removesuffix(".lock")) for path in folder.glob("*")}


class Pending:
    def __init__(self, markers: Path, documents: Path) -> None:
        self._markers, self._documents = markers, documents

    def __bool__(self) -> bool:
        return any(self._markers.glob("*"))

    @contextmanager
    def claim(self, folders: Iterable[int]) -> Iterator[None]:
        """Marks folders that are about to be written. They are left alone until the block ends."""
        marker = self._markers / secrets.token_hex(16)
        with lock_for(marker):
            self._write(marker, folders)
            yield

    def mark(self, folders: Iterable[int]) -> None:
        """The caller must keep writers out."""
        if folders := list(folders):
            self._write(self._markers / secrets.token_hex(16), folders)

    def sweep(self, files_in_use: Callable[[str], set[str]]) -> None:
        """The caller must keep writers out."""
        for marker in lockable(self._markers):
            with if_free(marker) as free, suppress(FileNotFoundError, PermissionError):
                if free:
                    # Formats 1 and 2 gave the marker the folder's name.
                    names = [marker.name, *marker.read_bytes().decode("ascii", "replace").split()]
                    folders = [self._documents / name for name in names if _FOLDER_NAME.fullmatch(name)]
                    sync(list({place for path in folders for place in _clear(path, files_in_use(path.name))}))
                    marker.unlink()

    def _write(self, marker: Path, folders: Iterable[int]) -> None:
        write_file(marker, ["\n".join(map(folder_name, folders)).encode()])
        sync([marker, self._markers])


def _clear(folder: Path, kept: set[str]) -> list[Path]:
    """Returns the folder that has changed, if any has."""
    if not folder.is_dir() or folder.is_symlink():
        return []
    others = [file for file in folder.iterdir() if file.name not in kept]
    for file in others:
        file.unlink()
    if not kept:
        folder.rmdir()
    return [folder] * bool(others) if kept else [folder.parent]
