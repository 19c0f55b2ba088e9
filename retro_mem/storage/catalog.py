"""The LMDB file in which every change to a store is published by one commit."""

import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import lmdb

from retro_mem.errors import NoSpace, StoreError
from retro_mem.storage.files import PRIVATE_FILE, damaged, private, require_size, sync
from retro_mem.storage.table import GENERATION, Table

_HEADROOM_BYTES = 1 << 34  # of address space only, for one commit: the file grows with its contents
_PATIENCE_SECONDS = 30


def _size_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-size")


def _recorded_size(path: Path) -> int:
    """0 if the record is missing or torn. Formats 1 and 2 have the size once, and later ones twice."""
    recorded = _size_path(path).read_bytes() if _size_path(path).exists() else b""
    size = int.from_bytes(recorded[:8], "little")
    return size if recorded[8:] in (b"", recorded[:8]) and size % 4096 == 0 and size < 1 << 48 else 0


def _map_bytes(file_bytes: int) -> int:
    return 2 * file_bytes + _HEADROOM_BYTES


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except (lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError, lmdb.VersionMismatchError) as error:
        raise damaged(path, str(error).removeprefix(f"{path}: ")) from error
    except lmdb.Error as error:
        # LMDB reports a write that was cut short as EIO.
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EFBIG, errno.EIO)):
            raise NoSpace(f"Cannot write to {path}: {error}. If the disk is full, free some space.") from error
        raise StoreError(f"Cannot use {path}: {error}.") from error


class Catalog:
    """LMDB allows one handle on a file in a process, so `open` shares and `close` counts."""

    def __init__(self, path: Path, identity: tuple[int, int]) -> None:
        self._path, self._identity = path, identity
        self._users = self._transactions = self._pid = 0
        self._environment: Any = None

    @staticmethod
    def create(path: Path, source: Table | None = None, generation: int = 0) -> None:
        """A synced file with the entries of `source`. Unlike LMDB's own copy, it takes no byte of a deleted one."""
        path.unlink(missing_ok=True)
        options: dict[str, Any] = {"subdir": False, "mode": PRIVATE_FILE, "lock": False, "lib_version": 0}
        with _reporting(path), lmdb.open(str(path), map_size=1 << 20, **options) as environment:
            if source is not None:
                environment.set_mapsize(_map_bytes(sum(len(key) + len(value) for key, value in source.scan())))
                with environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(source.scan(), append=True)
                    Table(transaction).put_json(GENERATION, generation)
        sync([path])

    @staticmethod
    def open(path: Path) -> "Catalog":
        if path.is_symlink() or path.with_name(f"{path.name}-lock").is_symlink():
            raise damaged(path, "it or its lock is a link")
        require_size(path, _recorded_size(path) or 1)
        status = path.stat()
        identity = status.st_dev, status.st_ino
        with _guard, _reporting(path):
            catalog = _open.get(identity) or Catalog(path, identity)
            catalog._connect()
            catalog._users += 1
            return _open.setdefault(identity, catalog)

    def close(self) -> None:
        with _guard:
            self._users -= 1
            if self._users == 0:
                del _open[self._identity]
                self._environment.close()

    @property
    def is_mostly_free(self) -> bool:
        """LMDB reuses free pages, but never gives them back. Call this within a transaction."""
        counts = self._environment.stat()
        used_bytes = counts["psize"] * (counts["branch_pages"] + counts["leaf_pages"] + counts["overflow_pages"])
        return self._allotted_bytes > 4 * used_bytes + (16 << 20)

    @property
    def is_in_place(self) -> bool:
        with suppress(FileNotFoundError):
            status = os.stat(self._path)
            return (status.st_dev, status.st_ino) == self._identity
        return False

    @property
    def _allotted_bytes(self) -> int:
        """Not the file's size, which on Windows is the map's."""
        return int((self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"])

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Table]:
        """A snapshot, or the one writer's turn. A write is durable on a clean exit, and undone by an exception."""
        with _reporting(self._path):
            transaction = self._begin(write)
            try:
                with transaction:
                    yield (table := Table(transaction))
                    table.update_checksum()
                if write:
                    self._committed()
            finally:
                self._end()

    def _begin(self, write: bool) -> Any:
        """The map can grow only while this process has no transaction, so it does so long before it must."""
        outgrown, deadline = False, time.monotonic() + _PATIENCE_SECONDS
        while True:
            with _guard:
                self._connect()
                if (write or outgrown) and not self._transactions:
                    self._grow()
                self._users, self._transactions = self._users + 1, self._transactions + 1
            try:
                if write:
                    self._environment.reader_check()  # a reader that was killed would keep old pages in use
                return self._environment.begin(write=write)
            except BaseException as error:
                self._end()
                if not isinstance(error, lmdb.MapResizedError) or time.monotonic() > deadline:
                    raise
                time.sleep(0.001 * outgrown)
                outgrown = True

    def _end(self) -> None:
        with _guard:
            self._transactions -= 1
            self.close()

    def _grow(self) -> None:
        if 4 * self._environment.info()["map_size"] < 3 * (wanted := _map_bytes(self._allotted_bytes)):
            self._environment.set_mapsize(wanted)

    def _committed(self) -> None:
        """Records the size, so that `open` can tell a truncated file. LMDB's count skips free pages at the end.

        The file never shrinks, so an old record is harmless, and needs no sync. It is doubled, to tell a torn one.
        """
        with suppress(OSError):
            size = 2 * min(self._path.stat().st_size, self._allotted_bytes).to_bytes(8, "little")
            with open(private(str(_size_path(self._path)), os.O_RDWR | os.O_CREAT), "rb+") as file:
                if file.read() != size:
                    sync([self._path])  # the length may be another writer's doing
                    file.seek(0)
                    file.write(size)
        if sys.platform == "darwin":
            with suppress(FileNotFoundError):  # the store has been discarded
                sync([self._path.parent])

    def _connect(self) -> None:
        if self._pid != os.getpid():  # a forked child must not use its parent's handle
            if self._environment is not None:
                self._environment.close()
            self._transactions = 0
            self._environment = lmdb.open(
                str(self._path),
                subdir=False,
                map_size=_HEADROOM_BYTES,  # LMDB raises it to what is in use
                mode=PRIVATE_FILE,
                readonly=not os.access(self._path, os.W_OK),
                lock=os.access(self._path.parent, os.W_OK),
                max_readers=1024,
            )
            self._pid = os.getpid()
            self._grow()


_open: dict[tuple[int, int], Catalog] = {}
_guard = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_guard._at_fork_reinit)  # type: ignore[attr-defined]
