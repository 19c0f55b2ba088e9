"""What a disk could hold after a power loss, given what has been synced."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from retro_mem.storage.catalog import Catalog

SECTOR = 512


class Disk:
    """Follows the syncs under a folder. A file is known by its inode, which stays open so that no other takes it."""

    def __init__(self, root, seed):
        self.root, self._random = root, np.random.default_rng(seed)
        self._open, self._bytes, self._names = {}, {}, {}
        for path in [root, *root.rglob("*")]:
            self._synced(path)

    @contextmanager
    def watching(self, at_risk):
        """Calls `at_risk` before each sync. LMDB's commit is taken to be atomic, so it is called after that."""
        fsync, committed = os.fsync, Catalog._committed

        def watched_fsync(descriptor):
            at_risk()
            fsync(descriptor)
            self._synced(Path(os.readlink(f"/proc/self/fd/{descriptor}")))

        def watched_commit(catalog):
            if catalog._path.exists() and catalog._path.read_bytes() != self._bytes.get(self._inode(catalog._path)):
                self._synced(catalog._path)
                at_risk()
            committed(catalog)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", watched_fsync)
            patch.setattr(Catalog, "_committed", watched_commit)
            patch.setattr("retro_mem.storage.files._SYNCS_AT_ONCE", 1 << 30)
            yield
        for descriptor in self._open.values():
            os.close(descriptor)

    def image(self, target):
        """Each unsynced name is there or not, and each unsynced sector is old, new or noise. One in three loses all."""
        self._write(self._inode(self.root), target, self._random.choice([0, 0.5, 0.9]))

    def _write(self, inode, target, kept):
        path = Path(f"/proc/self/fd/{self._open[inode]}")
        if path.is_dir():
            target.mkdir()
            old, new = self._names.get(inode, {}), self._listing(path)
            for name in sorted(old | new):
                if chosen := (new if self._random.random() < kept else old).get(name):
                    self._write(chosen, target / name, kept)
        else:
            old = self._bytes.get(inode, b"")
            is_catalog = target.suffix == ".lmdb" and inode in self._bytes
            target.write_bytes(old if is_catalog else self._mixed(old, path.read_bytes(), kept))

    def _mixed(self, old, new, kept):
        if old == new or not kept:
            return old
        size = (
            len(new) if self._random.random() < kept else self._random.integers(len(old), max(len(old), len(new)) + 1)
        )
        before, after = (np.frombuffer(data[:size].ljust(size, b"\0"), np.uint8) for data in (old, new))
        fates = self._random.random(size // SECTOR + 1).repeat(SECTOR)[:size]
        noise = np.frombuffer(self._random.bytes(int(size)), np.uint8)[:size]
        lost = np.where(((before != after) | (np.arange(size) >= len(old))) & (fates > (1 + kept) / 2), noise, before)
        return np.where(fates < kept, after, lost).tobytes()

    def _synced(self, path):
        if path.is_relative_to(self.root):
            if path.is_dir():
                self._names[self._inode(path)] = self._listing(path)
            else:
                self._bytes[self._inode(path)] = path.read_bytes()

    def _listing(self, folder):
        # Closing a descriptor of a lock's file would drop the lock.
        return {path.name: self._inode(path) for path in folder.iterdir() if not path.name.endswith(".lmdb-lock")}

    def _inode(self, path):
        inode = path.stat().st_ino
        if inode not in self._open:
            self._open[inode] = os.open(path, os.O_RDONLY)
        return inode
