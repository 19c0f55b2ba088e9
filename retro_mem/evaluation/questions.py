"""Questions, and the texts that they are about."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

Range = tuple[int, int]
"""Characters, from a start up to an end."""


@dataclass(frozen=True)
class Question:
    """`gold` is what the question was written from, and `evidence` the part that a reader must see.

    It `needs` any one range of the evidence whole, all of them whole, or half of one.
    """

    text: str
    answers: tuple[str, ...]
    evidence: tuple[Range, ...] = ()
    gold: tuple[Range, ...] = ()
    needs: Literal["any", "all", "half"] = "any"
    scoring: Literal["words", "first line", "choice", "value"] = "words"
    values: str = ""
    """With "value", a pattern for all that could be taken for an answer."""
    task: str = "qa"

    def moved(self, characters: int) -> "Question":
        def moved(ranges: tuple[Range, ...]) -> tuple[Range, ...]:
            return tuple((start + characters, end + characters) for start, end in ranges)

        return replace(self, evidence=moved(self.evidence), gold=moved(self.gold))

    def is_covered(self, sources: Sequence[Range]) -> bool | None:
        """Whether the sources hold the evidence. None if that is not known."""

        def seen(start: int, end: int) -> bool:
            shared = [(min(end, b) - max(start, a), b - a) for a, b in sources]
            if self.needs == "half":
                return any(2 * common >= min(end - start, length) for common, length in shared)
            return any(common == end - start for common, _ in shared)

        found = [seen(*part) for part in self.evidence]
        return (all(found) if self.needs == "all" else any(found)) if found else None


@dataclass(frozen=True)
class Context:
    """A text as a data set has it. `group` is its article or story."""

    name: str
    text: str
    questions: list[Question]
    group: str


@dataclass(frozen=True)
class Subject:
    """A text to be read once and then asked about. The memory gets each part as a document.

    Subjects with one `store` are stages of a growing text. `length` is the nominal one that results are grouped by.
    """

    name: str
    parts: tuple[str, ...]
    questions: list[Question]
    length: int
    store: str | None = None

    @cached_property
    def text(self) -> str:
        return "".join(self.parts)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.parts)

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self.parts))]


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
