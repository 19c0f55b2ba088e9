"""Keys and values as one transaction of the catalog sees them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from zlib import crc32

GENERATION, _CHECKSUM = b"generation", b"checksum"
_PIECE_BYTES = 4000  # within one LMDB page


@dataclass
class _Change:
    checksum: int = 0


class Table:
    """The keys of a transaction that start with one prefix.

    LMDB has no checksums. Ours is a sum over all entries, so a change costs only those that it touches.
    """

    def __init__(self, transaction: Any, prefix: bytes = b"", change: _Change | None = None) -> None:
        self._transaction, self._prefix, self._change = transaction, prefix, change or _Change()

    def __truediv__(self, name: str) -> "Table":
        return Table(self._transaction, self._prefix + name.encode() + b"/", self._change)

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._transaction.get(self._prefix + key)
        return value

    def put(self, key: bytes, value: bytes) -> None:
        key = self._prefix + key
        self._change.checksum += _share(key, value) - _share(key, self._transaction.replace(key, value))

    def delete(self, key: bytes) -> None:
        self._change.checksum -= _share(self._prefix + key, self._transaction.pop(self._prefix + key))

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

    # For the table of all keys.

    def start_checksum(self) -> None:
        if self.get(_CHECKSUM) is None:
            self.put_json(_CHECKSUM, self._sum())
            self._change.checksum = 0

    def update_checksum(self) -> None:
        if self._change.checksum and (before := self.get_json(_CHECKSUM)) is not None:
            self.put_json(_CHECKSUM, before + self._change.checksum)
        self._change.checksum = 0

    def is_intact(self) -> bool:
        stored = self.get(_CHECKSUM)
        return stored is None or stored == b"%d" % self._sum()

    def _sum(self) -> int:
        return sum(_share(key, value) for key, value in self.scan())


def _share(key: bytes, value: bytes | None) -> int:
    return 0 if value is None or key in (GENERATION, _CHECKSUM) else crc32(value, crc32(key))


def number_key(number: int) -> bytes:
    """A key that sorts as the number does."""
    return number.to_bytes(8, "big")


def id_key(id: str) -> bytes:
    return hashlib.sha256(id.encode(errors="surrogatepass")).digest()  # LMDB keys stop at 511 bytes
