"""What goes into a store, and what it reports."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from retro_mem.storage.documents import NO_ORIGIN


@dataclass(frozen=True)
class DocumentInfo:
    id: str
    tokens: int


@dataclass(frozen=True)
class Added:
    id: str
    tokens: int
    status: Literal["added", "replaced", "unchanged", "renamed", "forgotten", "failed"]


@dataclass(frozen=True)
class Failed(Added):
    """A file in a folder that could not be read."""

    reason: str


@dataclass(frozen=True)
class Entry:
    """A text to commit, with its token ids and the character at which each starts. The rest is as in `Record`."""

    id: str
    text: str
    tokens: NDArray[Any]
    starts: NDArray[Any]
    role: str | None = None
    private: bool = False
    quoted: Sequence[str] = ()
    origin: Sequence[str] | None = NO_ORIGIN
    withheld: bool = False
    """For a reply that the model must not read again."""
    checkpoint: tuple[int, bytes] | None = None
    """The revision of the conversation that this reply follows, and what to resume from after it."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
