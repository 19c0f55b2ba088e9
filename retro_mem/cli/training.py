"""The command that trains a model of our own."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from retro_mem.cli.options import json_option, take
from retro_mem.cli.output import echo, echo_json
from retro_mem.corpus.joined import read_joined
from retro_mem.corpus.rows import dataset_rows
from retro_mem.units import parse_tokens

_COUNT = click.IntRange(min=1)


def _named(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    for name, equals, value in (option.partition("=") for option in given):
        if not equals:
            raise click.BadParameter(f"Write {name!r} as NAME=VALUE.")
        options[name] = value
        with suppress(ValueError):
            options[name] = None if value.lower() == "none" else json.loads(value.lower())
    return options or None


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("files", nargs=-1, metavar="[FILE]...", type=click.Path(path_type=Path))
@click.option("--dataset", metavar="NAME[:CONFIG]", help="A Hugging Face data set with a text column.")
@click.option("--split", default="train", show_default=True, help="Of the data set.")
@click.option("--task", type=click.Choice(["mqar"]), help="Train on generated recall, in place of text.")
@click.option("--encoding", default="utf-8", show_default=True, help="Of the files.")
@click.option("--tokenizer", help="A hub name or a folder.  [default: one trained on the text]")
@click.option("--vocab-size", type=click.IntRange(min=260), help="[default: 8192]")
@click.option("--width", "hidden_size", type=_COUNT, help="[default: 128]")
@click.option("--layers", "num_hidden_layers", type=_COUNT, help="[default: 2]")
@click.option("--heads", "num_heads", type=_COUNT, help="[default: 4]")
@click.option("--rule", help="linear, delta, gated-delta, mesa, titans or atlas.  [default: gated-delta]")
@click.option("--rule-option", "rule_options", multiple=True, callback=_named, metavar="NAME=VALUE", help="As huber=1.")
@click.option("--store", type=click.Choice(["gate", "gumbel", "pairs", "none"]), help="How flushed pairs come back.")
@click.option("--context", type=_COUNT, help="Tokens between resets.  [default: 64]")
@click.option("-k", "neighbors", type=_COUNT, help="Pairs that a query fetches.  [default: 4]")
@click.option("--flush-share", type=click.FloatRange(0, 1, min_open=True), help="Flush only the worst.  [default: 1]")
@click.option("--memory-layer", "memory_kind", type=click.Choice(["tree", "product"]), help="For the middle MLP.")
@click.option("--slots", metavar="COUNT", help="Of the memory layer.  [default: 64k]")
@click.option("--steps", type=_COUNT, help="[default: 1000]")
@click.option("--lengths", help="The curriculum, each for an equal share of the steps.  [default: 128,256]")
@click.option("--batch-size", type=_COUNT, help="For each device.  [default: 16]")
@click.option("--learning-rate", type=click.FloatRange(0, min_open=True), help="[default: 0.003]")
@click.option("--seed", type=click.IntRange(min=0), help="[default: 0]")
@click.option("--save-every", type=_COUNT, metavar="STEPS", help="Between checkpoints.  [default: 200]")
@click.option("--device", type=click.Choice(["cpu"]), help="[default: the GPUs, if there are any]")
@json_option
def train(
    folder: Path,
    files: tuple[Path, ...],
    dataset: str | None,
    split: str,
    task: str | None,
    encoding: str,
    lengths: str | None,
    slots: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a linear-attention model with a store, and save it in FOLDER.

    The same command again resumes from the last checkpoint.

    \b
    retro-mem train my-model book.txt --steps 2000
    retro-mem train recall-model --task mqar --lengths 64,128 --context 32
    """
    if bool(files or dataset) == bool(task):
        raise click.UsageError("Name files or a --dataset to train on, or else give --task mqar.")
    if slots and not options["memory_kind"]:
        raise click.UsageError("--slots needs --memory-layer.")
    text = None if task else read_joined(files, dataset_rows(dataset, split) if dataset else None, encoding)
    planned = take(options, ("steps", "batch_size", "learning_rate", "seed"))
    planned |= {"lengths": tuple(map(parse_tokens, lengths.split(",")))} if lengths else {}
    running, shape = take(options, ("tokenizer", "save_every", "device")), take(options, tuple(options))
    from retro_mem.nn import RetroMemConfig
    from retro_mem.training import Plan, train

    config = RetroMemConfig(**shape)
    config.store = None if config.store == "none" else config.store
    if "memory_kind" in shape:
        config.memory_layers, config.memory_slots = [config.num_hidden_layers // 2], parse_tokens(slots or "64k")
    result = train(folder, text, config, Plan(**planned), **running)
    if os.environ.get("RANK", "0") != "0":  # of several processes, the first speaks
        return
    if as_json:
        echo_json(result)
    else:
        echo(f"Saved {result['parameters']:,} parameters in {folder}, after {result['steps']:,} steps.")
        echo(f"Held out: perplexity {result['perplexity']:,.2f}, accuracy {result['accuracy']:.1f}%")
