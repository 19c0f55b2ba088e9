"""Traces stretches of generated text back to the stored text that they repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retro_mem.indexers.terms import find_terms
from retro_mem.kernels.jit import Array
from retro_mem.lm.passages import Passage, Span
from retro_mem.store import Snapshot, Store

# The fewest tokens that count as repeating. Among all of a store's text, short matches come by chance.
_FROM_PASSAGE, _FROM_NEIGHBOR = 3, 6
_SWAYING_GAIN = 1.0


@dataclass(frozen=True)
class Stretch:
    """The characters from `start` up to `end` of a generated text repeat `source`, whose score is their tokens."""

    start: int
    end: int
    source: Passage


class Trail:
    """Follows one generation."""

    def __init__(self) -> None:
        self.passages: dict[range, Passage] = {}  # those recalled, by their addresses
        self._phrases: dict[tuple[int, ...], int] = {}  # where each short run of their tokens starts
        self._ids: list[int] = []
        self._voted: list[int] = []  # for each token, its address after the nearest neighbor that foretold it, or -1
        self._neighbors: tuple[Array, Array, Array] | None = None
        self._swayed: set[int] = set()  # the addresses of neighbors without which a token would have been unlikely

    def recalled(self, span: Span) -> None:
        self.passages.setdefault(span.addresses, span.passage())
        ids = span.ids.tolist()
        for start in range(len(ids) - _FROM_PASSAGE + 1):
            self._phrases.setdefault(tuple(ids[start : start + _FROM_PASSAGE]), span.addresses[start])

    def foretold(self, addresses: Array, tokens: Array, gains: Array) -> None:
        """The store's neighbors, and how much the mix added to the log probability of each one's token."""
        self._neighbors = addresses, tokens, gains

    def chose(self, token: int) -> None:
        self._ids.append(token)
        self._voted.append(-1)
        if self._neighbors is not None:
            (addresses, tokens, gains), self._neighbors = self._neighbors, None
            for nearest in np.flatnonzero((tokens == token) & (addresses >= 0))[:1]:
                self._voted[-1] = int(addresses[nearest]) + 1
                if gains[nearest] > _SWAYING_GAIN:
                    self._swayed.add(int(addresses[nearest]))

    def documents(self, store: Store, sources: Sequence[Passage]) -> list[str]:
        """All that the text drew on: its sources, and any that gave it even one token."""
        records = store.read(lambda snapshot: [snapshot.contents.after(address) for address in sorted(self._swayed)])
        return list(dict.fromkeys([*(s.document for s in sources), *(r.id for r in records if r and r.role is None)]))

    def stretches(self, store: Store, text: str, ends: Sequence[int]) -> list[Stretch]:
        """`ends` counts the characters of `text` after each token."""
        found, done, at = [], 0, 0
        while at < len(self._ids):
            before, span = store.read(lambda snapshot: self._longest(snapshot, at, done))  # noqa: B023
            if span is None or not len(find_terms((source := span.passage()).text)[0].hashes):
                at += 1
                continue
            start = ends[at - before - 1] if at > before else 0
            done = at = at - before + span.stop - span.start
            piece = text[start : ends[at - 1]]
            start += len(piece) - len(piece.lstrip())
            found.append(Stretch(start, start + len(piece.strip()), source))
        return found

    def sources(self, stretches: Sequence[Stretch]) -> list[Passage]:
        """The passages that the model saw, then the text that it repeated from elsewhere."""
        sources = list(self.passages.values())
        for part in (stretch.source for stretch in stretches):
            if not any(s.document == part.document and s.start <= part.start and part.end <= s.end for s in sources):
                sources.append(part)
        return sources

    def _longest(self, snapshot: Snapshot, at: int, done: int) -> tuple[int, Span | None]:
        """The longest match through the token `at`, back to `done` at most, and how many tokens of it lie before."""
        best: tuple[int, Span | None] = 0, None
        phrase = self._phrases.get(tuple(self._ids[at : at + _FROM_PASSAGE]), -1)
        for address, least in ((phrase, _FROM_PASSAGE), (self._voted[at], _FROM_NEIGHBOR)):
            record = snapshot.contents.after(address) if address >= 0 else None
            if record is None or record.address > address:  # it has been forgotten since
                continue
            files, place = snapshot.open(record), address - record.address
            start = stop = place
            while start > max(0, place - at + done) and files.tokens[start - 1] == self._ids[at + start - place - 1]:
                start -= 1
            while (
                stop < min(record.tokens, place + len(self._ids) - at)
                and files.tokens[stop] == self._ids[at + stop - place]
            ):
                stop += 1
            if stop - start >= max(least, best[1].score + 1 if best[1] else 0):
                best = place - start, Span(files, start, stop, stop - start)
        return best
