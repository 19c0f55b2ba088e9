"""The store's reads and commits."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

from retro_mem.errors import ModelMismatch, NoSpace, StoreError
from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.contents import Totals
from retro_mem.storage.conversations import Conversation
from retro_mem.storage.creating import undoing
from retro_mem.storage.database import Database
from retro_mem.storage.documents import Origin, Record, folder_name
from retro_mem.storage.draft import Draft, Drafts
from retro_mem.storage.files import PRIVATE_FOLDER, damaged, folder_bytes, reporting_full_disk, sync
from retro_mem.storage.manifest import MARKER, Manifest, read_marker
from retro_mem.storage.pending import Pending, if_free
from retro_mem.storage.table import GENERATION, Table
from retro_mem.store.entries import DocumentInfo, Entry
from retro_mem.store.snapshot import Snapshot

if TYPE_CHECKING:  # the indexes import Numba, which `list` and `info` should not wait for
    from retro_mem.store.changes import Change
    from retro_mem.store.indexes import Indexes

_T = TypeVar("_T")

_FOLDERS = "documents", "indexes", "pending", "drafts"
_BACKEND, _DEFAULT_BACKEND = b"backend", "tree"


class Store:
    manifest: Manifest

    def __init__(self, path: Path) -> None:
        read_marker(path)
        self.path = path.resolve()
        self.drafts = Drafts(self.path / "drafts")
        self.successor_path = self.path / "rebuilding"  # the store that `become` is to swap in
        self._documents = self.path / "documents"
        self._arrays = ArrayFolder(self.path / "indexes")
        self._pending = Pending(self.path / "pending", self._documents)
        self._indexes: Indexes | None = None
        self._stamp: bytes | None = b""
        self._database = Database(self.path, self._load)
        try:
            self._database.read(lambda _: None)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()
        self._indexes = None

    def read(self, work: Callable[[Snapshot], _T]) -> _T:
        """Calls `work` on the latest commit, and again if another process commits meanwhile."""
        return self._database.read(lambda table: work(self._snapshot(table)))

    def glance(self, work: Callable[[Snapshot], _T]) -> _T:
        """The same for long work, but once only. A commit meanwhile may make files look damaged."""
        return self._database.glance(lambda table: work(self._snapshot(table)))

    def generation(self) -> int:
        """A number that every commit raises."""
        return self._database.generation()

    def totals(self) -> Totals:
        return self.read(lambda store: store.contents.totals)

    def backend(self) -> str:
        return self._database.read(_backend)

    def record(self, id: str) -> Record | None:
        return self.read(lambda store: store.contents.by_id(id))

    def records(self) -> list[Record]:
        return self.read(lambda store: store.contents.records())

    def conversation(self, name: str) -> Conversation | None:
        return self.read(lambda store: store.contents.conversations.get(name))

    def holds(self, id: str) -> bool:
        return bool(self.record(id) or self.conversation(id))

    def documents(self) -> list[DocumentInfo]:
        tokens: dict[str, int] = {}
        for record in self.records():
            tokens[record.id] = tokens.get(record.id, 0) + record.tokens
        return [DocumentInfo(*item) for item in tokens.items()]

    def info(self) -> dict[str, Any]:
        model, totals = self.manifest.model, self.totals()
        return {
            "path": str(self.path),
            "format": read_marker(self.path)["format"],
            "model": model.name,
            "revision": model.revision,
            "retrieval_heads": [[head.layer, head.query] for head in self.manifest.profile.heads],
            "index": self.backend(),
            "knn_lm": bool(self.manifest.key_dim),
            "documents": totals.documents,
            "tokens": totals.tokens,
            "size_bytes": folder_bytes(self.path),
            "cached_bytes": totals.cached_bytes,
            "cache_budget_bytes": totals.cache_budget_bytes,
        }

    def publish(
        self,
        drafts: Sequence[tuple[Entry, Draft]],
        cache_bytes: int | None,
        sample_queries: Callable[[], Sequence[NDArray[Any]]],
    ) -> list[tuple[Record, bool]]:
        """Commits finished drafts together. Returns each one's record, and whether it replaced another."""
        from retro_mem.store.changes import write_files

        folders = [secrets.randbits(63) for _ in drafts]
        self.make_folders()
        try:
            with reporting_full_disk(self.path), self._pending.claim(folders):
                written = [write_files(self._documents, n, *draft) for n, draft in zip(folders, drafts, strict=True)]
                paths = [self._documents / folder_name(folder) for folder in folders]
                files = [path / name for path, one in zip(paths, written, strict=True) for name in one.checksums]
                sync([*files, *paths, self._documents])
                samples = [] if self.totals().next_address else sample_queries()
                with self._changing() as change:
                    if not change.store.contents.totals.next_address:
                        change.store.indexes.tune(samples)
                    added = [change.add(one) for one in written]
                    change.trim_cache(cache_bytes)
            return added
        finally:
            with suppress(StoreError):  # the next writer tries again
                self.sweep()

    def forget(self, ids: Iterable[str]) -> list[str]:
        """Removes all of the documents, or none if one is unknown. Returns the conversations that had quoted them."""
        ids = list(dict.fromkeys(ids))
        with self._changing() as change:
            quoting = change.forget(ids)
        self._forgot(ids)
        return quoting

    def forget_unchanged(self, records: Sequence[Record]) -> list[Record]:
        """Removes those of some documents that no other writer has changed, and returns them."""
        if not records:
            return []
        with self._changing() as change:
            records = [record for record in records if change.store.contents.by_id(record.id) == record]
            change.forget([record.id for record in records])
        self._forgot([record.id for record in records])
        return records

    def _forgot(self, ids: list[str]) -> None:
        self.drafts.sweep(ids)
        self._discard_successor()
        self.sweep()

    def rename(self, moves: Sequence[tuple[Record, str, Origin]]) -> list[bool]:
        """Gives each document a new id and origin, unless another writer has been in between."""
        with self._changing() as change:
            return [change.rename(*move) for move in moves]

    def set_cache_budget(self, cache_bytes: int) -> None:
        if cache_bytes != self.totals().cache_budget_bytes:
            with self._changing() as change:
                change.trim_cache(cache_bytes)
            self.sweep()

    def rebuild(self, backend: str | None = None) -> None:
        """Derives the key indexes afresh from their logs, as another back end if one is named."""
        self.sweep()
        with self._changing(backend or self.backend()) as change:
            change.store.contents.unquote_forgotten()
        self.sweep()

    def compact(self) -> None:
        """Writes the indexes and the catalog anew, with nothing of what was forgotten, and drops unfinished work."""
        self.drafts.sweep([], everything=True)
        self._discard_successor()
        self.rebuild()
        with self._database.alone() as table:
            self._database.supersede(table, table)
        if not self.sweep() or self.successor_path.exists():
            raise StoreError(f"Another process still holds old files of {self.path}. Compact it again once that ends.")

    def become(self, other: "Store", generation: int) -> bool:
        """Takes over all that another store holds, in one commit, unless this one has moved on from `generation`.

        Both are of no more use then. The other must be on the same file system, with no other writer.
        """
        with self._changing() as change:  # so that the marker is this release's
            unchanged = change.store.table.get_json(GENERATION, 0) == generation
        with self._database.alone() as ours, other._database.alone() as theirs:
            if not unchanged or ours.get_json(GENERATION) != generation + 1:
                return False
            records = [record for table in (ours, theirs) for record in self._snapshot(table).contents.records()]
            self._pending.mark(record.folder for record in records)
            other._indexes = None  # Windows moves no file that is mapped
            (other.path / MARKER).unlink()
            sync([other.path])
            for name in "documents", "indexes":
                for path in list((other.path / name).glob("*")):
                    os.replace(path, self.path / name / path.name)
            sync([self._documents, self.path / "indexes"])
            self._database.supersede(ours, theirs)
        return True

    def discard_if_unused(self, with_folder: bool) -> None:
        """Closes it, and removes its files if nothing was ever added to it and nothing is being added."""
        with undoing(self.path):
            with self._database.alone() as table:
                if not (self._snapshot(table).contents.totals.next_address or self._pending or self.drafts):
                    self.drafts.sweep([], everything=True)
                    for name in _FOLDERS:
                        shutil.rmtree(self.path / name, ignore_errors=True)
                    (self.path / MARKER).unlink()
            self.close()
        if with_folder:
            with suppress(OSError):
                self.path.rmdir()

    def sweep(self) -> bool:
        """Frees what the latest commit does not name, and no live writer owns. False if an old catalog must stay."""
        from retro_mem.store.indexes import Indexes

        self.make_folders()
        self.drafts.sweep([])
        with self._database.alone() as table:
            self._pending.sweep(self._snapshot(table).contents.files_in_use)
            Indexes.sweep(table, self._arrays, self.manifest)
            Manifest.sweep(table, self.path)
            if self._indexes is not None:
                self._indexes.settle()
            swept, is_mostly_free = self._database.sweep(), self._database.is_mostly_free
        if is_mostly_free:
            with suppress(NoSpace), self._database.alone() as table:
                self._database.supersede(table, table)
            with self._database.alone():
                return self._database.sweep()
        return swept

    def make_folders(self) -> None:
        """They are not made with the store, as archives drop empty folders."""
        folders = [self.path / name for name in _FOLDERS]
        for link in filter(Path.is_symlink, [*folders, self.successor_path]):  # a sweep would delete what it leads to
            raise damaged(link, "it is a link")
        for path in folders:
            if not path.is_dir():
                with reporting_full_disk(self.path):
                    path.mkdir(PRIVATE_FOLDER, exist_ok=True)
                    sync([self.path])

    @contextmanager
    def _changing(self, backend: str | None = None) -> Iterator["Change"]:
        """One commit. With a `backend`, the indexes are first rebuilt as that."""
        from retro_mem.store.changes import Change

        self.make_folders()
        try:
            with self._database.write() as table:
                if backend is not None:
                    table.put_json(_BACKEND, backend)
                    self._indexes = self._restore(table, rebuild=True)
                yield (change := Change(self._snapshot(table)))
                if self._indexes is not None:
                    self._indexes.commit(table, change.store.contents, afresh=backend is not None)
                self._pending.mark(change.emptied)
                self.manifest.upgrade(table, self.path)
                sync([self.path / "indexes"])
        except NoSpace:
            with suppress(StoreError):  # what was written in vain would keep the disk full
                self.sweep()
            raise

    def _discard_successor(self) -> None:
        """An interrupted `rebuild -m` holds copies of the texts."""
        if self.successor_path.exists():
            with if_free(self.successor_path) as free:
                if free:
                    shutil.rmtree(self.successor_path, ignore_errors=True)

    def _load(self, table: Table) -> None:
        self._indexes = None
        if (stamp := Manifest.stamp(table)) != self._stamp:
            manifest = Manifest.of(table, self.path)
            if self._stamp != b"" and not manifest.keeps_keys_like(self.manifest):
                raise ModelMismatch(f"{self.path} has been rebuilt with {manifest.model.name}. Open it again.")
            self.manifest, self._stamp = manifest, stamp

    def _snapshot(self, table: Table) -> Snapshot:
        return Snapshot(self.path, table, self.manifest.model.channels, self._current_indexes)

    def _current_indexes(self, table: Table) -> "Indexes":
        self._indexes = self._indexes or self._restore(table, rebuild=False)
        return self._indexes

    def _restore(self, table: Table, rebuild: bool) -> "Indexes":
        from retro_mem.store.indexes import Indexes

        return Indexes(table, self._arrays, self.manifest, _backend(table), rebuild)


def _backend(table: Table) -> str:
    return str(table.get_json(_BACKEND, _DEFAULT_BACKEND))
