"""Finds the part of a prompt to recall for, and the place where passages should go."""

import re
from dataclasses import dataclass

import numpy as np

from retro_mem.lm.engine import Engine
from retro_mem.lm.wording import QUESTION_MARKS

_LONGEST_TOKENS, _SHORTEST_TOKENS, _UNBROKEN_TOKENS = 128, 5, 32
_ASKS = re.compile("|".join(map(re.escape, QUESTION_MARKS)))
_BREAKS = re.compile(r"\n"), re.compile(r"[.!?。]")  # a line's end, or failing that a sentence's


@dataclass(frozen=True)
class Question:
    """Passages go before the token at `cut`. A question that stands far before that is `repeated` after them."""

    cut: int
    ids: list[int]
    repeated: bool = False


def question_in_prompt(engine: Engine, ids: list[int]) -> Question:
    """In the user's last turn, if the chat template made the prompt."""
    template, end = engine.template, len(ids)
    if (header := find_all(ids, template.user_header)) and (replies := find_all(ids, template.to_reply)):
        start = header[-1] + len(template.user_header)
        if start < replies[-1] and end - replies[-1] < len(template.to_reply) + _UNBROKEN_TOKENS:
            return question_in(engine, ids[: replies[-1]], start, is_turn=True)
    lead = len(template.lead) if ids[: len(template.lead)] == template.lead and len(template.lead) < end else 0
    return question_in(engine, ids, lead, is_turn=False)


def question_in(engine: Engine, ids: list[int], start: int, is_turn: bool) -> Question:
    """In ids[start:]: all of a short text, and of a long one the last line that asks something, or the last line."""
    longest = min(_LONGEST_TOKENS, engine.bridge.window // 4)
    if len(ids) - start <= longest:
        return Question(start, ids[start:])
    tail = _pieces(engine, ids[-longest:])
    asks = [number for number, piece in enumerate(tail) if _ASKS.search(piece)]
    before = range(max(0, (asks[-1] if asks else longest) - _SHORTEST_TOKENS))
    breaks = ([number + 1 for number in before if pattern.search(tail[number])] for pattern in _BREAKS)
    cut = len(ids) - longest + next(filter(None, breaks), [longest - _UNBROKEN_TOKENS])[-1]
    if is_turn and not asks:
        for count, piece in enumerate(_pieces(engine, ids[start : start + longest]), 1):
            if _ASKS.search(piece):
                return Question(len(ids), ids[start : start + count], repeated=True)
            if "\n" in piece and count > _SHORTEST_TOKENS:
                break
    return Question(cut, ids[cut:])


def find_all(ids: list[int], wanted: list[int]) -> list[int]:
    """Each place where `wanted` starts."""
    if not 0 < len(wanted) <= len(ids):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(np.array(ids), len(wanted))
    return list(np.flatnonzero((runs == wanted).all(1)).tolist())


def _pieces(engine: Engine, ids: list[int]) -> list[str]:
    return list(map(engine.encoder.decoder(), ids))
