"""Files to text, the same however they were saved."""

import gzip
import io
import os
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from retro_mem.corpus.pages import page_text
from retro_mem.errors import InvalidInput, needs_extra
from retro_mem.text import MAX_CHARACTERS, require_text

_ADVICE = "If it is text, give it by itself with its encoding, as in --encoding cp1252 or --encoding utf-16."
_CHARACTERS_AT_ONCE = 1 << 16


def kind_of(path: str | os.PathLike[str]) -> str:
    """The suffix in lower case, before any .gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    if os.path.isdir(path):
        raise InvalidInput(f"{path} is a folder. Name the files in it.")
    opener: Any = gzip.open if os.fspath(path).lower().endswith(".gz") else open
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def decoding(file: IO[bytes], name: str, encoding: str) -> Iterator[TextIO]:
    """With line ends as \\n."""
    try:
        text = io.TextIOWrapper(file, encoding)
    except LookupError as error:
        raise InvalidInput(f"Unknown encoding {encoding!r}.") from error
    try:
        yield text
    except UnicodeError as error:
        raise InvalidInput(f"{name} is not {encoding} text. {_ADVICE}") from error
    finally:
        if not file.closed:
            text.detach()


def checked(text: str, name: str, encoding: str) -> str:
    if "\0" in text:
        raise InvalidInput(f"{name} holds NUL bytes, so it is not {encoding} text. {_ADVICE}")
    return text


def read_text(file: IO[bytes], name: str, encoding: str) -> str:
    """Without a byte order mark, and with accents composed."""
    text = _decoded(file, name, encoding)
    require_text(text, name)
    return text


def text_of(path: str | os.PathLike[str], encoding: str) -> str:
    """What a reader would see in a page or a PDF, and any other file as it is. It may be blank."""
    with opened(path) as file:
        if kind_of(path) == ".pdf":
            return _pdf_text(file, str(path))
        text = _decoded(file, str(path), encoding)
    return unicodedata.normalize("NFC", page_text(text)) if kind_of(path) in (".html", ".htm", ".xhtml") else text


def _decoded(file: IO[bytes], name: str, encoding: str) -> str:
    with decoding(file, name, encoding) as text:
        start = checked(text.read(_CHARACTERS_AT_ONCE), name, encoding)  # so that a large binary file fails at once
        whole = start.removeprefix("\ufeff") + checked(text.read(MAX_CHARACTERS), name, encoding)
    return unicodedata.normalize("NFC", whole)


def _pdf_text(file: IO[bytes], name: str) -> str:
    with needs_extra(f"Reading {name}", "pdf", InvalidInput):
        import pypdfium2
    try:
        with pypdfium2.PdfDocument(file) as pdf:
            pages = [page.get_textpage().get_text_bounded() for page in pdf]
    except pypdfium2.PdfiumError as error:
        raise InvalidInput(f"Cannot read {name} as a PDF: {error}") from error
    # PDFium puts a control character where a word was hyphenated at the end of a line.
    text = "\n\n".join(page.strip() for page in pages).replace("\r\n", "\n").replace("\x02", "").replace("\ufffe", "")
    if not text.strip():
        raise InvalidInput(f"{name} has no text, only pictures. Run it through OCR first.")
    return unicodedata.normalize("NFC", text)
