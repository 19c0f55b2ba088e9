"""Files that only their owner can read, and that are on the disk when we say so."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from retro_mem.errors import StoreError

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700


def private(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, PRIVATE_FILE)


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """A new file whose bytes are synced on a clean exit. Its name lasts once the folder is synced too."""
    with open(path, "xb", opener=private) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_size(path: Path, size_bytes: int) -> None:
    """Touching a mapped file past its end kills the process, so lengths are checked first."""
    found = path.stat().st_size if path.exists() else 0
    if found < size_bytes:
        raise StoreError(f"{path} is damaged: it has {found:,} of {size_bytes:,} bytes. Restore the store from a copy.")


def folder_bytes(path: Path) -> int:
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            try:
                total += os.path.getsize(os.path.join(folder, name))
            except FileNotFoundError:  # another process has just removed it
                continue
    return total
