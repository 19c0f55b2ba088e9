"""Commands that check, rewrite or copy a whole store."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from retro_mem.cli.adding import echo_added
from retro_mem.cli.options import index_option, json_option, model_options, open_memory, open_store, store_argument
from retro_mem.cli.output import echo, echo_json
from retro_mem.units import format_size


@click.command()
@store_argument
@json_option
def verify(store: Path, as_json: bool) -> None:
    """Check every file against its checksum, and name what is damaged.

    \b
    retro-mem verify notes.mem
    """
    from retro_mem.store.verifying import damage_at

    found = damage_at(store.expanduser())
    if as_json:
        echo_json([asdict(damage) for damage in found])
    else:
        lines = (f"{one.document + ': ' if one.document else ''}{one.problem} {one.remedy}" for one in found)
        echo("\n".join(lines) or f"{store} is sound")
    if found:
        raise click.ClickException(f"{store} is damaged.")


@click.command()
@store_argument
@json_option
def compact(store: Path, as_json: bool) -> None:
    """Rewrite a store, so that nothing of what was forgotten is left in it.

    \b
    retro-mem compact notes.mem
    """
    with open_store(store) as opened:
        before = opened.info()["size_bytes"]
        opened.compact()
        after = opened.info()["size_bytes"]
    if as_json:
        echo_json({"before_bytes": before, "size_bytes": after})
    else:
        echo(f"compacted {store} from {format_size(before)} to {format_size(after)}")


@click.command()
@store_argument
@index_option
@model_options
def rebuild(store: Path, index: str | None, model: str | None, **options: Any) -> None:
    """Build the key indexes afresh. With --model, that model reads the stored texts and takes the store over.

    \b
    retro-mem rebuild notes.mem --index faiss:HNSW32,SQ8
    retro-mem rebuild notes.mem -m HuggingFaceTB/SmolLM2-360M-Instruct
    """
    if model is not None:
        with open_memory(store, create=False, **options) as memory:
            memory.rebuild(index, model=model)
    with open_store(store) as opened:
        if model is None:
            opened.rebuild(index)
        echo(f"rebuilt {opened.totals().tokens:,} tokens as {opened.backend()}")


@click.command()
@store_argument
@click.argument(
    "sources", nargs=-1, required=True, metavar="SOURCE...", type=click.Path(path_type=Path, readable=False)
)
@json_option
@model_options
def merge(store: Path, sources: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Copy other stores into STORE, which is made if need be. They are left as they are.

    \b
    retro-mem merge all.mem notes.mem mail.mem
    """
    from retro_mem.storage.creating import is_vacant
    from retro_mem.storage.manifest import Manifest

    manifests = [Manifest.read(source.expanduser()) for source in sources]
    if options["model"] is None and is_vacant(store.expanduser()):
        manifests[0].create(store.expanduser())
    with open_memory(store, create=True, **options) as memory:
        results = memory.merge(*sources)
    if as_json:
        echo_json([asdict(added) for added in results])
    for added in () if as_json else results:
        echo_added(added)


@click.command()
@store_argument
@click.argument("file", default="-")
def export(store: Path, file: str) -> None:
    """Write the stored texts as JSON Lines, to a new FILE or standard output. It needs no model.

    \b
    retro-mem export notes.mem notes.jsonl
    """
    from retro_mem.store import exporting

    with open_store(store) as opened:
        if file == "-":
            for line in exporting.lines_of(opened):
                click.echo(line, nl=False)
        else:
            echo(f"exported {exporting.export(opened, Path(file).expanduser()):,} texts to {file}")
