"""Commands that describe what a store holds, or remove from it."""

from dataclasses import asdict
from pathlib import Path

import click

from retro_mem.cli.options import (
    json_option,
    open_store,
    store_argument,
    stored_ids,
)
from retro_mem.cli.output import echo, echo_json, printable
from retro_mem.units import format_size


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
