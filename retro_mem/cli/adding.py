"""The command that reads documents into a store."""

import sys
from contextlib import nullcontext
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from retro_mem.cli.options import (
    index_option,
    json_option,
    model_options,
    open_memory,
    open_store,
    size,
    store_argument,
)
from retro_mem.cli.output import echo, echo_json
from retro_mem.corpus.documents import Document, read_file
from retro_mem.corpus.files import read_text

if TYPE_CHECKING:
    from retro_mem.store import Added

_WOULD = {"added": "add", "replaced": "replace", "renamed": "rename", "forgotten": "forget"}


@click.command()
@store_argument
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--text", help="Add this text.")
@click.option("--id", help="The id of a single document.  [default: a file's full path, or a hash of the text]")
@click.option("--dataset", metavar="NAME[:CONFIG]", help="Stream a Hugging Face data set.")
@click.option("--split", default="train", show_default=True, help="Of the data set.")
@click.option("--limit", type=click.IntRange(min=1), help="Take only the data set's first rows.")
@click.option("--column", help="The text's, in tables and data sets.  [default: text, content, body or document]")
@click.option("--encoding", default="utf-8", show_default=True, help="Of the files.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--ray", metavar="ADDRESS", help="Have a Ray cluster run the model.")
@click.option(
    "--cache-size",
    callback=size,
    metavar="SIZE",
    help="Disk for keys and values, which speed up answers. The store remembers it.  [default: 4GB]",
)
@index_option
@click.option("--no-knn-lm", is_flag=True, help="Make a new store without kNN-LM keys: smaller, and faster to fill.")
@json_option
@model_options
def add(
    store: Path,
    paths: tuple[str, ...],
    text: str | None,
    id: str | None,
    dataset: str | None,
    split: str,
    limit: int | None,
    column: str | None,
    encoding: str,
    dry_run: bool,
    ray: str | None,
    cache_size: int | None,
    no_knn_lm: bool,
    as_json: bool,
    **model: Any,
) -> None:
    """Read files and folders into a store, which is made on first use.

    A PATH is a file, a folder, a glob pattern, or - for standard input. Adding a folder again reads what has changed,
    and forgets the files that have gone. Each row of a table is a document.

    \b
    retro-mem add notes.mem ~/notes handbook.pdf
    retro-mem add notes.mem --text "The safe opens with 4711." --id safe
    """
    from retro_mem.corpus.changes import Changes, started
    from retro_mem.corpus.sources import Sources
    from retro_mem.corpus.tables import read_dataset
    from retro_mem.storage.creating import is_vacant

    paths = tuple(dict.fromkeys(paths))
    count = len(paths) + (text is not None)
    if count == 0 and dataset is None and cache_size is None:
        raise click.UsageError("Name a file or a folder to add, or give --text or --dataset.")
    if id is not None and (count != 1 or dataset is not None):
        raise click.UsageError("--id names one document, so it needs one file or --text, and nothing else.")
    if limit is not None and dataset is None:
        raise click.UsageError("--limit needs --dataset.")
    files = [path for path in paths if path != "-"]
    sources = Sources([] if id is not None else files, encoding, column)
    singles = [read_file(path, id, encoding) for path in files if id is not None]
    singles += [Document(read_text(sys.stdin.buffer, "Standard input", encoding), id)] if "-" in paths else []
    singles += [] if text is None else [Document(text, id)]
    rows = () if dataset is None else read_dataset(dataset, split=split, column=column, limit=limit)
    documents = started(chain(sources, singles, rows))
    if dry_run:
        with nullcontext() if is_vacant(store.expanduser()) else open_store(store) as opened:
            results = Changes(opened, documents, sources).foreseen()
        for added in () if as_json else results:
            if added.status in _WOULD:
                echo(f"would {_WOULD[added.status]} {added.id}")
    else:
        with open_memory(store, create=True, cache_bytes=cache_size, knn_lm=not no_knn_lm, **model) as memory:
            results = memory._take(Changes(memory._store, documents, sources), None if as_json else echo_added, ray)
    if as_json:
        echo_json([asdict(added) for added in results])
    if failed := len(sources.failed):
        raise click.ClickException(
            f"{failed:,} of the files could not be read. The rest {'would go' if dry_run else 'went'} in."
        )


def echo_added(added: "Added") -> None:
    if added.status != "failed":  # its reason is on stderr already
        echo(f"{added.status} {added.id} ({added.tokens:,} tokens)")
