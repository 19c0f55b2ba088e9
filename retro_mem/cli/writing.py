"""Commands that have the model write, with every tier."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from retro_mem.cli.options import (
    document_option,
    json_option,
    model_options,
    open_memory,
    option_group,
    store_argument,
    stored_ids,
    take,
    text_argument,
)
from retro_mem.cli.output import echo, echo_json, echo_passages, printable
from retro_mem.errors import InvalidInput

if TYPE_CHECKING:
    from retro_mem.lm.passages import Passage
    from retro_mem.memory import Memory

_SAMPLING = "max_new_tokens", "temperature", "top_k", "top_p", "seed"
_TIERS = "state", "recall", "knn", "knn_weight", "knn_temperature", "k"
_COMMANDS = "/remember TEXT adds a document, /sources shows what the last reply drew on, and /quit leaves."

_sampling_options = option_group(
    click.option("--seed", type=click.IntRange(min=0), help="Makes sampling repeatable."),
    click.option(
        "--top-p", type=click.FloatRange(0, 1, min_open=True), help="Sample from this share of the probability."
    ),
    click.option("--top-k", type=click.IntRange(min=1), help="Sample from this many tokens."),
    click.option("--temperature", type=click.FloatRange(min=0), help="Of sampling.  [default: 0, which is greedy]"),
)
_tier_options = option_group(
    click.option("-k", type=click.IntRange(min=1), help="Neighbors for kNN-LM.  [default: 64]"),
    click.option("--knn-temperature", type=click.FloatRange(0, min_open=True), help="Of cosines.  [default: fitted]"),
    click.option("--knn-weight", type=click.FloatRange(0, 1, max_open=True), help="kNN-LM's share.  [default: fitted]"),
    click.option("--no-knn", "knn", flag_value=False, default=True, help="Mix in no neighbors."),
    click.option("--no-recall", "recall", flag_value=False, default=True, help="Recall no passages."),
    click.option("--no-state", "state", flag_value=False, default=True, help="Keep no gist of what left the window."),
)


def _stream(piece: str) -> None:
    echo(piece, end="")


@click.command()
@store_argument
@click.argument("prompt")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=128, show_default=True, help="Most to write.")
@click.option("--sources", "show_sources", is_flag=True, help="Show the stored text that each stretch repeats.")
@_sampling_options
@_tier_options
@document_option
@json_option
@model_options
def generate(
    store: Path, prompt: str, show_sources: bool, names: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Continue a text of any length, drawing on the store.

    A PROMPT of - is read from standard input.

    \b
    retro-mem generate notes.mem "The policy says" --sources
    """
    given = take(options, _SAMPLING + _TIERS)
    with open_memory(store, create=False, **options) as memory:
        documents = stored_ids(store, names) or None
        result = memory.generate(
            text_argument(prompt), documents=documents, on_text=None if as_json else _stream, **given
        )
    if as_json:
        echo_json({name: value for name, value in asdict(result).items() if name != "usage"})
        return
    echo("")
    for stretch in result.stretches if show_sources else ():
        source = stretch.source
        echo(f"\n{source.document}, characters {source.start}-{source.end}:\n    {' '.join(source.text.split())}")


@click.command()
@store_argument
@click.option("-c", "--conversation", default="chat", show_default=True, metavar="NAME", help="To resume or start.")
@click.option("--system", help="The system prompt. The conversation remembers it.")
@click.option("--share", is_flag=True, help="Let what you say now be recalled outside this conversation.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=256, show_default=True, help="Longest reply.")
@_sampling_options
@_tier_options
@document_option
@json_option
@model_options
def chat(
    store: Path,
    conversation: str,
    system: str | None,
    share: bool,
    names: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Talk, a line a turn. The conversation is stored as it goes.

    /remember TEXT adds a document, /sources shows what the last reply drew on, and /quit leaves.

    \b
    retro-mem chat notes.mem --conversation plans
    """
    sampling, tiers = take(options, _SAMPLING), take(options, _TIERS)
    with open_memory(store, create=True, **options) as memory:
        documents = stored_ids(store, names) or None
        talk = memory.chat(conversation, system=system, share=share, documents=documents, **tiers)
        sources: list[Passage] = []
        for line in _lines():
            command, _, rest = line.partition(" ")
            if command == "/quit":
                break
            elif command == "/remember":
                added = _remember(memory, rest, as_json)
                if added and documents:
                    documents.append(added)
                    talk = memory.chat(conversation, system=system, share=share, documents=documents, **tiers)
            elif command == "/sources" and as_json:
                echo_json({"sources": [asdict(source) for source in sources]})
            elif command == "/sources":
                echo_passages(sources)
            elif command.startswith("/") and command[1:].isalpha():
                click.echo(f"There is no {printable(command)}. {_COMMANDS}", err=True)
            else:
                answer = talk.say(line, on_text=None if as_json else _stream, **sampling)
                sources = answer.sources
                if as_json:
                    echo_json({"answer": answer.text, "sources": [asdict(source) for source in sources]})
                else:
                    echo("")


def _remember(memory: "Memory", text: str, as_json: bool) -> str | None:
    """Returns the new document's id."""
    if not text.strip():
        click.echo("Say what to remember, as in /remember The safe opens with 4711.", err=True)
        return None
    added = memory.add(text.strip())
    if as_json:
        echo_json(asdict(added))
    else:
        echo(f"remembered as {added.id}")
    return added.id


def _lines() -> Iterator[str]:
    """Those that are not blank, up to the end of the input."""
    prompt = "> " if sys.stdin.isatty() else ""
    if prompt:
        click.echo(_COMMANDS, err=True)
        with suppress(ImportError):  # it gives `input` line editing, where Python has it
            import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            try:
                line = input(prompt).removeprefix("\ufeff").strip()
            except UnicodeError as error:
                raise InvalidInput(f"Standard input is not {sys.stdin.encoding} text.") from error
            if line:
                yield line
