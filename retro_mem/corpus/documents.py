"""A text with its id."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from retro_mem.corpus.files import text_of
from retro_mem.storage.documents import NO_ORIGIN, Origin
from retro_mem.text import require_text


@dataclass(frozen=True)
class Document:
    """With no id, it gets one from its text, so that the same text is never stored twice."""

    text: str
    id: str
    origin: Origin = field(compare=False)

    def __init__(self, text: str, id: str | None = None, *, origin: Origin = NO_ORIGIN) -> None:
        if id is not None:
            require_text(id, "The id")
        require_text(text, "The text" if id is None else id)
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "id", id or f"text-{short_hash(text)}")
        object.__setattr__(self, "origin", origin)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def file_id(path: str | os.PathLike[str]) -> str:
    """The full path, so that two files with one name never share an id. It has forward slashes everywhere."""
    return os.fsencode(Path(path).resolve().as_posix()).decode(errors="backslashreplace")


def read_file(path: str | os.PathLike[str], id: str | None = None, encoding: str = "utf-8") -> Document:
    require_text(text := text_of(path, encoding), str(path))
    return Document(text, id or file_id(path), origin=NO_ORIGIN if id else Origin(file_id(path)))
