"""Cuts the passage around a place out of its document."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import regex
from numpy.typing import NDArray

from retro_mem.storage.contents import PASSAGE_TOKENS
from retro_mem.storage.documents import Record
from retro_mem.storage.quantized import BLOCK_TOKENS, decode_block

_BEFORE_CENTRE = 56  # an answer follows the question's words a little more often than it precedes them
ROUNDING_TOKENS = 64  # the most that a passage grows at each end for answering

# Each pattern ends where a paragraph, a sentence or a word starts.
PARAGRAPH = re.compile(r"\n[^\S\n]*\n\s*(?=\S)")
SENTENCE = re.compile(r"""[.!?]["'”’)]*\s+(?=\S)|[。！？]""")  # noqa: RUF001
_WORD = re.compile(r"\s(?=\S)")

Breaks = Sequence[tuple[re.Pattern[str], int, int]]
"""Kinds of break, best first, each with how many tokens back and on it may lie."""


class Files(Protocol):
    """A stored document, or a stream's overlay."""

    @property
    def record(self) -> Record: ...
    @property
    def tokens(self) -> NDArray[Any]: ...
    @property
    def starts(self) -> NDArray[Any]: ...
    def text(self, start: int, end: int) -> str: ...
    def block(self, number: int, width: int) -> NDArray[np.uint8]: ...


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

    files: Files
    start: int
    stop: int
    score: float
    blocks: dict[int, NDArray[np.uint8]] | None = None
    reread: Any = None
    """Their keys and values, where the cache had none and the model has read them again."""
    emphasis: NDArray[Any] | None = None
    """For each token, what is added to the logits of the question's and the answer's attention to it."""

    @property
    def ids(self) -> NDArray[Any]:
        return self.files.tokens[self.start : self.stop]

    @property
    def addresses(self) -> range:
        return range(self.files.record.address + self.start, self.files.record.address + self.stop)

    def overlap(self, other: "Span") -> int:
        same = self.files.record.address == other.files.record.address
        return max(0, min(self.stop, other.stop) - max(self.start, other.start)) if same else 0

    def trim(self, better: "Span") -> None:
        """Gives up the tokens shared with a better span."""
        if self.overlap(better):
            self._move(*((better.stop, self.stop) if self.start >= better.start else (self.start, better.start)))

    def round_off(self, growth: int) -> None:
        """Moves both ends to whole paragraphs, or else sentences, by at most `growth` tokens outward.

        A small model is thrown by a scrap of the next paragraph, and by a sentence that breaks off.
        """
        growth = 0 if self.reread is not None else min(growth, ROUNDING_TOKENS)
        inward = (self.stop - self.start) // 3
        start, stop = self.start, self.stop
        if start > 0:
            start = _nearest_break(
                self.files, start, [(PARAGRAPH, growth, inward), (SENTENCE, growth // 2, inward // 4)]
            )
        if stop < self.files.record.tokens:
            stop = _nearest_break(self.files, stop, [(PARAGRAPH, inward, growth), (SENTENCE, inward // 2, growth // 2)])
        while stop - start > 1 and self.files.text(*self.files.starts[stop - 1 : stop + 1].tolist()).isspace():
            stop -= 1
        self._move(start, stop)

    def _move(self, start: int, stop: int) -> None:
        if self.reread is not None:
            self.reread = self.reread[start - self.start : stop - self.start]
        self.start, self.stop = start, stop

    def map_cache(self, is_cached: Callable[[int], bool], channels: int) -> None:
        """With the blocks that `round_off` could reach."""
        first, last = (
            max(0, self.start - ROUNDING_TOKENS),
            min(self.files.record.tokens, self.stop + ROUNDING_TOKENS) - 1,
        )
        if is_cached(first) and is_cached(last):
            self.blocks = {
                n: self.files.block(n, channels) for n in range(first // BLOCK_TOKENS, last // BLOCK_TOKENS + 1)
            }

    def decode(self, out: NDArray[np.float32]) -> None:
        """Writes the cached keys and values to out [T, channels]."""
        assert self.blocks is not None
        for number, block in self.blocks.items():
            first = number * BLOCK_TOKENS
            start, stop = max(self.start, first), min(self.stop, first + BLOCK_TOKENS)
            if start < stop:
                decode_block(block, slice(start - first, stop - first), out[start - self.start : stop - self.start])

    def passage(self) -> Passage:
        start, end = int(self.files.starts[self.start]), int(self.files.starts[self.stop])
        text = self.files.text(start, end)
        start += self.files.record.offset + len(text) - len(text.lstrip())
        return Passage(self.files.record.id, start, start + len(text.strip()), text.strip(), round(self.score, 4))


def span_around(files: Files, centre: int, score: float) -> Span:
    """At most PASSAGE_TOKENS tokens around a position, from the start of a paragraph or sentence if one is near."""
    last_start = max(0, files.record.tokens - PASSAGE_TOKENS)
    start = max(0, min(centre - _BEFORE_CENTRE, last_start))
    if start <= 24:
        start = 0
    elif start < last_start:
        start = _nearest_break(files, start, [(PARAGRAPH, 24, 24), (SENTENCE, 16, 16), (_WORD, 4, 4)])
    stop = min(start + PASSAGE_TOKENS, files.record.tokens)
    if stop < files.record.tokens:
        stop = _nearest_break(files, stop, [(_WORD, 4, 0)])
    return Span(files, start, stop, score)


def breaks_in(files: Files, start: int, stop: int, pattern: re.Pattern[str] | regex.Pattern[str]) -> NDArray[Any]:
    """The tokens from `start` up to `stop` in which the pattern's matches end."""
    starts = files.starts[start : stop + 1].astype(np.int64)
    ends = np.array([match.end() for match in pattern.finditer(files.text(int(starts[0]), int(starts[-1])))], np.int64)
    # A character can span several tokens, which then all start at it. The break is at the first.
    return start + starts.searchsorted(starts[starts.searchsorted(starts[0] + ends, "right") - 1])


def _nearest_break(files: Files, position: int, breaks: Breaks) -> int:
    """The first token after the nearest break of the best kind that is in reach, or else `position`."""
    for pattern, back, on in breaks:
        first = max(0, position - back - 4)  # a pattern starts a little before its break
        found = breaks_in(files, first, position + on + 1, pattern)
        found = found[(found >= position - back) & (found <= position + on)]
        if len(found):
            return int(found[np.abs(found - position).argmin()])
    return position
