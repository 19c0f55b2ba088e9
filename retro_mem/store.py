"""A store: documents and their indexes in one folder, changed by one commit at a time. It needs no model."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from retro_mem.errors import UnknownDocument
from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.catalog import Table
from retro_mem.storage.contents import Contents, Totals
from retro_mem.storage.database import Database, creating
from retro_mem.storage.documents import DocumentFiles, Record, addresses, folder_name, write_data
from retro_mem.storage.draft import Draft
from retro_mem.storage.files import PRIVATE_FOLDER, folder_bytes, sync_folder
from retro_mem.storage.manifest import Manifest
from retro_mem.storage.pending import Pending

if TYPE_CHECKING:  # the indexes import Numba, which `list` and `info` should not wait for
    from retro_mem.indexers import Index
    from retro_mem.indexers.lexical import LexicalIndex

_T = TypeVar("_T")

NEIGHBORS = 128  # keys that each query of a retrieval head fetches
_RECALL = 0.95
_FOLDERS = "documents", "indexes", "pending"
_BACKEND, _DEFAULT_BACKEND = b"backend", "tree"


@dataclass(frozen=True)
class DocumentInfo:
    id: str
    tokens: int


@dataclass(frozen=True)
class Snapshot:
    """The store at one commit. It is valid only within the call that it is handed to."""

    contents: Contents
    indexes: "list[Index]"  # one for each of the profile's key heads
    lexical: "LexicalIndex"
    open: Callable[[Record], DocumentFiles]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Store:
    def __init__(self, path: Path) -> None:
        self.manifest = Manifest.read(path)
        self.path = path.resolve()
        self._documents = self.path / "documents"
        self._arrays = ArrayFolder(self.path / "indexes")
        self._pending = Pending(self.path / "pending", self._documents)
        self._indexes: list[Index] | None = None
        self._database = Database(self.path, self._drop_indexes)

    @staticmethod
    def create(path: Path, manifest: Manifest) -> None:
        with creating(path) as folder:
            manifest.write(folder)

    def close(self) -> None:
        self._database.close()
        self._indexes = None

    def discard_if_unused(self, with_folder: bool) -> None:
        """Removes the store's own files if nothing was ever added to it, and nothing is being added."""
        with self._database.alone() as table:
            if self._contents(table).totals.next_address == 0 and not self._pending:
                for file in [self.path / "manifest.json", *self.path.glob("catalog.lmdb*")]:
                    file.unlink()
                for folder in [self.path / name for name in _FOLDERS] + [self.path] * with_folder:
                    with suppress(OSError):
                        folder.rmdir()

    def totals(self) -> Totals:
        return self._database.read(lambda table: self._contents(table).totals)

    def backend(self) -> str:
        return str(self._database.read(lambda table: table.get_json(_BACKEND, _DEFAULT_BACKEND)))

    def record(self, id: str) -> Record | None:
        return self._database.read(lambda table: self._contents(table).by_id(id))

    def documents(self) -> list[DocumentInfo]:
        records = self._database.read(lambda table: self._contents(table).records())
        return [DocumentInfo(record.id, record.tokens) for record in records]

    def text(self, id: str) -> str:
        def read(table: Table) -> str:
            files = self._files(self.known(self._contents(table), id))
            return files.text(0, int(files.starts[-1]))

        return self._database.read(read)

    def info(self) -> dict[str, Any]:
        model, totals = self.manifest.model, self.totals()
        return {
            "path": str(self.path),
            "format": self.manifest.format,
            "model": model.name,
            "revision": model.revision,
            "retrieval_heads": [[head.layer, head.query] for head in self.manifest.profile.heads],
            "index": self.backend(),
            "documents": totals.documents,
            "tokens": totals.tokens,
            "size_bytes": folder_bytes(self.path),
            "cached_bytes": totals.cached_bytes,
            "cache_budget_bytes": totals.cache_budget_bytes,
        }

    def read(self, work: Callable[[Snapshot], _T]) -> _T:
        """Calls `work` on the latest commit, and again if another process commits meanwhile."""
        return self._database.read(lambda table: work(self._snapshot(table)))

    @contextmanager
    def draft(self, tokens: int, parts: range) -> Iterator[Draft]:
        """A place for a document's flushes. Whatever of it has not been published on exit is removed."""
        self._make_folders()
        self._sweep()
        name = folder_name(secrets.randbits(63))
        lock = self._pending.claim(name)
        try:
            with closing(Draft(self._documents / name, tokens, self.manifest.profile.key_heads, parts)) as draft:
                yield draft
        finally:
            lock.release()
            self._sweep()

    def publish(
        self,
        draft: Draft,
        id: str,
        text: str,
        tokens: NDArray[Any],
        starts: NDArray[Any],
        cache_bytes: int | None,
        sample_queries: Callable[[], Sequence[NDArray[Any]]],
    ) -> bool:
        """Commits a finished draft, in place of any document with that id. Returns whether there was one."""
        from retro_mem.indexers.lexical import Postings

        draft.close()
        postings = Postings.of(text, starts)
        section_bytes = write_data(draft.folder, text, tokens, starts, postings.terms)
        sync_folder(draft.folder)
        sync_folder(self._documents)
        samples = [] if self.totals().next_address else sample_queries()
        with self._changing() as store:
            if not store.contents.totals.next_address:
                for index, sample in zip(store.indexes, samples, strict=True):
                    index.tune(sample, NEIGHBORS, _RECALL)
            old = store.contents.by_id(id)
            self._remove(store, [old] if old else [])
            address = store.contents.totals.next_address
            record = Record(id, address, len(tokens), digest(text), int(draft.folder.name, 16), section_bytes)
            store.contents.add(record, draft.parts)
            store.lexical.add(address, postings)
            for number, index in enumerate(store.indexes):
                index.extend((keys, address + start + np.arange(len(keys))) for start, keys in draft.keys(number))
            self._trim(store.contents, cache_bytes)
        return old is not None

    def set_cache_budget(self, cache_bytes: int) -> None:
        if cache_bytes != self.totals().cache_budget_bytes:
            self._make_folders()
            with self._database.write() as table:
                self._trim(self._contents(table), cache_bytes)
            self._sweep()

    def rebuild(self, backend: str | None = None) -> None:
        """Derives the key indexes afresh from their logs, as another back end if one is named."""
        with self._changing(backend or self.backend()):
            pass
        self._sweep()

    def forget(self, ids: Iterable[str]) -> None:
        """Removes all of the documents, or none if one is unknown."""
        with self._changing() as store:
            self._remove(store, [self.known(store.contents, id) for id in dict.fromkeys(ids)])
        self._sweep()

    def known(self, contents: Contents, id: str) -> Record:
        record = contents.by_id(id)
        if record is None:
            raise UnknownDocument(f"{self.path} has no document {id!r}. `retro-mem list` shows the ids.")
        return record

    def _remove(self, store: Snapshot, records: list[Record]) -> None:
        if records:
            self._pending.mark(folder_name(record.folder) for record in records)
            for record in records:
                store.lexical.delete(record.address, store.open(record).terms)
                store.contents.remove(record)
            for index in store.indexes:
                index.discard(addresses(records))

    def _trim(self, contents: Contents, cache_bytes: int | None) -> None:
        folders = contents.trim_cache(contents.totals.cache_budget_bytes if cache_bytes is None else cache_bytes)
        if folders:
            self._pending.mark(map(folder_name, folders))

    @contextmanager
    def _changing(self, backend: str | None = None) -> Iterator[Snapshot]:
        """One commit. With a `backend`, the indexes are first rebuilt as that."""
        self._make_folders()
        with self._database.write() as table:
            if backend is not None:
                table.put_json(_BACKEND, backend)
                self._indexes = self._restore(table, rebuild=True)
            store = self._snapshot(table)
            yield store
            for index, part in zip(store.indexes, self._index_tables(table), strict=True):
                index.commit(part, self._arrays)
            sync_folder(self.path / "indexes")

    def _make_folders(self) -> None:
        for name in _FOLDERS:  # not made with the store, as archives drop empty folders
            if not (self.path / name).is_dir():
                (self.path / name).mkdir(PRIVATE_FOLDER, exist_ok=True)
                sync_folder(self.path)

    def _sweep(self) -> None:
        """Frees the files and pages that the latest commit does not name, and that no live draft owns."""
        with self._database.alone() as table:
            self._pending.sweep(self._contents(table).files_in_use)
            self._arrays.sweep(part.get(b"state") for part in self._index_tables(table))
            for index in self._indexes or ():
                index.settle()

    def _snapshot(self, table: Table) -> Snapshot:
        from retro_mem.indexers.lexical import LexicalIndex

        if self._indexes is None:
            self._indexes = self._restore(table, rebuild=False)
        return Snapshot(self._contents(table), self._indexes, LexicalIndex(table / "terms"), self._files)

    def _restore(self, table: Table, rebuild: bool) -> "list[Index]":
        from retro_mem.indexers.backends import make_index

        backend, dim = table.get_json(_BACKEND, _DEFAULT_BACKEND), self.manifest.model.head_dim
        indexes = []
        for part in self._index_tables(table):
            options = {} if rebuild else part.get_json(b"state", {}).get("options", {})
            indexes.append(make_index(backend, dim, **options).restore(part, self._arrays, rebuild))
        return indexes

    def _index_tables(self, table: Table) -> list[Table]:
        return [table / f"index-{number}" for number in range(len(self.manifest.profile.key_heads))]

    def _drop_indexes(self, _: Table) -> None:
        self._indexes = None

    def _contents(self, table: Table) -> Contents:
        return Contents(table, self.manifest.model.channels)

    def _files(self, record: Record) -> DocumentFiles:
        return DocumentFiles(self._documents, record)
