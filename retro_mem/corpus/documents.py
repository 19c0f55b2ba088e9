"""A text with its id, from a string, a file or standard input."""

import hashlib
import io
import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from retro_mem.errors import InvalidInput
from retro_mem.text import MAX_CHARACTERS, require_text


@dataclass(frozen=True)
class Document:
    """With no id, it gets one from its text, so that the same text is never stored twice."""

    text: str
    id: str

    def __init__(self, text: str, id: str | None = None) -> None:
        if id is not None:
            require_text(id, "The id")
        require_text(text, "The text" if id is None else id)
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "id", id or f"text-{hashlib.sha256(text.encode()).hexdigest()[:16]}")


def file_id(path: str | os.PathLike[str]) -> str:
    """The full path, so that two files with one name never share an id."""
    return os.fsencode(Path(path).resolve()).decode(errors="backslashreplace")


def read_file(path: str | os.PathLike[str], id: str | None = None, encoding: str = "utf-8") -> Document:
    with opened(path) as file:
        return Document(read_text(file, str(path), encoding), id or file_id(path))


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    if os.path.isdir(path):
        raise InvalidInput(f"{path} is a folder. Name the files in it.")
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror or error}.") from error


def read_text(file: BinaryIO, name: str, encoding: str) -> str:
    """Without a byte order mark, with line ends as \\n and accents composed, so that how it was saved is no matter."""
    advice = "If it is text, name its encoding, as in --encoding cp1252 or --encoding utf-16."
    try:
        text = io.TextIOWrapper(file, encoding).read(MAX_CHARACTERS + 1).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InvalidInput(f"{name} is not {encoding} text. {advice}") from error
    except LookupError as error:
        raise InvalidInput(f"Unknown encoding {encoding!r}.") from error
    if "\0" in text:
        raise InvalidInput(f"{name} holds NUL bytes, so it is not {encoding} text. {advice}")
    require_text(text, name)
    return unicodedata.normalize("NFC", text)
