"""Files and rows as one text."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from retro_mem.corpus.documents import read_file
from retro_mem.corpus.files import kind_of
from retro_mem.corpus.rows import TABLE_SUFFIXES, Row, read_rows
from retro_mem.errors import InvalidInput
from retro_mem.text import MAX_CHARACTERS, require_text


def read_joined(paths: Sequence[Path], rows: Iterable[Row] | None, encoding: str) -> str:
    """Text files and the `text` of rows as one text. A blank line follows each that has no line end of its own."""

    def texts() -> Iterator[str]:
        for path in paths:
            if kind_of(path) in TABLE_SUFFIXES:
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
