"""The `retro-mem` command, and how it reports what went wrong."""

import logging
import os
from typing import Any

import click

from retro_mem import __version__
from retro_mem.cli import adding, asking, documents, evaluating, models, serving, training, upkeep, writing
from retro_mem.cli.output import printable
from retro_mem.errors import RetroMemError


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # On Windows, click would expand a pattern, and its matches would count as files that the user named.
        return super().main(*args, **{"windows_expand_args": False, **options})

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except (RetroMemError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(record.getMessage()), err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="retro-mem")
def main() -> None:
    """Have a language model read documents once, then answer from disk.

    \b
    retro-mem add notes.mem handbook.txt
    retro-mem ask notes.mem "Who signs off?"
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # In bfloat16, torch keeps a kernel for each length of input, and its usual 1,024 of them take 650 MB.
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, "64")
    log = logging.getLogger("retro_mem")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_Notes()], False


for command in (
    adding.add,
    asking.ask,
    asking.search,
    writing.generate,
    writing.chat,
    documents.forget,
    documents.list_documents,
    documents.info,
    upkeep.verify,
    upkeep.compact,
    upkeep.rebuild,
    upkeep.merge,
    upkeep.export,
    serving.serve,
    models.calibrate,
    evaluating.evaluate,
    training.train,
):
    main.add_command(command)
