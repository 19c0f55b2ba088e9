"""Cuts the passage around a place out of its document."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retro_mem.storage.contents import PASSAGE_TOKENS, Contents
from retro_mem.storage.documents import DocumentFiles
from retro_mem.storage.quantized import BLOCK_TOKENS, decode_block

_BEFORE_CENTRE = 56  # an answer follows the question's words a little more often than it precedes them
# Where a passage may start, best first, and how many tokens it may move to get there. Each pattern ends at the break.
_WORD = (re.compile(r"\s(?=\S)"), 4)
_STARTS = (
    (re.compile(r"\n[^\S\n]*\n\s*(?=\S)"), 24),
    (re.compile(r"""[.!?]["'”’)]*\s+(?=\S)|[。！？]"""), 16),  # noqa: RUF001
    _WORD,
)


@dataclass(frozen=True)
class Passage:
    """`text` is the characters from `start` up to `end` of the document. A higher score is better."""

    document: str
    start: int
    end: int
    text: str
    score: float


@dataclass
class Span:
    """Tokens `start` up to `stop` of a document, with all that is needed of them once the store has moved on."""

    files: DocumentFiles
    start: int
    stop: int
    score: float
    blocks: list[NDArray[np.uint8]] | None = None
    reread: Any = None
    """Their keys and values, where the cache had none and the model has read them again."""

    @property
    def ids(self) -> NDArray[Any]:
        return self.files.tokens[self.start : self.stop]

    def overlap(self, other: "Span") -> int:
        same = self.files.record.address == other.files.record.address
        return max(0, min(self.stop, other.stop) - max(self.start, other.start)) if same else 0

    def trim(self, better: "Span") -> None:
        """Gives up the tokens shared with a better span."""
        if self.overlap(better):
            start, stop = (better.stop, self.stop) if self.start >= better.start else (self.start, better.start)
            if self.blocks is not None:
                self.blocks = self.blocks[start // BLOCK_TOKENS - self.start // BLOCK_TOKENS :]
            if self.reread is not None:
                self.reread = self.reread[start - self.start : stop - self.start]
            self.start, self.stop = start, stop

    def map_cache(self, contents: Contents, channels: int) -> None:
        if all(contents.is_cached(self.files.record, position) for position in (self.start, self.stop - 1)):
            numbers = range(self.start // BLOCK_TOKENS, (self.stop - 1) // BLOCK_TOKENS + 1)
            self.blocks = [self.files.block(number, channels) for number in numbers]

    def decode(self, out: NDArray[np.float32]) -> None:
        """Writes the cached keys and values to out [T, channels]."""
        assert self.blocks is not None
        for number, block in enumerate(self.blocks, self.start // BLOCK_TOKENS):
            first = number * BLOCK_TOKENS
            start, stop = max(self.start, first), min(self.stop, first + BLOCK_TOKENS)
            if start < stop:
                decode_block(block, slice(start - first, stop - first), out[start - self.start : stop - self.start])

    def passage(self) -> Passage:
        start, end = int(self.files.starts[self.start]), int(self.files.starts[self.stop])
        text = self.files.text(start, end)
        start += len(text) - len(text.lstrip())
        return Passage(self.files.record.id, start, start + len(text.strip()), text.strip(), round(self.score, 4))


def span_around(files: DocumentFiles, centre: int, score: float) -> Span:
    """At most PASSAGE_TOKENS tokens around a position, from the start of a paragraph or sentence if one is near."""
    last_start = max(0, files.record.tokens - PASSAGE_TOKENS)
    start = max(0, min(centre - _BEFORE_CENTRE, last_start))
    if start <= _STARTS[0][1]:
        start = 0
    elif start < last_start:
        breaks = (_nearest_break(files, pattern, start, reach, reach) for pattern, reach in _STARTS)
        start = next((found for found in breaks if found is not None), start)
    stop = min(start + PASSAGE_TOKENS, files.record.tokens)
    if stop < files.record.tokens:
        stop = _nearest_break(files, _WORD[0], stop, _WORD[1], 0) or stop
    return Span(files, start, stop, score)


def _nearest_break(files: DocumentFiles, pattern: re.Pattern[str], position: int, back: int, on: int) -> int | None:
    first = max(0, position - back - 4)  # a pattern starts a little before its break
    starts = files.starts[first : position + on + 2].astype(np.int64)
    ends = [match.end() for match in pattern.finditer(files.text(int(starts[0]), int(starts[-1])))]
    # A character can span several tokens, which then all start at it. The break is at the first.
    found = first + np.searchsorted(starts, starts[np.searchsorted(starts, starts[0] + np.array(ends), "right") - 1])
    found = found[(found >= position - back) & (found <= position + on)]
    return int(found[np.abs(found - position).argmin()]) if len(found) else None
