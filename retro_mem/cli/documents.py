"""Commands that change or describe what a store holds."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from retro_mem.cli.options import (
    index_option,
    json_option,
    model_options,
    open_memory,
    open_store,
    size,
    store_argument,
    stored_ids,
)
from retro_mem.cli.output import echo, echo_json, printable
from retro_mem.corpus.documents import Document, read_file, read_text
from retro_mem.units import format_size


@click.command()
@store_argument
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--text", help="Add this text.")
@click.option("--id", help="The id of a single document.  [default: a file's full path, or a hash of the text]")
@click.option("--encoding", default="utf-8", show_default=True, help="Of the files.")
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
    encoding: str,
    cache_size: int | None,
    no_knn_lm: bool,
    as_json: bool,
    **model: Any,
) -> None:
    """Read text files into a store, which is made on first use.

    A PATH of - is standard input. The same id again replaces a document, and an unchanged one is skipped.

    \b
    retro-mem add notes.mem handbook.txt minutes.md
    retro-mem add notes.mem --text "The safe opens with 4711." --id safe
    """
    paths = tuple(dict.fromkeys(paths))
    count = len(paths) + (text is not None)
    if count == 0 and cache_size is None:
        raise click.UsageError("Name a file to add, or give --text.")
    if count != 1 and id is not None:
        raise click.UsageError(f"--id names one document, and there are {count}.")
    documents = [
        Document(read_text(sys.stdin.buffer, "Standard input", encoding), id)
        if path == "-"
        else read_file(path, id, encoding)
        for path in paths
    ]
    if text is not None:
        documents.append(Document(text, id))
    with open_memory(store, create=True, cache_bytes=cache_size, knn_lm=not no_knn_lm, **model) as memory:
        on_added = None if as_json else lambda added: echo(f"{added.status} {added.id} ({added.tokens:,} tokens)")
        results = memory.add_all(documents, on_added)
    if as_json:
        echo_json([asdict(added) for added in results])


@click.command()
@store_argument
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@json_option
def forget(store: Path, ids: tuple[str, ...], as_json: bool) -> None:
    """Remove documents or conversations. If one id is unknown, none is removed.

    A file can be named by any path to it.

    \b
    retro-mem forget notes.mem handbook.txt safe
    """
    known = stored_ids(store, ids)
    with open_store(store) as opened:
        quoting = opened.forget(known)
    if as_json:
        echo_json(known)
    else:
        echo("\n".join(f"forgot {id}" for id in known))
    for name in quoting:
        click.echo(
            printable(f"The conversation {name} quoted this. Its transcript stays until you forget it too."), err=True
        )


@click.command()
@store_argument
@index_option
def rebuild(store: Path, index: str | None) -> None:
    """Build the key indexes afresh, without running the model.

    \b
    retro-mem rebuild notes.mem --index faiss:HNSW32,SQ8
    """
    with open_store(store) as opened:
        opened.rebuild(index)
        echo(f"rebuilt {opened.totals().tokens:,} tokens as {opened.backend()}")


@click.command("list")
@store_argument
@json_option
def list_documents(store: Path, as_json: bool) -> None:
    """List the documents and conversations, with their tokens, oldest first.

    \b
    retro-mem list notes.mem
    """
    with open_store(store) as opened:
        documents = opened.documents()
    if as_json:
        echo_json([asdict(document) for document in documents])
    else:
        for document in documents:
            echo(f"{document.tokens:>11,}  {document.id}")


@click.command()
@store_argument
@json_option
def info(store: Path, as_json: bool) -> None:
    """Show a store's model and size.

    \b
    retro-mem info notes.mem
    """
    with open_store(store) as opened:
        facts = opened.info()
    if as_json:
        echo_json(facts)
        return
    for name, value in facts.items():
        if isinstance(value, bool):
            shown = "yes" if value else "no"
        else:
            shown = format_size(value) if name.endswith("_bytes") else f"{value:,}" if isinstance(value, int) else value
        echo(f"{name.removesuffix('_bytes').replace('_', ' '):<17}{shown or 'none'}")
