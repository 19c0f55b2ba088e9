"""The LMDB database in which every change to a store is published by one commit."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import lmdb

from retro_mem.errors import StoreError
from retro_mem.storage.files import PRIVATE_FILE, require_size

_MAP_BYTES = 1 << 38  # address space only: the file grows with its contents
_PIECE_BYTES = 4000  # within one LMDB page


class Table:
    """The keys of a transaction that start with one prefix."""

    def __init__(self, transaction: Any, prefix: bytes = b"") -> None:
        self._transaction = transaction
        self._prefix = prefix

    def __truediv__(self, name: str) -> "Table":
        return Table(self._transaction, self._prefix + name.encode() + b"/")

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._transaction.get(self._prefix + key)
        return value

    def put(self, key: bytes, value: bytes) -> None:
        self._transaction.put(self._prefix + key, value)

    def delete(self, key: bytes) -> None:
        self._transaction.delete(self._prefix + key)

    def get_json(self, key: bytes, default: Any = None) -> Any:
        value = self.get(key)
        return default if value is None else json.loads(value)

    def put_json(self, key: bytes, value: Any) -> None:
        self.put(key, json.dumps(value).encode())

    def put_large(self, name: str, value: bytes) -> None:
        """Keeps a value in pieces, and writes only those that changed."""
        pieces, starts = self / name, range(0, len(value), _PIECE_BYTES)
        for start in starts:
            if pieces.get(number_key(start)) != value[start : start + _PIECE_BYTES]:
                pieces.put(number_key(start), value[start : start + _PIECE_BYTES])
        pieces.clear(start=number_key(len(value)))

    def get_large(self, name: str) -> bytearray:
        return bytearray().join(piece for _, piece in (self / name).scan())

    def clear(self, start: bytes = b"") -> None:
        for key in [key for key, _ in self.scan(start=start)]:
            self.delete(key)

    def scan(self, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """The rest of the key, and the value, of each key that is `prefix` then `start` or later, in order."""
        prefix = self._prefix + prefix
        cursor = self._transaction.cursor()
        if cursor.set_range(prefix + start):
            for key, value in cursor:
                if not key.startswith(prefix):
                    return
                yield key[len(prefix) :], value


def number_key(number: int) -> bytes:
    """A key that sorts as the number does."""
    return number.to_bytes(8, "big")


def id_key(id: str) -> bytes:
    return hashlib.sha256(id.encode(errors="surrogatepass")).digest()  # LMDB keys stop at 511 bytes


def _size_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-size")


class Catalog:
    """One LMDB file. LMDB allows one handle on it in a process, so `open` shares and `close` counts."""

    def __init__(self, path: Path, identity: tuple[int, int]) -> None:
        self._path = path
        self._identity = identity
        self._users = 0
        self._pid = 0
        self._environment: Any = None

    @staticmethod
    def create(path: Path) -> None:
        lmdb.open(str(path), subdir=False, mode=PRIVATE_FILE, lib_version=0).close()

    @staticmethod
    def open(path: Path) -> "Catalog":
        recorded = _size_path(path).read_bytes() if _size_path(path).exists() else b""
        require_size(path, int.from_bytes(recorded, "little") or 1)
        status = path.stat()
        identity = status.st_dev, status.st_ino
        with _guard:
            catalog = _open.setdefault(identity, Catalog(path, identity))
            catalog._users += 1
        return catalog

    def close(self) -> None:
        with _guard:
            self._users -= 1
            if self._users == 0:
                del _open[self._identity]
                self._disconnect()

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Table]:
        """A snapshot, or the one writer's turn. A write is durable on a clean exit, and undone by an exception."""
        try:
            with self._connect().begin(write=write) as transaction:
                yield Table(transaction)
            if write:
                self._record_size()
        except lmdb.Error as error:
            raise StoreError(f"Cannot {'write' if write else 'read'} {self._path}: {error}.") from error

    def _record_size(self) -> None:
        """So that `open` can tell a truncated file. LMDB's own count will not do: it skips free pages at the end.

        The file never shrinks, so a record that is old or lost is harmless, and needs no sync.
        """
        size = self._path.stat().st_size.to_bytes(8, "little")
        with (
            suppress(OSError),
            open(os.open(_size_path(self._path), os.O_RDWR | os.O_CREAT, PRIVATE_FILE), "rb+") as file,
        ):
            if file.read() != size:
                file.seek(0)
                file.write(size)

    def _connect(self) -> Any:
        with _guard:
            if self._pid != os.getpid():  # a forked child must not use its parent's handle
                self._disconnect()
                self._environment = lmdb.open(
                    str(self._path),
                    subdir=False,
                    map_size=_MAP_BYTES,
                    mode=PRIVATE_FILE,
                    readonly=not os.access(self._path, os.W_OK),
                    lock=os.access(self._path.parent, os.W_OK),
                )
                self._pid = os.getpid()
            return self._environment

    def _disconnect(self) -> None:
        if self._environment is not None:
            self._environment.close()
            self._environment = None


_open: dict[tuple[int, int], Catalog] = {}
_guard = threading.Lock()
