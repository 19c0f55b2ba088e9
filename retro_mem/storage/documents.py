"""The files of one document. They are written once, in a folder of their own, before any commit names them.

`data` holds sections, each starting on a multiple of 8 bytes:
  tokens  uint32, the token ids
  starts  uint32, the character at which each token starts, then the text's length
  marks   uint64, the byte at which every 1,024th character starts, then the text's size
  terms   uint64, the document's terms in the lexical index
  text    UTF-8
`cache-N` holds the keys and values of the tokens from N * 4,096 on, as quantized blocks.
"""

import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from retro_mem.storage.files import damaged, require_size, write_file
from retro_mem.storage.quantized import BLOCK_TOKENS, RANGE_ROWS, rows_for

DATA = "data"
PART_TOKENS = 4096
INDEXED_ROLES = None, "user"  # what a model wrote, or was told to be, is never recalled
_MARK_CHARACTERS = 1024
_SECTIONS = {"tokens": "<u4", "starts": "<u4", "marks": "<u8", "terms": "<u8", "text": "u1"}


class Origin(NamedTuple):
    """The file that a document is kept in step with, and the folder that was named if it was found in one."""

    file: str
    root: str = ""


NO_ORIGIN = Origin("")


@dataclass(frozen=True)
class Record:
    """What the catalog knows of a document. Its tokens have the addresses from `address` on.

    A turn of a conversation has a `role`, the conversation's name as its id, and its text's `offset` in the transcript.
    """

    id: str
    address: int
    tokens: int
    digest: str
    folder: int
    section_bytes: list[int]
    role: str | None = None
    offset: int = 0
    private: bool = False
    quoted: Sequence[str] = ()
    """The ids that a reply drew on."""
    origin: Sequence[str] | None = None
    """An `Origin`. Formats 1 and 2 have none, and a file's id was its path."""

    @property
    def file(self) -> str:
        return self.id if self.origin is None else self.origin[0]

    @property
    def root(self) -> str:
        return "" if self.origin is None else self.origin[1]

    @property
    def addresses(self) -> range:
        return range(self.address, self.address + self.tokens)

    @property
    def indexed(self) -> bool:
        return self.role in INDEXED_ROLES


def addresses(records: Iterable[Record]) -> NDArray[np.int64]:
    """Of every token of some documents, in order."""
    spans = sorted({(record.address, record.address + record.tokens) for record in records})
    return np.concatenate([np.arange(*span) for span in [(0, 0), *spans]])


def folder_name(folder: int) -> str:
    return f"{folder:016x}"


def parts_of(tokens: int) -> range:
    return range(-(-tokens // PART_TOKENS))


def part_name(part: int) -> str:
    return f"cache-{part:d}"


def write_data(
    folder: Path, text: str, tokens: NDArray[Any], starts: NDArray[Any], terms: NDArray[Any]
) -> tuple[list[int], int]:
    """Returns the size of each section, and the file's checksum."""
    sizes = [len(text[at : at + _MARK_CHARACTERS].encode()) for at in range(0, len(text), _MARK_CHARACTERS)]
    values = tokens, starts, np.cumsum([0, *sizes]), terms, np.frombuffer(text.encode(), np.uint8)
    sections = [part.astype(dtype, copy=False) for part, dtype in zip(values, _SECTIONS.values(), strict=True)]
    pieces = [piece for section in sections for piece in (section.data, bytes(-section.nbytes % 8))]
    return [section.nbytes for section in sections], write_file(folder / DATA, pieces[:-1])


def _mapped(path: Path, size_bytes: int) -> NDArray[np.uint8]:
    require_size(path, size_bytes)
    with open(path, "rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ), np.uint8)


class DocumentFiles:
    """A committed document, mapped for reading."""

    def __init__(self, documents: Path, record: Record) -> None:
        self.record = record
        self._parts: dict[int, NDArray[np.uint8]] = {}
        self._folder = documents / folder_name(record.folder)
        offsets = np.cumsum([0, *(size + -size % 8 for size in record.section_bytes[:-1])])
        data = _mapped(self._folder / DATA, int(offsets[-1]) + record.section_bytes[-1])
        self.tokens, self.starts, self._marks, self.terms, self._text = (
            data[offset : offset + size].view(dtype)
            for offset, size, dtype in zip(offsets, record.section_bytes, _SECTIONS.values(), strict=True)
        )

    def text(self, start: int, end: int) -> str:
        """The characters from `start` up to `end`."""
        first, last = start // _MARK_CHARACTERS, -(-end // _MARK_CHARACTERS)
        try:
            text = self._text[self._marks[first] : self._marks[last]].tobytes().decode()
        except (UnicodeError, IndexError) as error:
            raise damaged(self._folder / DATA, "its text cannot be read") from error
        return text[start - first * _MARK_CHARACTERS : end - first * _MARK_CHARACTERS]

    def whole_text(self) -> str:
        return self.text(0, int(self.starts[-1]))

    def block(self, number: int, width: int) -> NDArray[np.uint8]:
        """A quantized block of `width` channels, whose part must be in the cache."""
        part, place = divmod(number, PART_TOKENS // BLOCK_TOKENS)
        return self.part(part, width)[place * (RANGE_ROWS + BLOCK_TOKENS) :][: RANGE_ROWS + BLOCK_TOKENS]

    def part(self, part: int, width: int) -> NDArray[np.uint8]:
        if part not in self._parts:
            size_bytes = part_bytes(self.record.tokens, part, width)
            self._parts[part] = _mapped(self._folder / part_name(part), size_bytes).reshape(-1, width)
        return self._parts[part]


def part_bytes(tokens: int, part: int, width: int) -> int:
    """The size of one cache file of a document of `tokens` tokens."""
    return rows_for(min(PART_TOKENS, tokens - part * PART_TOKENS)) * width


def parts_within(tokens: int, width: int, budget_bytes: int) -> range:
    """The last parts of a document that fit the budget together."""
    first = stop = len(parts_of(tokens))
    while first > 0 and (budget_bytes := budget_bytes - part_bytes(tokens, first - 1, width)) >= 0:
        first -= 1
    return range(first, stop)
