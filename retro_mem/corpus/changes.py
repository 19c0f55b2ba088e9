"""Sets documents against what a store holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from retro_mem.corpus.documents import Document
from retro_mem.corpus.sources import Sources
from retro_mem.errors import InvalidInput
from retro_mem.storage.documents import Record
from retro_mem.store import Added, Snapshot, Store, digest

# A stream of documents is taken in rounds, so that RAM stays flat.
_ROUND_CHARACTERS, _ROUND_DOCUMENTS = 64_000_000, 100_000


@dataclass(frozen=True)
class Change:
    """`old` is the stored document with that id, or else the one that it is to be renamed from."""

    document: Document
    old: Record | None
    same_text: bool

    @property
    def foreseen(self) -> Added:
        """Its tokens are not known until it has been read."""
        if self.old is None or not self.same_text:
            return Added(self.document.id, 0, "added" if self.old is None else "replaced")
        return Added(self.document.id, self.old.tokens, "unchanged" if self.old.id == self.document.id else "renamed")


def started(documents: Iterator[Document]) -> Iterator[Document]:
    """The same documents, of which the first round has been read, so that a mistake there need not wait for a model."""
    first, characters = list[Document](), 0
    while characters < _ROUND_CHARACTERS and len(first) < _ROUND_DOCUMENTS and (one := next(documents, None)):
        first.append(one)
        characters += len(one.text)
    return chain(first, documents)


class Changes:
    """With no store, every document is new."""

    def __init__(self, store: Store | None, documents: Iterable[Document], sources: Sources | None) -> None:
        self._store, self._documents, self._sources = store, documents, sources
        self._records = store.records() if store and sources and sources.can_lose else []
        self._orphans: dict[str, list[Record]] = {}  # by digest
        for record in self._records:
            if sources and sources.lacks_file(record):
                self._orphans.setdefault(record.digest, []).append(record)

    def rounds(self) -> Iterator[list[Change]]:
        """A list is one round."""
        batch, seen, characters = list[Document](), dict[str, int](), 0
        streams = not isinstance(self._documents, list | tuple)
        for document in self._documents:
            if not isinstance(document, Document):
                raise InvalidInput(f"add_all takes Document(text, id) objects, not {type(document).__name__}.")
            is_new, hashed = document.id not in seen, hash(document.text)
            if seen.setdefault(document.id, hashed) != hashed:
                raise InvalidInput(f"Two different texts have the id {document.id!r}. Give each its own.")
            if is_new:
                batch.append(document)
                characters += len(document.text)
            if streams and (characters >= _ROUND_CHARACTERS or len(batch) >= _ROUND_DOCUMENTS):
                yield self._compared(batch)
                batch, characters = [], 0
        yield self._compared(batch)

    def gone(self) -> list[Record]:
        """After the last round."""
        emptied = [record for record in self._records if self._sources and self._sources.lacks_text(record)]
        return [*(record for records in self._orphans.values() for record in records), *emptied]

    def foreseen(self) -> list[Added]:
        results = [change.foreseen for changes in self.rounds() for change in changes]
        return results + [Added(record.id, record.tokens, "forgotten") for record in self.gone()] + self.failed

    @property
    def failed(self) -> list[Added]:
        return list(self._sources.failed if self._sources else ())

    def _compared(self, documents: list[Document]) -> list[Change]:
        def stored(snapshot: Snapshot) -> list[Record | None]:
            for document in documents:
                snapshot.require_kind(document.id, conversation=False)
            return [snapshot.contents.by_id(document.id) for document in documents]

        changes = []
        for document, old in zip(
            documents, self._store.read(stored) if self._store else [None] * len(documents), strict=True
        ):
            hashed = digest(document.text)
            if old is None and document.origin.file and self._orphans.get(hashed):
                old = self._orphans[hashed].pop(0)
            changes.append(Change(document, old, old is not None and old.digest == hashed))
        return changes
