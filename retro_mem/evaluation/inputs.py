"""Lists and texts as callers give them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from retro_mem.corpus.documents import read_file
from retro_mem.corpus.rows import TABLE_SUFFIXES, Row, read_rows
from retro_mem.errors import InvalidInput
from retro_mem.text import MAX_CHARACTERS, require_text
from retro_mem.units import parse_tokens

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Lengths = int | str | Sequence[int | str]


def paths_of(files: Paths) -> list[Path]:
    given = [files] if isinstance(files, str | os.PathLike) else files
    return list(dict.fromkeys(Path(file).expanduser() for file in given))


def names_of(paths: Sequence[Path]) -> list[str]:
    """Without their folders, since reports get passed on."""
    return [os.fsencode(path.resolve().name).decode(errors="replace") for path in paths]


def lengths_of(lengths: Lengths) -> list[int]:
    given = lengths.split(",") if isinstance(lengths, str) else [lengths] if isinstance(lengths, int) else lengths
    return sorted(set(map(parse_tokens, given)))


def listed(names: str | Sequence[str]) -> list[str]:
    """From a list, or a string with commas. An empty list gives one empty name, which no check accepts."""
    given = names.split(",") if isinstance(names, str) else names
    return list(dict.fromkeys(str(name).strip().lower() for name in given)) or [""]


def read_joined(paths: Sequence[Path], rows: Iterable[Row] | None, encoding: str) -> str:
    """Text files and the `text` of rows as one text. A blank line follows each that has no line end of its own."""

    def texts() -> Iterator[str]:
        for path in paths:
            if path.suffix.lower() in TABLE_SUFFIXES:
                yield from (row.text("text") for row in read_rows(path, encoding))
            else:
                yield read_file(path, encoding=encoding).text
        yield from (row.text("text") for row in rows or ())

    pieces, characters = list[str](), 0
    for text in texts():
        pieces += ["\n\n", text] if pieces and not pieces[-1].endswith("\n") else [text]
        if (characters := characters + len(text)) > MAX_CHARACTERS:
            raise InvalidInput(f"The text has over {MAX_CHARACTERS:,} characters. Give less of it.")
    require_text(joined := "".join(pieces), "The text")
    return joined


def count_words(text: str) -> int:
    """As WikiText counts them: what stands between spaces, and each line's end."""
    return len(text.split()) + text.count("\n")
