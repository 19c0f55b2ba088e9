"""Answers one question from the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import regex
import torch
from torch import Tensor

from retro_mem.indexers.inputs import as_count
from retro_mem.lm.emphasis import emphasize
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.following import Follower, Trace
from retro_mem.lm.passages import Passage, Span
from retro_mem.lm.recall import MOST_PASSAGES, MOST_RERANKED, close_to_best, place, recall, rounded_off, usual_passages
from retro_mem.lm.scope import Scope
from retro_mem.lm.sentences import Sentence
from retro_mem.lm.stream import Stream
from retro_mem.lm.writing import OnText, Usage, Writer
from retro_mem.storage.contents import PASSAGE_TOKENS
from retro_mem.store import Snapshot

MAX_ANSWER_TOKENS = 8192
_END_OF_ANSWER = regex.compile(r"(?<=[^:\s])\s*\n\s*\n")  # a blank line, unless a colon has promised more


@dataclass(frozen=True)
class Answer:
    """`sources` are the passages that the model saw, best first. With none, it answered from its weights alone."""

    text: str
    sources: list[Passage]
    usage: Usage | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Opened:
    """A stream that has read a whole prompt, and its logits [1, 1, V] for the answer's first token."""

    stream: Stream
    logits: Tensor


def answer(engine: Engine, scope: Scope, question: str, k: int | None, max_new_tokens: int, on_text: OnText) -> Answer:
    spans = find_sources(engine, scope, question, k)
    (text,) = write_answers(engine, [open_after(engine, spans, question)], max_new_tokens, on_text)
    return Answer(text, [span.passage() for span in spans])


def find_sources(engine: Engine, scope: Scope, question: str, k: int | None) -> list[Span]:
    ids = engine.question_ids(question)
    count = passages_for(engine, ids, k)
    candidates = recall(engine, scope, question, ids, MOST_RERANKED if k is None else count)

    def traced(snapshot: Snapshot) -> Trace:
        follower = Follower(snapshot, scope, question)
        return follower.trace(close_to_best(candidates), count) if k is None else Trace(follower.weights, candidates)

    trace, room = scope.store.read(traced), engine.room_for_passages(ids)
    spans = _with_leads(engine, rounded_off(trace.spans, room), trace.leads, room)
    emphasize(spans, trace)
    return spans


def passages_for(engine: Engine, question: list[int], k: int | None) -> int:
    """k, if so many fit beside the question, or else as many as suit the model."""
    fitting = max(1, min(MOST_PASSAGES, engine.room_for_passages(question) // (PASSAGE_TOKENS + 2)))
    return min(fitting, usual_passages(engine)) if k is None else as_count(k, "k, in this window,", fitting)


def _with_leads(engine: Engine, spans: list[Span], leads: list[Sentence], room: int) -> list[Span]:
    """Adds the sentences that the passages lack, as far as there is room."""
    for lead in leads:
        span = replace(lead.span, score=spans[-1].score)
        for other in spans:
            span.trim(other)
        held = sum(len(other.addresses) + len(engine.separator) for other in spans)
        if 0 < span.stop - span.start <= room - held and span.passage().text:
            spans.append(span)
    return spans


def open_after(engine: Engine, spans: Sequence[Span], question: str) -> Opened:
    return open_answer(engine, place(engine, spans), [], question)


def open_answer(engine: Engine, stream: Stream, context: list[int], question: str) -> Opened:
    """Reads some context and the question in one pass, after what the stream holds. The stream is left as it is."""
    stream = stream.fork()
    prompt = context + engine.question_lead + engine.question_ids(question) + engine.reply_lead
    return Opened(stream, stream.logits(row(prompt), last=1))


def write_answers(engine: Engine, opened: Sequence[Opened], max_new_tokens: int, on_text: OnText = None) -> list[str]:
    """Greedily. The answers share each pass through the weights, and nothing else."""
    writers = [Writer(on_text, reply=True, ending=_END_OF_ANSWER) for _ in opened]
    for writer in writers:
        writer.begin(engine, engine.reply_lead)
    going, logits = list(range(len(opened))), torch.cat([one.logits for one in opened])
    for left in reversed(range(max_new_tokens)):
        chosen = zip(going, logits[:, 0].argmax(-1).tolist(), strict=True)
        tokens = {number: token for number, token in chosen if not writers[number].take(token)}
        if not (left and (going := list(tokens))):
            break
        logits = Stream.step_together([opened[number].stream for number in going], row(list(tokens.values())).T)
    return [writer.finish() for writer in writers]
