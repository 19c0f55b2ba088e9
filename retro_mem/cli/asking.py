"""Commands that recall from a store. They never write to it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from retro_mem.cli.options import (
    document_option,
    json_option,
    model_options,
    open_memory,
    store_argument,
    stored_ids,
    text_argument,
)
from retro_mem.cli.output import echo, echo_json, echo_passages


@click.command()
@store_argument
@click.argument("question")
@click.option("-k", type=click.IntRange(min=1), help="Passages to answer from.  [default: as suits the model]")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=64, show_default=True, help="Longest answer.")
@document_option
@json_option
@model_options
def ask(
    store: Path, question: str, k: int | None, max_new_tokens: int, names: tuple[str, ...], as_json: bool, **model: Any
) -> None:
    """Answer a question, then show the sources.

    A QUESTION of - is read from standard input.

    \b
    retro-mem ask notes.mem "Who signs off?"
    """
    with open_memory(store, create=False, **model) as memory:
        on_text = None if as_json else lambda piece: echo(piece, end="")
        answer = memory.ask(
            text_argument(question),
            k=k,
            documents=stored_ids(store, names) or None,
            max_new_tokens=max_new_tokens,
            on_text=on_text,
        )
    if as_json:
        echo_json({"answer": answer.text, "sources": [asdict(source) for source in answer.sources]})
    else:
        echo("\n")
        echo_passages(answer.sources)
    if not answer.sources:
        click.echo("The store is empty, so the model answered with no source.", err=True)


@click.command()
@store_argument
@click.argument("query")
@click.option("-k", type=click.IntRange(min=1), default=5, show_default=True, help="Passages to find.")
@document_option
@json_option
@model_options
def search(store: Path, query: str, k: int, names: tuple[str, ...], as_json: bool, **model: Any) -> None:
    """Find the passages that best match a query.

    A QUERY of - is read from standard input.

    \b
    retro-mem search notes.mem "sign-off" -k 3
    """
    with open_memory(store, create=False, **model) as memory:
        passages = memory.search(text_argument(query), k, documents=stored_ids(store, names) or None)
    if as_json:
        echo_json([asdict(passage) for passage in passages])
    else:
        echo_passages(passages)
    if not passages:
        click.echo("The store is empty.", err=True)
