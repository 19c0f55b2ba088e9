"""What a sentence's wording shows. The word lists are English; in another language their steps are not taken."""

import regex

from retro_mem.lm.sentences import words_of

QUESTION_MARKS = "?", "\N{FULLWIDTH QUESTION MARK}"
LATEST = words_of("latest last newest current now recent")
EARLIEST = words_of("first earliest original initial")

_NAME = r"\b(?:\p{Lu}|\p{L}+\p{N})[\w-]*(?:\s+\p{Lu}[\w-]*)*"
_STAMP = regex.compile(r"^\W*\d{4}-\d\d-\d\d[\d:T ]*|\b(?:v|version\s+|release\s+)\d+(?:\.\d+)*", regex.IGNORECASE)
_ASIDES = "actually", "now", "correction", "update"
_GOES = "went|came|moved|returned|travell?ed|journeyed|walked|ran|drove|flew|rode|sailed|arrived|is|are"
_HANDLES = "took|got|grabbed|fetched|picked|carried|brought|borrowed|moved|put|placed|left|dropped|discarded|hid|stored"
_PLACE = r"\b(?:to|into|in|at|on|under|behind|inside)\s+\w"
_SHORT_WORDS, _VALUE_WORDS = 14, 3


def asks(text: str) -> bool:
    return text.endswith(QUESTION_MARKS)


def asks_where(question: str) -> bool:
    return bool(regex.match(r"(?i)\W*where(?:\Ws| is| are)\b", question))


def opens(text: str) -> bool:
    """Whether it is a question or a heading, which the next sentences answer or belong to."""
    return asks(text) or bool(regex.search(r"[\w:*]$", text))


def refers_back(text: str) -> bool:
    return bool(regex.match(r"\W*(?:It|Its|He|His|She|Her|They|Their|This|That|These)\b", text))


def names_in(text: str) -> list[str]:
    return regex.findall(_NAME, text)


def stamp(text: str) -> tuple[int, ...]:
    """The date that it starts with, or the version that it names. Empty if there is neither."""
    found = _STAMP.search(text)
    return tuple(map(int, regex.findall(r"\d{1,9}", found[0]))) if found else ()


def restates(first: str, second: str, subject: frozenset[int]) -> bool:
    """Whether two statements are the same word for word, but for a value that is no part of their subject."""
    a, b = ([w for w in regex.findall(r"\w+", _STAMP.sub("", s.lower())) if w not in _ASIDES] for s in (first, second))
    start = _shared_start(a, b)
    end = _shared_start(a[start:][::-1], b[start:][::-1])
    values = a[start : len(a) - end], b[start : len(b) - end]
    if not any(values):
        return stamp(first) != stamp(second)
    return all(0 < len(value) <= _VALUE_WORDS and not words_of(" ".join(value)) & subject for value in values)


def _shared_start(first: list[str], second: list[str]) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def names_place(text: str) -> bool:
    return bool(regex.search(_PLACE, text))


def goes(text: str, who: frozenset[int]) -> bool:
    """Whether a short statement has someone go to, or be in, a place."""
    found = regex.match(rf"(?s)(.*?)\s(?:{_GOES})\s+(?:back\s+|now\s+)?{_PLACE}", text)
    return bool(found and words_of(found[1]) == who and len(text.split()) <= _SHORT_WORDS)


def moves(text: str, what: frozenset[int]) -> bool:
    """Whether a short statement has something go somewhere, or has it taken up or put down."""
    found = regex.search(rf"(?s)\b(?:{_HANDLES})\s+(?:down\s+|back\s+)?(.*?)(?:{_PLACE}|$)", text)
    return goes(text, what) or bool(found and words_of(found[1]) == what and len(text.split()) <= _SHORT_WORDS)


def mover(text: str) -> str:
    """The name that a statement starts with, if any."""
    found = regex.match(_NAME, text)
    return found[0] if found else ""
