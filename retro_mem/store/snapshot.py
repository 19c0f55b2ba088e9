"""The store at one commit."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from retro_mem.errors import InvalidInput, UnknownDocument
from retro_mem.storage.contents import Contents
from retro_mem.storage.conversations import CHECKPOINT, Conversation, speaker
from retro_mem.storage.documents import DATA, PART_TOKENS, DocumentFiles, Record, folder_name, part_name
from retro_mem.storage.draft import Shard
from retro_mem.storage.files import checksum_of, damaged
from retro_mem.storage.table import Table
from retro_mem.store.entries import Entry, digest

if TYPE_CHECKING:  # the indexes import Numba, which `list` and `info` should not wait for
    from retro_mem.indexers.lexical import LexicalIndex
    from retro_mem.store.indexes import Indexes


class Snapshot:
    """It is valid only within the call that it is handed to."""

    def __init__(self, path: Path, table: Table, channels: int, indexes: Callable[[Table], "Indexes"]) -> None:
        self.path, self.table, self.channels, self._indexes = path, table, channels, indexes

    @cached_property
    def contents(self) -> Contents:
        return Contents(self.table, self.channels)

    @cached_property
    def indexes(self) -> "Indexes":
        return self._indexes(self.table)

    def lexical(self, private: bool = False) -> "LexicalIndex":
        from retro_mem.indexers.lexical import LexicalIndex

        return LexicalIndex(self.table / ("private-terms" if private else "terms"))

    def open(self, record: Record) -> DocumentFiles:
        return DocumentFiles(self.path / "documents", record)

    def file(self, record: Record, name: str) -> Path:
        return self.path / "documents" / folder_name(record.folder) / name

    def is_intact(self, record: Record, name: str) -> bool:
        """Whether one of a document's files is there, and matches its checksum if it has one."""
        found = checksum_of(self.file(record, name))
        return found is not None and self.contents.checksum(record, name) in (found, None)

    def known(self, id: str) -> list[Record]:
        """A document, or the turns of a conversation."""
        if records := self.contents.named(id):
            return records
        raise UnknownDocument(f"{self.path} has no document {id!r}. `retro-mem list` shows the ids.")

    def require_kind(self, id: str, conversation: bool) -> None:
        """Documents and conversations share their names, so neither may take one that the other has."""
        if self.contents.by_id(id) if conversation else self.contents.conversations.get(id):
            found = "document" if conversation else "conversation"
            raise InvalidInput(f"{id!r} is a {found} in {self.path}. Use another name, or forget that one first.")

    def whole_text(self, record: Record) -> str:
        if digest(text := self.open(record).whole_text()) != record.digest:
            raise damaged(f"{self.file(record, DATA)}, the text of {record.id!r},")
        return text

    def text(self, id: str) -> str:
        """Of a document, or a conversation's transcript."""
        return "".join(
            (speaker(record.role, first=not number) if record.role else "") + self.whole_text(record)
            for number, record in enumerate(self.known(id))
        )

    def checkpoint(self, conversation: Conversation) -> bytes | None:
        """A damaged one counts as none, since a conversation can go on without."""
        for turn in self.contents.named(conversation.id):
            if turn.folder == conversation.checkpoint_folder and self.is_intact(turn, CHECKPOINT):
                return self.file(turn, CHECKPOINT).read_bytes()
        return None

    def entry(self, record: Record) -> Entry:
        """What another store needs for a copy."""
        files, conversation = self.open(record), self.contents.conversations.get(record.id)
        ids, withheld = (
            (files.tokens.copy(), files.starts.copy()),
            bool(conversation and conversation.withholds(record)),
        )
        fields = record.role, record.private, record.quoted, record.origin, withheld
        return Entry(record.id, self.whole_text(record), ids[0], ids[1], *fields)

    def shard(self, record: Record, part: int, cached: bool) -> Shard | None:
        """What the model made of a part, with its cache if that is wanted and kept. None if the document has gone."""
        if not self.contents.holds(record):
            return None
        start, cache = part * PART_TOKENS, None
        if cached and self.contents.is_cached(record, start) and self.is_intact(record, part_name(part)):
            cache = np.array(self.open(record).part(part, self.channels))
        return Shard(self.indexes.keys(record, record.addresses[start : start + PART_TOKENS]), cache)
