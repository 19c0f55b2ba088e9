"""Lists and texts as callers give them."""

import os
from collections.abc import Sequence
from pathlib import Path

from retro_mem.units import parse_tokens

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Lengths = int | str | Sequence[int | str]


def paths_of(files: Paths) -> list[Path]:
    given = [files] if isinstance(files, str | os.PathLike) else files
    return list(dict.fromkeys(Path(file).expanduser() for file in given))


def names_of(paths: Sequence[Path]) -> list[str]:
    """Without their folders, since reports get passed on."""
    return [os.fsencode(path.resolve().name).decode(errors="replace") for path in paths]


def lengths_of(lengths: Lengths) -> list[int]:
    given = lengths.split(",") if isinstance(lengths, str) else [lengths] if isinstance(lengths, int) else lengths
    return sorted(set(map(parse_tokens, given)))


def listed(names: str | Sequence[str]) -> list[str]:
    """From a list, or a string with commas. An empty list gives one empty name, which no check accepts."""
    given = names.split(",") if isinstance(names, str) else names
    return list(dict.fromkeys(str(name).strip().lower() for name in given)) or [""]


def count_words(text: str) -> int:
    """As WikiText counts them: what stands between spaces, and each line's end."""
    return len(text.split()) + text.count("\n")
