"""Prints results. Text from documents and models never gets to control the terminal."""

import json
import re
import textwrap
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from retro_mem.lm.passages import Passage

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def echo(text: str, end: str = "\n") -> None:
    click.echo(printable(text) + end, nl=False)


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value))


def echo_passages(passages: "list[Passage]") -> None:
    for number, passage in enumerate(passages, 1):
        if number > 1:
            echo("")
        echo(f"[{number}] {passage.document}, characters {passage.start}-{passage.end} (score {passage.score:.1f})")
        echo(textwrap.indent(passage.text, "    "))
