"""Files that only their owner can read, and that are on the disk when we say so."""

import errno
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from retro_mem.errors import NoSpace, StoreError

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
_SYNCS_AT_ONCE = 16  # a file system serves waiting syncs with one write to its journal


def private(path: str, flags: int) -> int:
    """An `opener` for `open`. It follows no link, with which a stranger's store could have us write elsewhere."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), PRIVATE_FILE)


def checksum(buffer: Any, start: int = 0) -> int:
    """CRC-32, going on from that of the bytes before."""
    return zlib.crc32(buffer, start)


def write_file(path: Path, pieces: Iterable[Any]) -> int:
    """Writes buffers, without a sync. Returns their checksum."""
    total = 0
    with open(path, "wb", opener=private) as file:
        for piece in pieces:
            file.write(piece)
            total = checksum(piece, total)
    return total


def checksum_of(path: Path) -> int | None:
    """None if there is no such file."""
    total = 0
    with suppress(FileNotFoundError), open(path, "rb") as file:
        while piece := file.read(1 << 22):
            total = checksum(piece, total)
        return total
    return None


def replace_file(path: Path, content: bytes) -> None:
    """Atomically and durably. The file must not be one that is ever mapped."""
    draft = path.with_name(f"{path.name}.new")
    write_file(draft, [content])
    sync([draft])
    os.replace(draft, path)
    sync([path.parent])


def sync(paths: Sequence[Path]) -> None:
    """Makes the bytes of files, and the names in folders, outlast a power loss."""
    if len(paths) > _SYNCS_AT_ONCE:
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(_sync_one, paths[:-1]))
        paths = paths[-1:]
    for number, path in enumerate(paths, 1):
        _sync_one(path, last=number == len(paths))


def _sync_one(path: Path, last: bool = False) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder, and journals the names itself
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if last and sys.platform == "darwin":  # there, fsync stops at the drive's cache, and this empties all of it
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def remove_file(path: Path) -> bool:
    """False if it stays: Windows keeps a file that a reader has mapped. A later sweep then removes it."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)
        return True
    return False


@contextmanager
def reporting_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)):
            raise NoSpace(f"Cannot write to {path}: {error.strerror}. Free some space, and try again.") from error
        raise


def require_size(path: Path, size_bytes: int) -> None:
    """Touching a mapped file past its end kills the process, so lengths are checked first."""
    found = path.stat().st_size if path.exists() else 0
    if found < size_bytes:
        raise damaged(path, f"it has {found:,} of {size_bytes:,} bytes")


def damaged(path: object, how: str = "it does not match its checksum") -> StoreError:
    return StoreError(f"{path} is damaged: {how}. `retro-mem verify` says what can be done.")


def folder_bytes(path: Path) -> int:
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):  # another process has just removed it
                total += os.path.getsize(os.path.join(folder, name))
    return total
