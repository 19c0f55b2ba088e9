"""What one recall may draw on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from retro_mem.indexers import Index
from retro_mem.kernels.jit import Array
from retro_mem.lm.overlay import OVERLAY_ADDRESS, Overlay
from retro_mem.lm.passages import Files
from retro_mem.storage.contents import GAP_TOKENS, PASSAGE_TOKENS
from retro_mem.storage.documents import Record, addresses
from retro_mem.store import Snapshot, Store


@dataclass(frozen=True)
class Source:
    """Indexes over some text, of which only the sorted addresses `among` count, if those are given."""

    indexes: Sequence[Index]
    occurrences: Callable[[int], Array]
    tokens: int
    passages: int
    among: Array | None = None


@dataclass(frozen=True)
class Scope:
    """The store's documents and shared turns, or those of some ids; a conversation's own turns; a stream's own past."""

    store: Store
    documents: Sequence[str] | None = None
    conversation: str | None = None
    overlay: Overlay | None = None
    question: range = range(0)
    """The addresses of the question itself, if it has been stored."""

    def sources(self, snapshot: Snapshot) -> list[Source]:
        """Those that hold anything."""
        totals, public, lexical = snapshot.contents.totals, snapshot.indexes.public, snapshot.lexical()
        if self.documents is None:
            sources = [Source(public, lexical.occurrences, totals.tokens - totals.unsearched_tokens, totals.passages)]
        else:
            sources = [_some(public, lexical.occurrences, [r for r in self._chosen(snapshot) if not r.private])]
        if self.conversation is not None:
            turns = [turn for turn in snapshot.contents.named(self.conversation) if turn.private]
            sources.append(_some(snapshot.indexes.private, snapshot.lexical(private=True).occurrences, turns))
        if self.overlay is not None:
            tokens = len(self.overlay)
            sources.append(Source(self.overlay.indexes, self.overlay.occurrences, tokens, tokens // PASSAGE_TOKENS + 1))
        return [source for source in sources if source.tokens]

    def _chosen(self, snapshot: Snapshot) -> list[Record]:
        """Of `documents`, those that the store still has, with the conversation."""
        ids = dict.fromkeys([*(self.documents or ()), *filter(None, [self.conversation])])
        return [record for id in ids for record in snapshot.contents.named(id)]

    def near(self, snapshot: Snapshot, address: int) -> tuple[Record, Callable[[], Files], Callable[[int], bool]]:
        """The text that has a hit near an address, how to open it, and whether a position of it is cached."""
        if (overlay := self.overlay) is not None and address > OVERLAY_ADDRESS - GAP_TOKENS:
            return overlay.record, lambda: overlay, overlay.is_cached
        record = snapshot.contents.after(address - GAP_TOKENS // 2)
        assert record is not None, "every place lies near a hit"
        return record, partial(snapshot.open, record), partial(snapshot.contents.is_cached, record)


def _some(indexes: Sequence[Index], occurrences: Callable[[int], Array], records: list[Record]) -> Source:
    records = [record for record in records if record.indexed]
    among, passages = addresses(records), sum(-(-record.tokens // PASSAGE_TOKENS) for record in records)

    def kept(term: int) -> Array:
        found = occurrences(term)
        return found[among[among.searchsorted(found, "right") - 1] == found]

    return Source(indexes, kept, len(among), passages, among)
