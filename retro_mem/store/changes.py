"""What one commit can do to a store."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from retro_mem.errors import StoreError
from retro_mem.indexers.lexical import Postings
from retro_mem.storage.conversations import CHECKPOINT, speaker
from retro_mem.storage.documents import DATA, Origin, Record, folder_name, part_name, parts_of, write_data
from retro_mem.storage.draft import Draft
from retro_mem.storage.files import PRIVATE_FOLDER, write_file
from retro_mem.store.entries import Entry, digest
from retro_mem.store.snapshot import Snapshot


@dataclass(frozen=True)
class Written:
    """An entry whose files are in their folder. Its record has no address yet."""

    entry: Entry
    draft: Draft
    record: Record
    postings: Postings
    checksums: dict[str, int]


def write_files(documents: Path, folder: int, entry: Entry, draft: Draft) -> Written:
    """This needs no lock, and syncs nothing."""
    record = Record(entry.id, 0, len(entry.tokens), digest(entry.text), folder, [], entry.role, 0, entry.private)
    postings, path = Postings.of(entry.text if record.indexed else "", entry.starts), documents / folder_name(folder)
    path.mkdir(PRIVATE_FOLDER)
    section_bytes, checksum = write_data(path, entry.text, entry.tokens, entry.starts, postings.terms)
    checksums = {DATA: checksum}
    for part in parts_of(record.tokens):
        if (cache_checksum := draft.move_cache(part, path)) is not None:
            checksums[part_name(part)] = cache_checksum
    if entry.checkpoint is not None:
        checksums[CHECKPOINT] = write_file(path / CHECKPOINT, [entry.checkpoint[1]])
    return Written(entry, draft, replace(record, section_bytes=section_bytes, origin=entry.origin), postings, checksums)


class Change:
    """`emptied` are the folders that have lost files, which are deleted once the commit has gone through."""

    def __init__(self, store: Snapshot) -> None:
        self.store, self._contents = store, store.contents
        self.emptied: set[int] = set()

    def add(self, written: Written) -> tuple[Record, bool]:
        """A turn after the others, or a document in place of any with its id. Also returns whether there was one."""
        entry, store = written.entry, self.store
        store.require_kind(entry.id, conversation=entry.role is not None)
        old = self._contents.by_id(entry.id)
        self._remove([old] if old else [])
        record = replace(written.record, address=self._contents.totals.next_address)
        if entry.role is None:
            self._contents.add(record, written.checksums)
        else:
            record = self._add_turn(record, entry, written.checksums)
        if record.indexed:
            store.lexical(record.private).add(record.address, written.postings)
            store.indexes.add(record, written.draft, entry.tokens)
        return record, old is not None

    def forget(self, ids: Sequence[str]) -> list[str]:
        """Returns the conversations that had quoted them."""
        self._remove([record for id in ids for record in self.store.known(id)])
        return self._withdraw(ids)

    def rename(self, old: Record, id: str, origin: Origin) -> bool:
        """False if another writer has changed the document, or taken the id."""
        if possible := self._contents.by_id(old.id) == old and not self._contents.named(id):
            self._contents.rename(old, id, origin)
        return possible

    def trim_cache(self, budget_bytes: int | None) -> None:
        budget_bytes = self._contents.totals.cache_budget_bytes if budget_bytes is None else budget_bytes
        self.emptied |= self._contents.trim_cache(budget_bytes)

    def _add_turn(self, record: Record, entry: Entry, checksums: dict[str, int]) -> Record:
        assert entry.role is not None
        contents = self._contents
        before = contents.conversations.get(entry.id)
        if entry.role == "assistant" and before is None:
            self.store.known(entry.id)
        offset = (before.characters if before else 0) + len(speaker(entry.role, first=before is None))
        record = replace(record, offset=offset, quoted=[id for id in entry.quoted if id != entry.id])
        # Another process may have changed the conversation, or forgotten a source, while the reply was written.
        current = bool(before and entry.checkpoint and entry.checkpoint[0] == before.revision)
        if current and before and before.checkpoint_folder is not None:
            self.emptied.add(before.checkpoint_folder)
        contents.add(record, checksums)
        contents.conversations.add(record, len(entry.text), current, entry.withheld)
        self._withdraw([id for id in record.quoted if not (contents.by_id(id) or contents.conversations.get(id))])
        return record

    def _withdraw(self, ids: Iterable[str]) -> list[str]:
        quoting = []
        for id in ids:
            quoting += self._contents.conversations.withdraw(id, self._contents.totals.next_address)
            self._contents.requote(id, None)
        self.emptied.update(old.checkpoint_folder for old in quoting if old.checkpoint_folder is not None)
        return list(dict.fromkeys(old.id for old in quoting))

    def _remove(self, records: list[Record]) -> None:
        for record in records:
            terms = None
            with suppress(StoreError):  # a damaged document can be forgotten too
                terms = self.store.open(record).terms if self.store.is_intact(record, DATA) else None
            self.store.lexical(record.private).delete(record.address, terms)
            self._contents.remove(record)
            if record.role is not None:
                self._contents.conversations.remove(record)
            self.emptied.add(record.folder)
        if records:
            self.store.indexes.remove(self.store.table, records)
