"""Arguments and options that several commands share."""

import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from retro_mem.corpus.documents import file_id
from retro_mem.corpus.files import read_text
from retro_mem.errors import InvalidInput
from retro_mem.units import parse_size

if TYPE_CHECKING:
    from retro_mem.memory import Memory
    from retro_mem.store import Store

_F = TypeVar("_F", bound=Callable[..., Any])

store_argument = click.argument("store", type=click.Path(path_type=Path, readable=False))
index_option = click.option(
    "--index", metavar="NAME", help="tree, exact or faiss:FACTORY. The store remembers it.  [default: tree]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


document_option = click.option(
    "-d", "--document", "names", multiple=True, metavar="ID", help="Recall from this document only. May be repeated."
)


def text_argument(argument: str) -> str:
    return read_text(sys.stdin.buffer, "Standard input", "utf-8") if argument == "-" else argument


def take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Removes some options, and returns those of them that were given."""
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


def option_group(*options: Callable[[Any], Any]) -> Callable[[_F], _F]:
    def decorate(command: _F) -> _F:
        for option in options:
            command = option(command)
        return command

    return decorate


model_options = option_group(
    click.option("--window", type=int, help="The latest tokens that attention sees.  [default: 2048]"),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"]),
        help="[default: bfloat16 where the hardware has it]",
    ),
    click.option("--device", help="A torch device, such as cpu or cuda:1.  [default: a GPU if there is one]"),
    click.option("-m", "--model", help="A hub name or a folder.  [default: the store's own, or SmolLM2-360M-Instruct]"),
)


def size(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    try:
        return None if value is None else parse_size(value)
    except InvalidInput as error:
        raise click.BadParameter(str(error)) from error


def open_store(path: Path) -> "closing[Store]":
    from retro_mem.store import Store

    return closing(Store(path.expanduser()))


def stored_ids(path: Path, names: Iterable[str]) -> list[str]:
    """Each name as it is, unless it is another path to a file that the store holds."""
    with open_store(path) as store:
        ids = [file_id(name) if not store.holds(name) and store.holds(file_id(name)) else name for name in names]
    return list(dict.fromkeys(ids))


def open_memory(path: Path, create: bool, **options: Any) -> "Memory":
    """A wrong path is reported before torch is imported."""
    from retro_mem.storage.creating import is_vacant
    from retro_mem.storage.manifest import read_marker

    if not (create and is_vacant(path.expanduser())):
        read_marker(path.expanduser())
    from retro_mem.memory import Memory

    return Memory(path, **options)
