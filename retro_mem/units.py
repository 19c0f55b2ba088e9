"""Sizes, lengths and times as people write them."""

import re

from retro_mem.errors import InvalidInput

_PREFIXES = "kmgt"


def parse_size(text: str) -> int:
    """Bytes from "0", "500MB", "4 GB" or "1.5GiB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise InvalidInput(f"{text!r} is not a size. Write it like 500MB or 4GB.")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_tokens(length: int | str) -> int:
    """From 4096, "32k" or "1M". A k is 1,024, as in the lengths of contexts."""
    match = re.fullmatch(r"(\d{1,12}) ?([km]?)", str(length).strip().lower())
    if match is None or not int(match[1]):
        raise InvalidInput(f"{length!r} is not a length in tokens. Write it like 4096, 32k or 1M.")
    return int(match[1]) << 10 * ("", "k", "m").index(match[2])


def format_tokens(tokens: int) -> str:
    return f"{tokens >> 20}M" if not tokens % (1 << 20) else f"{tokens >> 10}k" if not tokens % 1024 else f"{tokens:,}"


def format_size(size_bytes: int) -> str:
    power = min(len(_PREFIXES), (len(str(size_bytes)) - 1) // 3)
    return f"{size_bytes / 1000**power:.1f} {_PREFIXES[power - 1].upper()}B" if power else f"{size_bytes} bytes"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
