"""The rows of a table: CSV, JSON, JSON Lines, Parquet, or a Hugging Face data set."""

import io
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retro_mem.corpus.documents import opened, read_text
from retro_mem.errors import InvalidInput

TABLE_SUFFIXES = ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"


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
    """Blank rows are left out."""
    suffix = Path(path).suffix.lower()
    with opened(path) as file:
        if suffix not in TABLE_SUFFIXES:
            raise InvalidInput(f"{path} is not a table. Its name must end in one of {', '.join(TABLE_SUFFIXES)}.")
        try:
            if suffix == ".parquet":
                import pyarrow.parquet

                batches = pyarrow.parquet.ParquetFile(file).iter_batches(64)
                yield from _rows(str(path), enumerate((cells for batch in batches for cells in batch.to_pylist()), 1))
            else:
                parse = _csv if suffix in (".csv", ".tsv") else _json
                yield from _rows(str(path), parse(read_text(file, str(path), encoding)))
        except InvalidInput:
            raise
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{path} is not valid {suffix[1:].upper()}: {str(error).strip()}.") from error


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


def _csv(text: str) -> Iterator[tuple[int, Any]]:
    import pandas

    separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    table = pandas.read_csv(io.StringIO(text), sep=separator, header=None, dtype=str, na_filter=False)
    header, *rows = [cells for cells in table.to_numpy().tolist() if "".join(cells).strip()] or [[]]
    return enumerate((dict(zip(header, cells, strict=True)) for cells in rows), 2)


def _json(text: str) -> Iterator[tuple[int, Any]]:
    """Values one after another, on lines of their own or not. A list stands for its items."""
    decoder, at, number = json.JSONDecoder(), 0, 0
    while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        value, at = decoder.raw_decode(text, at)
        for item in value if isinstance(value, list) else [value]:
            yield (number := number + 1), item


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    return unicodedata.normalize("NFC", value.replace("\r\n", "\n")) if isinstance(value, str) else value
