"""Answers one question from the store."""

import re
from dataclasses import dataclass

from retro_mem.indexers.inputs import as_count
from retro_mem.lm.engine import Engine
from retro_mem.lm.passages import Passage
from retro_mem.lm.recall import MOST_PASSAGES, close_to_best, place, recall, rounded_off, usual_passages
from retro_mem.lm.scope import Scope
from retro_mem.lm.stream import Stream
from retro_mem.lm.writing import OnText, Sampling, Writer
from retro_mem.storage.contents import PASSAGE_TOKENS

_END_OF_ANSWER = re.compile(r"(?<=[^:\s])\s*\n\s*\n")  # a blank line, unless a colon has promised more


@dataclass(frozen=True)
class Answer:
    """`sources` are the passages that the model saw, best first. With none, it answered from its weights alone."""

    text: str
    sources: list[Passage]


def answer(engine: Engine, scope: Scope, question: str, k: int | None, sampling: Sampling, on_text: OnText) -> Answer:
    ids = engine.question_ids(question)
    room = engine.room_for_passages(ids)
    fitting = max(1, min(MOST_PASSAGES, room // (PASSAGE_TOKENS + 2)))
    most = min(fitting, usual_passages(engine)) if k is None else as_count(k, "k, in this window,", fitting)
    spans = recall(engine, scope, question, ids, most)
    spans = rounded_off(close_to_best(spans) if k is None else spans, room)
    text = write_answer(engine, place(engine, spans), engine.question_lead + ids, sampling, on_text)
    return Answer(text, [span.passage() for span in spans])


def write_answer(engine: Engine, stream: Stream, asked: list[int], sampling: Sampling, on_text: OnText) -> str:
    """`asked` is the rest of the user's turn, after what the stream holds."""
    writer = Writer(on_text, reply=True, ending=_END_OF_ANSWER)
    return writer.write(engine, stream.fork(), asked + engine.reply_lead, sampling)
