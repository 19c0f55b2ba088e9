"""Buries sentences in a long text, between its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise

from retro_mem.evaluation.questions import Question, Range
from retro_mem.lm.passages import SENTENCE
from retro_mem.lm.tokens import Encoder

PART_TOKENS = 32_768  # the memory gets a haystack in documents of about this size, so that its reading can resume
_LONGEST_CHARACTERS = 1000  # a text with no sentence ends is cut this often


@dataclass(eq=False)
class Needle:
    """It goes at the first break from the token `position` on, and then has its `place`."""

    text: str
    position: float
    place: Range = (0, 0)


@dataclass(frozen=True)
class Riddle:
    """A question whose evidence has yet to be buried."""

    question: Question
    evidence: Sequence[Needle]
    others: Sequence[Needle] = ()

    @property
    def needles(self) -> list[Needle]:
        return [*self.evidence, *self.others]

    def asked(self) -> Question:
        places = tuple(sorted(needle.place for needle in self.evidence))
        return replace(self.question, evidence=places, gold=places, needs="all")


class Filler:
    """The sentences of a text with their tokens, from its start again when they run out."""

    def __init__(self, text: str, encoder: Encoder) -> None:
        text = text.strip() + "\n\n"
        ends = [0, *(match.end() for match in SENTENCE.finditer(text)), len(text)]
        cuts = [cut for start, end in pairwise(ends) for cut in range(start, end, _LONGEST_CHARACTERS)] + [len(text)]
        starts = encoder.tokens(text).starts
        counts = starts[:-1].searchsorted(cuts).tolist()
        self.tokens = len(starts) - 1
        self._sentences = cycle(
            (text[start:end], max(1, after - before))
            for (start, before), (end, after) in pairwise(zip(cuts, counts, strict=True))
        )

    def __next__(self) -> tuple[str, int]:
        return next(self._sentences)


class Haystack:
    def __init__(self, filler: Filler, count: Callable[[str], int]) -> None:
        self._filler, self._count = filler, count
        self.parts: list[str] = []
        self._tokens = self._characters = 0

    def grow(self, length: int, needles: Sequence[Needle]) -> None:
        """To `length` tokens, or just past that, with the needles in the new stretch."""
        waiting = sorted(needles, key=lambda needle: -needle.position)
        while waiting or self._tokens < length:
            pieces, stop = [], min(length, self._tokens + PART_TOKENS)
            while self._tokens < stop or (waiting and waiting[-1].position <= self._tokens):
                if waiting and waiting[-1].position <= self._tokens:
                    needle = waiting.pop()
                    needle.place = self._characters, self._characters + len(needle.text)
                    piece, tokens = needle.text + " ", self._count(" " + needle.text)
                else:
                    piece, tokens = next(self._filler)
                pieces.append(piece)
                self._tokens, self._characters = self._tokens + tokens, self._characters + len(piece)
            self.parts.append("".join(pieces))
