"""The catalog's tables of documents and of cached keys and values, as one transaction sees them."""

import json
from dataclasses import dataclass, replace

from retro_mem.storage.conversations import CHECKPOINT, Conversations, speaker
from retro_mem.storage.documents import DATA, PART_TOKENS, Origin, Record, folder_name, part_bytes, part_name, parts_of
from retro_mem.storage.table import Table, id_key, number_key

PASSAGE_TOKENS = 128
DEFAULT_CACHE_BYTES = 4_000_000_000
GAP_TOKENS = 1024  # unused addresses between documents, so that no vote carries from one to the next


@dataclass
class Totals:
    documents: int = 0
    tokens: int = 0
    passages: int = 0
    next_address: int = 0
    cached_bytes: int = 0
    cache_budget_bytes: int = DEFAULT_CACHE_BYTES
    unsearched_tokens: int = 0
    """Of `tokens`, those that an ordinary search leaves out. `passages` does not count them."""


def _passages(record: Record) -> int:
    return -(-record.tokens // PASSAGE_TOKENS)


class Contents:
    """Every token has an address, which is its id in the indexes. Addresses only rise and are never used again."""

    def __init__(self, table: Table, channels: int) -> None:
        self._table, self._channels = table, channels
        self._records = table / "records"  # by the address after the last token
        self._ends = table / "ends"  # that address, by id and by folder
        self._cached = table / "cached"  # the size of each cache file, by the address of its first token
        self._checksums = table / "checksums"  # by folder and file name
        self.conversations = Conversations(table)
        self.totals = Totals(**table.get_json(b"totals", {}))

    def records(self) -> list[Record]:
        """Oldest first."""
        return [Record(**json.loads(value)) for _, value in self._records.scan()]

    def by_id(self, id: str) -> Record | None:
        """A document that is no conversation."""
        return self._by_name(id_key(id))

    def named(self, id: str) -> list[Record]:
        """A document, or the turns of a conversation, or nothing."""
        records = [self.by_id(id), *map(self.after, self.conversations.addresses(id))]
        return [record for record in records if record is not None]

    def after(self, address: int) -> Record | None:
        """The document that holds an address, or else the next one."""
        _, value = next(self._records.scan(start=number_key(max(0, address + 1))), (None, None))
        return None if value is None else Record(**json.loads(value))

    def holds(self, record: Record) -> bool:
        return self._ends.get(folder_name(record.folder).encode()) is not None

    def is_cached(self, record: Record, position: int) -> bool:
        return self._cached.get(number_key(record.address + position - position % PART_TOKENS)) is not None

    def files_in_use(self, folder: str) -> set[str]:
        record = self._by_name(folder.encode())
        if record is None:
            return set()
        starts, conversation = range(0, record.tokens, PART_TOKENS), self.conversations.get(record.id)
        files = {DATA, *(part_name(part) for part, start in enumerate(starts) if self.is_cached(record, start))}
        return files | {CHECKPOINT} if conversation and conversation.checkpoint_folder == record.folder else files

    def checksum(self, record: Record, file: str) -> int | None:
        """None for a file that format 1 or 2 wrote."""
        checksum: int | None = (self._checksums / folder_name(record.folder)).get_json(file.encode())
        return checksum

    def add(self, record: Record, checksums: dict[str, int]) -> None:
        """`record` must start at totals.next_address. `checksums` are those of its files."""
        self._put(record)
        for file, checksum in checksums.items():
            (self._checksums / folder_name(record.folder)).put_json(file.encode(), checksum)
        for part in (part for part in parts_of(record.tokens) if part_name(part) in checksums):
            size_bytes = part_bytes(record.tokens, part, self._channels)
            self._cached.put_json(number_key(record.address + part * PART_TOKENS), size_bytes)
            self.totals.cached_bytes += size_bytes
        self.totals.next_address += _passages(record) * PASSAGE_TOKENS + GAP_TOKENS
        self._count(record, +1)

    def unquote_forgotten(self) -> None:
        """Format 2 left the ids of forgotten documents in the replies that quoted them."""
        for turn in self.records():
            if (quoted := [id for id in turn.quoted if turn.address in self.conversations.quoting(id)]) != list(
                turn.quoted
            ):
                self._put(replace(turn, quoted=quoted))

    def remove(self, record: Record) -> None:
        self._records.delete(number_key(record.address + record.tokens))
        for name in self._names(record):
            self._ends.delete(name)
        for address in range(record.address, record.address + record.tokens, PART_TOKENS):
            self._uncache(number_key(address))
        (self._checksums / folder_name(record.folder)).clear()
        self._count(record, -1)

    def rename(self, record: Record, id: str, origin: Origin) -> None:
        self._ends.delete(id_key(record.id))
        self._put(replace(record, id=id, origin=origin))
        self.requote(record.id, id)

    def requote(self, old: str, new: str | None) -> None:
        """Has the replies that quote an id name another, or none."""
        for turn in filter(None, map(self.after, self.conversations.quoting(old))):
            quoted = [id for id in (new if id == old else id for id in turn.quoted) if id is not None]
            self._put(replace(turn, quoted=quoted))
            self.conversations.requote(turn, quoted)

    def trim_cache(self, budget_bytes: int) -> set[int]:
        """Sets the budget and drops the oldest cache files past it. Returns the folders that lost any."""
        self.totals.cache_budget_bytes, folders = budget_bytes, set()
        while self.totals.cached_bytes > budget_bytes:
            oldest, _ = next(self._cached.scan())
            record = self.after(int.from_bytes(oldest, "big"))
            assert record is not None
            folders.add(record.folder)
            self._uncache(oldest)
        self._table.put_json(b"totals", vars(self.totals))
        return folders

    def _put(self, record: Record) -> None:
        end = number_key(record.address + record.tokens)
        self._records.put_json(end, vars(record))
        for name in self._names(record):
            self._ends.put(name, end)

    def _names(self, record: Record) -> list[bytes]:
        return [folder_name(record.folder).encode()] + [id_key(record.id)] * (record.role is None)

    def _by_name(self, name: bytes) -> Record | None:
        end = self._ends.get(name)
        return None if end is None else Record(**self._records.get_json(end))

    def _uncache(self, key: bytes) -> None:
        self.totals.cached_bytes -= self._cached.get_json(key, 0)
        self._cached.delete(key)

    def _count(self, record: Record, sign: int) -> None:
        self.totals.documents += sign * (record.role is None or record.offset == len(speaker(record.role, first=True)))
        self.totals.tokens += sign * record.tokens
        if record.indexed and not record.private:
            self.totals.passages += sign * _passages(record)
        else:
            self.totals.unsearched_tokens += sign * record.tokens
        self._table.put_json(b"totals", vars(self.totals))
