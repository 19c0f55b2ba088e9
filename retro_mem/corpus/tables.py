"""A document for each row of a table or a data set."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import islice

from retro_mem.corpus.documents import Document, file_id, short_hash
from retro_mem.corpus.rows import Row, dataset_rows
from retro_mem.errors import InvalidInput
from retro_mem.storage.documents import NO_ORIGIN, Origin

TEXT_COLUMNS = "text", "content", "body", "document"

_log = logging.getLogger("retro_mem")


def read_dataset(
    name: str, *, split: str = "train", column: str | None = None, limit: int | None = None
) -> Iterator[Document]:
    """Streams the first `limit` rows that have text, or all, of a Hugging Face data set."""
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise InvalidInput(f"limit must be a whole number above 0, not {limit!r}.")
    prefix = f"{file_id(name) if os.path.exists(name) else name}/{split}"
    return islice(documents_of(dataset_rows(name, split), prefix, column), limit)


def documents_of(
    rows: Iterable[Row], prefix: str, column: str | None, origin: Origin = NO_ORIGIN
) -> Iterator[Document]:
    """An id is the prefix, then the row's `id` or a hash of its text, so that moving a row changes none.

    Until a row has a column of text, each is written as its names and values.
    """
    columns = (column.strip().lower(),) if column else TEXT_COLUMNS
    seen, has_column, blank = dict[str, str](), False, 0
    for row in rows:
        has_column = has_column or bool(row.cells.keys() & columns)
        if has_column and row.get(*columns) is None:
            blank += 1
            continue
        text = row.text(*columns) if has_column or column else _written_out(row)
        digest, name = short_hash(text), row.get("id", "_id")
        id = f"{prefix}#{digest if name is None else str(name).strip()}"
        if seen.setdefault(id, digest) != digest:
            id = f"{id}-{digest}"
        yield Document(text, id, origin=origin)
    if blank:
        _log.warning("%s: left out %s with no text.", prefix, f"{blank:,} row{'s' * (blank > 1)}")


def _written_out(row: Row) -> str:
    cells = {name: value for name in row.cells if (value := row.get(name)) is not None}
    shown = (
        json.dumps(v, ensure_ascii=False, default=str) if isinstance(v, list | dict) else v for v in cells.values()
    )
    return "\n".join(f"{name}: {value}" if name else str(value) for name, value in zip(cells, shown, strict=True))
