"""The sentences of stored text, and how much of a question each one holds."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import regex

from retro_mem.indexers.terms import find_terms
from retro_mem.lm.passages import Files, Span, breaks_in

_REACH_TOKENS = 96  # each way; a longer sentence is cut
# It errs toward joining two sentences, since half of one can lack the answer.
_BREAK = regex.compile(
    r"""
    (?<!\b(?:\p{Lu}|Mrs?|Ms|Dr|Prof|St|vs))[.!?]["'”’)_]*\s+(?=[^\s\p{Ll}\p{N}])
    | [。！？]\s*(?=\S)
    | (?<!:)\n[^\S\n]*\n\s*(?=\S)
    | (?<!:)\n(?=[^\S\n]*(?:[-*•]\s|\[?\d[\d:/.,-]*[\d.)\]]\s))  # a list's item, or a log's line
    """,  # noqa: RUF001
    regex.VERBOSE,
)


def words_of(text: str) -> frozenset[int]:
    return frozenset(find_terms(text)[0].hashes.tolist())


@dataclass(eq=False)
class Sentence:
    span: Span

    @cached_property
    def text(self) -> str:
        return self.span.passage().text

    @cached_property
    def words(self) -> frozenset[int]:
        return words_of(self.text)

    @property
    def address(self) -> int:
        return self.span.addresses.start

    def is_among(self, others: "list[Sentence]") -> bool:
        return any(self.span.overlap(other.span) for other in others)

    def share_of(self, weights: dict[int, float]) -> float:
        """Of the summed weight of some words."""
        return sum(weights[word] for word in self.words & weights.keys()) / (sum(weights.values()) or 1)


def sentences_in(span: Span) -> list[Sentence]:
    return [
        Sentence(Span(span.files, *ends, span.score)) for ends in pairwise(_cuts(span.files, span.start, span.stop))
    ]


def sentence_at(files: Files, position: int) -> Sentence:
    cuts = _cuts(files, max(0, position - _REACH_TOKENS), min(files.record.tokens, position + _REACH_TOKENS))
    after = int(np.searchsorted(cuts, position, "right"))
    return Sentence(Span(files, cuts[after - 1], cuts[after], 0))


def _cuts(files: Files, start: int, stop: int) -> list[int]:
    """`start`, the first token of each later sentence, and `stop`."""
    return sorted({start, *breaks_in(files, start, stop, _BREAK).tolist(), stop})
