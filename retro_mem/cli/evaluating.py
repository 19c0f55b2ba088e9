"""Commands that measure the memory beside its baselines."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import click

from retro_mem.cli.options import json_option, model_options, option_group, take
from retro_mem.cli.output import echo, echo_json, printable

_SETUP = "model", "device", "dtype", "window", "folder", "encoding"
_PAPER = "context", "stride", "keys", "metric", "index", "words"

_files = click.argument("files", nargs=-1, metavar="[FILE]...", type=click.Path(path_type=Path))
_dataset_options = option_group(
    click.option("--split", help="Of the data set.  [default: test]"),
    click.option("--dataset", metavar="NAME[:CONFIG]", help="A Hugging Face data set, in place of files."),
)
_asking_options = option_group(
    click.option("--embedder", metavar="MODEL", help="For dense and fused.  [default: all-MiniLM-L6-v2]"),
    click.option("--truncate", metavar="LENGTH", help="What the method truncate keeps.  [default: 8k]"),
    click.option("--max-new-tokens", type=click.IntRange(min=1), help="Longest answer.  [default: 64]"),
    click.option("--seed", type=int, help="[default: 0]"),
)


def _outputs(context: click.Context, parameter: click.Parameter, paths: tuple[Path, ...]) -> list[Path]:
    """Checked before the run, so that hours of work are not lost to a typo. Only a report is ever written over."""
    for path in (paths := tuple(path.expanduser() for path in paths)):
        if path.suffix.lower() not in (".html", ".json"):
            raise click.BadParameter(f"{path} must end in .html or .json.")
        if not os.access(path if path.exists() else path.parent, os.W_OK) or not path.parent.is_dir():
            raise click.BadParameter(f"Cannot write to {path}. Does its folder exist?")
        if path.exists() and path.stat().st_size and not _is_report(path):
            raise click.BadParameter(f"{path} is there, and is no report of retro-mem's. Give another name.")
    return list(paths)


def _is_report(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(1024)
    return bool(re.search(rb'<title>retro-mem eval|^\{\s*"kind": "(qa|needle|ppl|mqar)",\s*"settings"', start))


_output_option = click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    type=click.Path(path_type=Path, dir_okay=False),
    callback=_outputs,
    help="Also write the report to this .html or .json file. May be repeated.",
)
_run_options = option_group(
    model_options,
    json_option,
    click.option("--encoding", help="Of the files.  [default: utf-8]"),
    click.option("--folder", type=click.Path(file_okay=False), help="Keep stores and answers here, for later runs."),
    _output_option,
)


def _run(job: str, outputs: list[Path], as_json: bool, **options: Any) -> None:
    for file in options.get("files", ()):
        if not file.expanduser().exists():  # said before torch is imported
            raise click.ClickException(printable(f"Cannot read {file}: it does not exist."))
    from retro_mem.evaluation import Evaluator

    report = getattr(Evaluator(**take(options, _SETUP)), job)(**take(options, tuple(options)))
    for path in outputs:
        report.save(path)
    if as_json:
        echo_json(report)
    else:
        echo(str(report))


@click.group("eval")
def evaluate() -> None:
    """Measure the memory beside its baselines.

    No store of yours is changed. An interrupted run goes on when you give the same command again.
    """


@evaluate.command()
@_files
@_dataset_options
@click.option("--document", metavar="FILE", help="The text that rows with no document ask about.")
@click.option("--join", metavar="LENGTHS", help="Join the contexts into documents of each length, as in 8k,32k.")
@click.option("--half", type=click.IntRange(1, 2), help="Ask about every second article or story, from this one on.")
@click.option("--longest", type=click.IntRange(min=1), metavar="N", help="Ask about the N longest contexts only.")
@click.option("--questions", type=click.IntRange(min=1), metavar="N", help="Ask a sample of N questions.")
@click.option("--methods", help="[default: memory,none,truncate,full,bm25,bm25@3,dense,fused,gold]")
@_asking_options
@_run_options
def qa(**options: Any) -> None:
    """Answer questions about long documents.

    A FILE is SQuAD JSON, FairytaleQA's CSV or folder, LongBench or L-Eval JSON Lines, or your own table with the
    columns document, question and answers.

    \b
    retro-mem eval qa xquad.en.json --join 32k -o report.html
    """
    if not options["files"] and options["dataset"] is None:
        raise click.UsageError("Name a file of questions, or give --dataset.")
    _run("qa", **options)


@evaluate.command()
@_files
@click.option(
    "--tasks", help="[default: passkey,lookalike,pairs,overwritten,chain; with --babi, babi1,babi2,babi3 too]"
)
@click.option("--babi", "babi_folder", metavar="FOLDER", help="Holds bAbI's test files.")
@click.option("--lengths", help="Of the haystack.  [default: 4k,16k,64k]")
@click.option(
    "--samples", type=click.IntRange(min=1), help="For each task, length and fifth of the depth.  [default: 4]"
)
@click.option("--methods", help="As for qa.  [default: memory,bm25,bm25@3,gold]")
@_asking_options
@_run_options
def needle(**options: Any) -> None:
    """Find facts that are buried in a long text.

    The FILEs are that text. With none, it is CPython's help topics.

    \b
    retro-mem eval needle book.txt --lengths 4k,32k,256k -o needles.html
    """
    _run("needle", **options)


@evaluate.command()
@_files
@_dataset_options
@click.option("--tokens", metavar="LENGTH", help="Score only the start of the text.")
@click.option("--store", metavar="STORE", help="Draw on this store too.")
@click.option("--methods", help="Or tiers joined by +.  [default: window,state,recall,knn,all,full]")
@click.option("-k", type=click.IntRange(min=1), help="Neighbors.  [default: 64; for the paper's protocol, 1024]")
@click.option("--knn-weight", type=click.FloatRange(0, 1, max_open=True), help="[default: fitted; or 0.25]")
@click.option("--knn-temperature", type=click.FloatRange(0, min_open=True), help="[default: fitted; or 1]")
@click.option("--paper", is_flag=True, help="Follow the kNN-LM paper's protocol, which has the options below.")
@click.option("--datastore", multiple=True, metavar="FILE", help="[default: the data set's train split]")
@click.option("--context", metavar="LENGTH", help="Of each window.  [default: 1024]")
@click.option("--stride", metavar="LENGTH", help="Between windows.  [default: half the context]")
@click.option("--keys", type=click.Choice(["mlp", "hidden"]), help="The last MLP's input, or the final hidden state.")
@click.option("--metric", type=click.Choice(["l2", "ip", "cosine"]), help="[default: l2]")
@click.option("--words", type=click.IntRange(min=1), help="In the text, for word-level perplexity.  [default: counted]")
@click.option("--index", metavar="NAME", help="tree, exact or faiss:FACTORY.  [default: tree]")
@_run_options
def ppl(paper: bool, datastore: tuple[str, ...], **options: Any) -> None:
    """Measure perplexity by position, with each tier on and off.

    The FILEs, or the text column of their rows, are joined into one text.

    \b
    retro-mem eval ppl book.txt --tokens 8k --window 256
    retro-mem eval ppl test.txt --paper --datastore train.txt -m gpt2
    """
    if not options["files"] and options["dataset"] is None:
        raise click.UsageError("Name a file to score, or give --dataset.")
    unused = take(options, ("store", "methods", "window") if paper else _PAPER)
    for name in [*unused, *["datastore"] * bool(datastore and not paper)]:
        raise click.UsageError(f"--{name} {'does not go with' if paper else 'needs'} --paper.")
    _run("knn_lm" if paper else "perplexity", datastore=datastore or None, **options)


@evaluate.command()
@click.argument("model")
@click.option("--lengths", help="Of the sequences, which hold a pair for every 4 tokens.  [default: 128,1k,8k]")
@click.option("--queries", type=click.IntRange(min=1), help="At least this many at each length.  [default: 4096]")
@click.option("--seed", type=click.IntRange(min=0), help="[default: 0]")
@click.option("--device", help="A torch device.  [default: a GPU if there is one]")
@json_option
@_output_option
def mqar(**options: Any) -> None:
    """Measure associative recall, with a model's store and without it.

    MODEL is a folder that `retro-mem train --task mqar` has made.

    \b
    retro-mem eval mqar recall-model --lengths 128,12800
    """
    _run("mqar", **options)


@evaluate.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def harness(arguments: tuple[str, ...]) -> None:
    """Run lm-evaluation-harness, with retro-mem as its model."""
    import retro_mem.evaluation.harness  # noqa: F401, I001
    from lm_eval.__main__ import cli_evaluate

    before, sys.argv = sys.argv, ["lm-eval", "run", "--model", "retro-mem", *(arguments or ["--help"])]
    try:
        cli_evaluate()
    finally:
        sys.argv = before
