"""The rows of a table: CSV, JSON, JSON Lines, Parquet, or a Hugging Face data set."""

import csv
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any, TextIO

from retro_mem.corpus.files import checked, decoding, kind_of, opened, read_text
from retro_mem.errors import InvalidInput
from retro_mem.text import MAX_CHARACTERS

TABLE_SUFFIXES = ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"
_HEADER_LINES = 5


@dataclass(frozen=True)
class Row:
    """Column names are in lower case, and strings have \\n for line ends and composed accents."""

    place: str
    cells: dict[str, Any]

    def get(self, *names: str) -> Any:
        """The first of some columns that is not blank here, or None."""
        return next((self.cells[name] for name in names if not _is_blank(self.cells.get(name))), None)

    def text(self, *names: str) -> str:
        value = self.get(*names)
        if value is None:
            found = "is blank" if self.cells.keys() & names else f"is missing: the columns are {', '.join(self.cells)}"
            raise InvalidInput(f"In {self.place}, {names[0]!r} {found}.")
        if not isinstance(value, str | int | float):
            raise InvalidInput(f"In {self.place}, {names[0]!r} must be text, not a {type(value).__name__}.")
        return str(value)


def read_rows(path: str | os.PathLike[str], encoding: str = "utf-8") -> Iterator[Row]:
    """Blank rows are left out. All but JSON is streamed, so the file may be of any size."""
    kind, name = kind_of(path), str(path)
    with opened(path) as file:
        if kind not in TABLE_SUFFIXES:
            raise InvalidInput(f"{path} is not a table. Its name must end in one of {', '.join(TABLE_SUFFIXES)}.")
        try:
            if kind == ".parquet":
                import pyarrow.parquet

                batches = pyarrow.parquet.ParquetFile(file).iter_batches(64)
                yield from _rows(name, enumerate((cells for batch in batches for cells in batch.to_pylist()), 1))
            elif kind == ".json":
                yield from _rows(name, enumerate(_json(read_text(file, name, encoding)), 1))
            else:
                with decoding(file, name, encoding) as text:
                    yield from _rows(name, _parsed(kind, _lines(text, name)))
        except InvalidInput:
            raise
        except (ValueError, RecursionError, csv.Error) as error:
            raise InvalidInput(f"{path} is not valid {kind[1:].upper()}: {str(error).strip()}.") from error


def dataset_rows(name: str, split: str) -> Iterator[Row]:
    """Streamed. `name` is on the hub or a folder, and may end in a colon and a configuration."""
    from datasets import load_dataset

    path, _, configuration = (name, "", "") if os.path.exists(name) or ":" not in name else name.rpartition(":")
    try:
        yield from _rows(name, enumerate(load_dataset(path, configuration or None, split=split, streaming=True), 1))
    except InvalidInput:
        raise
    except Exception as error:  # the hub, the network and each format have their own
        raise InvalidInput(f"Cannot load the data set {name}: {' '.join(str(error).split())}") from error


def _rows(name: str, numbered: Iterable[tuple[int, Any]]) -> Iterator[Row]:
    for number, cells in numbered:
        if not isinstance(cells, dict):
            raise InvalidInput(f"Row {number} of {name} must be an object with named fields.")
        if not all(map(_is_blank, cells.values())):
            yield Row(f"row {number} of {name}", {key.strip().lower(): _tidy(cell) for key, cell in cells.items()})


def _lines(text: TextIO, name: str) -> Iterator[str]:
    for line in iter(lambda: text.readline(MAX_CHARACTERS), ""):
        if len(line) == MAX_CHARACTERS:
            raise InvalidInput(f"{name} has a line of over {MAX_CHARACTERS:,} characters.")
        yield checked(line, name, text.encoding).removeprefix("\ufeff")


def _parsed(kind: str, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    return _csv(lines, "\t;," if kind == ".csv" else "\t") if kind in (".csv", ".tsv") else _json_lines(lines)


def _csv(lines: Iterator[str], separators: str) -> Iterator[tuple[int, Any]]:
    """The separator is the commonest in the header, unless a line such as Excel's sep=; names it."""
    first = next((line for line in lines if line.strip(",;\t \n")), "")
    named, start = re.fullmatch(r"sep=(.)\n", first), [first, *islice(lines, _HEADER_LINES)]
    # A first line that is neither one name nor several is a title, which the rows under it then show up.
    sample = first if re.search(r'[,;\t]|^"?\w+"?$', first.strip()) else "".join(start)
    separator = named[1] if named else max(separators, key=sample.count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))  # the module has no limit for one reader alone
    rows = csv.reader(chain(start[bool(named) :], lines), delimiter=separator, strict=True, skipinitialspace=True)
    header, names = [name.strip().lower() for name in next(rows, [])], dict[str, str]()
    for place, name in enumerate(header, 1):
        names[f"{name} {place}".strip() if name in names else name] = ""
    for number, cells in enumerate(rows, 2):
        # The first column may be an index with no name.
        if any(cell.strip() and not name for name, cell in zip_longest(header[1:], cells[1:], fillvalue="")):
            raise ValueError(f"row {number} has a cell under no column's name. The first row must be the header")
        if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise ValueError(f"row {number} has a quote that runs on into other rows")
        yield number, names | dict(zip(names, cells, strict=False))


def _json_lines(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        try:
            yield from ((number, item) for item in _json(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}, column {error.pos + 1}: {error.msg}") from error


def _json(text: str) -> Iterator[Any]:
    """Values one after another. A list stands for its items."""
    decoder, at = json.JSONDecoder(), 0
    while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        value, at = decoder.raw_decode(text, at)
        yield from value if isinstance(value, list) else [value]


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    return unicodedata.normalize("NFC", value.replace("\r\n", "\n")) if isinstance(value, str) else value
