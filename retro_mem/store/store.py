"""The store's reads and commits."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from retro_mem.errors import InvalidInput, UnknownDocument
from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.catalog import Table
from retro_mem.storage.contents import Contents, Totals
from retro_mem.storage.conversations import CHECKPOINT, Conversation, speaker
from retro_mem.storage.database import Database, creating
from retro_mem.storage.documents import DocumentFiles, Record, folder_name, write_data
from retro_mem.storage.draft import Draft
from retro_mem.storage.files import PRIVATE_FOLDER, durable, folder_bytes, sync_folder
from retro_mem.storage.manifest import Manifest
from retro_mem.storage.pending import Pending

if TYPE_CHECKING:  # the indexes import Numba, which `list` and `info` should not wait for
    from retro_mem.indexers.lexical import LexicalIndex
    from retro_mem.store.indexes import Indexes

_T = TypeVar("_T")

_FOLDERS = "documents", "indexes", "pending"
_BACKEND, _DEFAULT_BACKEND = b"backend", "tree"


@dataclass(frozen=True)
class DocumentInfo:
    id: str
    tokens: int


@dataclass(frozen=True)
class Entry:
    """A text to commit, with its token ids and the character at which each starts. The rest is as in `Record`."""

    id: str
    text: str
    tokens: NDArray[Any]
    starts: NDArray[Any]
    role: str | None = None
    private: bool = False
    quoted: Sequence[str] = ()
    checkpoint: tuple[int, bytes] | None = None
    """The revision of the conversation that this reply follows, and what to resume from after it."""


@dataclass(frozen=True)
class Snapshot:
    """The store at one commit. It is valid only within the call that it is handed to."""

    table: Table
    contents: Contents
    indexes: "Indexes"
    open: Callable[[Record], DocumentFiles]

    def lexical(self, private: bool = False) -> "LexicalIndex":
        from retro_mem.indexers.lexical import LexicalIndex

        return LexicalIndex(self.table / ("private-terms" if private else "terms"))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Store:
    def __init__(self, path: Path) -> None:
        self.manifest = Manifest.read(path)
        self.path = path.resolve()
        self._documents = self.path / "documents"
        self._arrays = ArrayFolder(self.path / "indexes")
        self._pending = Pending(self.path / "pending", self._documents)
        self._indexes: Indexes | None = None
        self._database = Database(self.path, self._drop_indexes)

    @staticmethod
    def create(path: Path, manifest: Manifest, projection: NDArray[np.float32] | None) -> None:
        with creating(path) as folder:
            manifest.write(folder, projection)

    @cached_property
    def projection(self) -> NDArray[np.float32] | None:
        return self.manifest.read_projection(self.path)

    def close(self) -> None:
        self._database.close()
        self._indexes = None

    def discard_if_unused(self, with_folder: bool) -> None:
        """Removes the store's own files if nothing was ever added to it, and nothing is being added."""
        with self._database.alone() as table:
            if self._contents(table).totals.next_address == 0 and not self._pending:
                Manifest.remove(self.path)
                self._database.remove_files()
                for folder in [self.path / name for name in _FOLDERS] + [self.path] * with_folder:
                    with suppress(OSError):
                        folder.rmdir()

    def generation(self) -> int:
        """A number that every commit raises."""
        return self._database.generation()

    def totals(self) -> Totals:
        return self._database.read(lambda table: self._contents(table).totals)

    def backend(self) -> str:
        return str(self._database.read(lambda table: table.get_json(_BACKEND, _DEFAULT_BACKEND)))

    def record(self, id: str) -> Record | None:
        return self._database.read(lambda table: self._contents(table).by_id(id))

    def conversation(self, name: str) -> Conversation | None:
        return self._database.read(lambda table: self._contents(table).conversations.get(name))

    def holds(self, id: str) -> bool:
        return bool(self.record(id) or self.conversation(id))

    def documents(self) -> list[DocumentInfo]:
        tokens: dict[str, int] = {}
        for record in self._database.read(lambda table: self._contents(table).records()):
            tokens[record.id] = tokens.get(record.id, 0) + record.tokens
        return [DocumentInfo(*item) for item in tokens.items()]

    def text(self, id: str) -> str:
        def read(table: Table) -> str:
            return "".join(
                (speaker(record.role, first=not number) if record.role else "") + self._files(record).whole_text()
                for number, record in enumerate(self._known(self._contents(table), id))
            )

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
            "knn_lm": bool(self.manifest.key_dim),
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
        name = folder_name(secrets.randbits(63))
        lock = self._pending.claim(name)
        try:
            with closing(Draft(self._documents / name, tokens, self.manifest.profile.key_heads, parts)) as draft:
                yield draft
        finally:
            lock.release()
            self.sweep()

    def publish(
        self,
        draft: Draft,
        entry: Entry,
        cache_bytes: int | None,
        sample_queries: Callable[[], Sequence[NDArray[Any]]],
    ) -> tuple[Record, bool]:
        """Commits a finished draft: a turn after the others, or a document in place of any with its id.

        Returns its record, and whether it replaced one.
        """
        from retro_mem.indexers.lexical import Postings

        draft.close()
        folder = int(draft.folder.name, 16)
        record = Record(entry.id, 0, len(entry.tokens), digest(entry.text), folder, [], entry.role, 0, entry.private)
        postings = Postings.of(entry.text if record.indexed else "", entry.starts)
        section_bytes = write_data(draft.folder, entry.text, entry.tokens, entry.starts, postings.terms)
        if entry.checkpoint is not None:
            with durable(draft.folder / CHECKPOINT) as file:
                file.write(entry.checkpoint[1])
        sync_folder(draft.folder)
        sync_folder(self._documents)
        samples = [] if self.totals().next_address else sample_queries()
        with self._changing() as store:
            self._require_kind(store.contents, entry.id, conversation=entry.role is not None)
            if not store.contents.totals.next_address:
                store.indexes.tune(samples)
            old = store.contents.by_id(entry.id)
            self._remove(store, [old] if old else [])
            record = replace(record, address=store.contents.totals.next_address, section_bytes=section_bytes)
            if entry.role is None:
                store.contents.add(record, draft.parts)
            else:
                record = self._add_turn(store.contents, record, entry, draft.parts)
            if record.indexed:
                store.lexical(record.private).add(record.address, postings)
                store.indexes.add(record, draft, entry.tokens)
            self._trim(store.contents, cache_bytes)
        return record, old is not None

    def set_cache_budget(self, cache_bytes: int) -> None:
        if cache_bytes != self.totals().cache_budget_bytes:
            self._make_folders()
            with self._database.write() as table:
                self._trim(self._contents(table), cache_bytes)
                self.manifest = self.manifest.upgraded(self.path)
            self.sweep()

    def rebuild(self, backend: str | None = None) -> None:
        """Derives the key indexes afresh from their logs, as another back end if one is named."""
        with self._changing(backend or self.backend()):
            pass
        self.sweep()

    def forget(self, ids: Iterable[str]) -> list[str]:
        """Removes all of the documents, or none if one is unknown. Returns the conversations that had quoted them."""
        ids = list(dict.fromkeys(ids))
        with self._changing() as store:
            self._remove(store, [record for id in ids for record in self._known(store.contents, id)])
            quoting = self._withdraw(store.contents, ids)
        self.sweep()
        return quoting

    def require_known(self, ids: Iterable[str]) -> None:
        self._database.read(lambda table: [self._known(self._contents(table), id) for id in ids])

    def _known(self, contents: Contents, id: str) -> list[Record]:
        """A document, or the turns of a conversation."""
        if records := contents.named(id):
            return records
        raise UnknownDocument(f"{self.path} has no document {id!r}. `retro-mem list` shows the ids.")

    def require_kind(self, id: str, conversation: bool) -> None:
        """Documents and conversations share their names, so neither may take one that the other has."""
        self._database.read(lambda table: self._require_kind(self._contents(table), id, conversation))

    def _require_kind(self, contents: Contents, id: str, conversation: bool) -> None:
        if contents.by_id(id) if conversation else contents.conversations.get(id):
            found = "document" if conversation else "conversation"
            raise InvalidInput(f"{id!r} is a {found} in {self.path}. Use another name, or forget that one first.")

    def checkpoint(self, conversation: Conversation) -> bytes | None:
        """To be called within the read that gave the conversation."""
        folder = conversation.checkpoint_folder
        return None if folder is None else (self._documents / folder_name(folder) / CHECKPOINT).read_bytes()

    def _add_turn(self, contents: Contents, record: Record, entry: Entry, parts: range) -> Record:
        assert entry.role is not None
        before = contents.conversations.get(entry.id)
        if entry.role == "assistant":
            self._known(contents, entry.id)
        offset = (before.characters if before else 0) + len(speaker(entry.role, first=before is None))
        record = replace(record, offset=offset, quoted=[id for id in entry.quoted if id != entry.id])
        # Another process may have changed the conversation, or forgotten a source, while the reply was written.
        current = bool(before and entry.checkpoint and entry.checkpoint[0] == before.revision)
        if current and before and before.checkpoint_folder is not None:
            self._pending.mark([folder_name(before.checkpoint_folder)])
        contents.add(record, parts)
        contents.conversations.add(record, len(entry.text), current)
        self._withdraw(
            contents, [id for id in record.quoted if not (contents.by_id(id) or contents.conversations.get(id))]
        )
        return record

    def _withdraw(self, contents: Contents, ids: Iterable[str]) -> list[str]:
        quoting = [old for id in ids for old in contents.conversations.withdraw(id, contents.totals.next_address)]
        if folders := [old.checkpoint_folder for old in quoting if old.checkpoint_folder is not None]:
            self._pending.mark(map(folder_name, folders))
        return list(dict.fromkeys(old.id for old in quoting))

    def _remove(self, store: Snapshot, records: list[Record]) -> None:
        if records:
            self._pending.mark(folder_name(record.folder) for record in records)
            for record in records:
                store.lexical(record.private).delete(record.address, store.open(record).terms)
                store.contents.remove(record)
                if record.role is not None:
                    store.contents.conversations.remove(record)
            store.indexes.remove(store.table, records)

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
            store.indexes.commit(table)
            self.manifest = self.manifest.upgraded(self.path)
            sync_folder(self.path / "indexes")

    def _make_folders(self) -> None:
        for name in _FOLDERS:  # not made with the store, as archives drop empty folders
            if not (self.path / name).is_dir():
                (self.path / name).mkdir(PRIVATE_FOLDER, exist_ok=True)
                sync_folder(self.path)

    def sweep(self) -> None:
        """Frees the files and pages that the latest commit does not name, and that no live draft owns."""
        from retro_mem.store.indexes import Indexes

        with self._database.alone() as table:
            self._pending.sweep(self._contents(table).files_in_use)
            Indexes.sweep(table, self._arrays, self.manifest)
            if self._indexes is not None:
                self._indexes.settle()

    def _snapshot(self, table: Table) -> Snapshot:
        if self._indexes is None:
            self._indexes = self._restore(table, rebuild=False)
        return Snapshot(table, self._contents(table), self._indexes, self._files)

    def _restore(self, table: Table, rebuild: bool) -> "Indexes":
        from retro_mem.store.indexes import Indexes

        return Indexes(table, self._arrays, self.manifest, table.get_json(_BACKEND, _DEFAULT_BACKEND), rebuild)

    def _drop_indexes(self, _: Table) -> None:
        self._indexes = None

    def _contents(self, table: Table) -> Contents:
        return Contents(table, self.manifest.model.channels)

    def _files(self, record: Record) -> DocumentFiles:
        return DocumentFiles(self._documents, record)
