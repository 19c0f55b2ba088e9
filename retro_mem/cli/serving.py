"""The command that serves a store over HTTP."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from retro_mem.cli.options import model_options, open_memory, store_argument
from retro_mem.cli.output import echo


@click.command()
@store_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--api-key", "keys", multiple=True, envvar="RETRO_MEM_API_KEY", show_envvar=True, help="Give each client its own."
)
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Another name by which clients reach it.")
@click.option("--allow-origin", "origins", multiple=True, metavar="ORIGIN", help="A web page that may use it.")
@click.option("--queue", type=click.IntRange(min=1), default=64, show_default=True, help="Most requests of a kind.")
@click.option("--read-only", is_flag=True, help="Refuse to add, forget or store a conversation.")
@model_options
def serve(
    store: Path,
    host: str,
    port: int,
    keys: tuple[str, ...],
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    queue: int,
    read_only: bool,
    **model: Any,
) -> None:
    """Answer OpenAI's clients from a store. With --model, the store is made if need be.

    \b
    retro-mem serve notes.mem --port 8000
    """
    from retro_mem.server import running
    from retro_mem.server.settings import Settings

    settings = Settings(host, port, keys, hosts, origins, queue, read_only)
    create = model["model"] is not None and not read_only
    with running.bind(settings) as listener, open_memory(store, create=create, **model) as memory:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        with suppress(KeyboardInterrupt):
            running.serve(memory, settings, listener, lambda _: echo(f"serving {store} at {url}"))
