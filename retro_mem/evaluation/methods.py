"""The ways to answer a question about a text. All use the same model, prompt and decoding."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial

from retro_mem.errors import InvalidInput
from retro_mem.evaluation.inputs import listed
from retro_mem.evaluation.questions import Question, Range, Subject
from retro_mem.evaluation.rag import CHUNK_TOKENS, RETRIEVERS, Chunks, Embedder, chunks_of
from retro_mem.evaluation.workspace import Workspace
from retro_mem.indexers.inputs import as_count
from retro_mem.lm.answering import MAX_ANSWER_TOKENS, Opened, find_sources, open_after, open_answer, passages_for
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.loading import context_tokens
from retro_mem.lm.recall import MOST_PASSAGES, usual_passages
from retro_mem.lm.scope import Scope
from retro_mem.lm.tokens import Tokens

METHODS = "memory", "none", "truncate", "full", "bm25", "bm25@3", "dense", "fused", "gold"
_READ_AT_ONCE = 1024


@dataclass(frozen=True)
class Limits:
    max_new_tokens: int
    truncate_tokens: int
    embedder: str

    def __post_init__(self) -> None:
        as_count(self.max_new_tokens, "max_new_tokens", MAX_ANSWER_TOKENS)


@dataclass(frozen=True)
class Found:
    """What the model will see, best first, and how to have it read that and the question."""

    sources: list[Range]
    open: Callable[[], Opened]


Finder = Callable[[Question], Found]


def parse_methods(methods: str | Sequence[str]) -> list[str]:
    for name in (names := listed(methods)):
        counted = re.fullmatch(r"(\w+)@([1-9]\d?)", name)
        if name not in METHODS and not (
            counted and counted[1] in ("memory", *RETRIEVERS) and int(counted[2]) <= MOST_PASSAGES
        ):
            raise InvalidInput(
                f"There is no method {name!r}. Use {', '.join(METHODS)}; or, as in bm25@3, a retriever or memory with "
                f"up to {MOST_PASSAGES} passages."
            )
    return names


class Readers:
    """Each method's reading of one subject."""

    def __init__(self, work: Workspace, subject: Subject, limits: Limits, embedder: Callable[[], Embedder]) -> None:
        self._work, self._engine, self._subject, self._limits = work, work.engine, subject, limits
        self._chunks = Chunks(subject.text, lambda: chunks_of(subject.text, self._tokens.starts), embedder)

    @cached_property
    def _tokens(self) -> Tokens:
        return self._engine.encoder.tokens(self._subject.text)

    @cached_property
    def _longest_question(self) -> list[int]:
        return max((self._engine.question_ids(question.text) for question in self._subject.questions), key=len)

    @cached_property
    def _prompt_tokens(self) -> int:
        """The most that is needed beside the context."""
        engine = self._engine
        return engine.bridge.window - engine.room_for_passages(self._longest_question) + self._limits.max_new_tokens

    @property
    def _room(self) -> int:
        """For context, in all the positions that the model has."""
        return (context_tokens(self._engine.model.config) or 1 << 62) - self._prompt_tokens

    def check(self, methods: Sequence[str]) -> None:
        """Refuses what would fail later, or leave a baseline no room."""
        if self._room < CHUNK_TOKENS:
            raise InvalidInput(
                f"A question about {self._subject.name} and its answer leave this model no room for a passage. "
                "Lower --max-new-tokens, or shorten the question."
            )
        for k in (method.removeprefix("memory@") for method in methods if method.startswith("memory@")):
            passages_for(self._engine, self._longest_question, int(k))

    def questions(self, method: str) -> list[Question]:
        """Those that a method can be asked."""
        if method == "full" and len(self._tokens.ids) > self._room:
            return []
        return [question for question in self._subject.questions if method != "gold" or question.gold]

    @contextmanager
    def read(self, method: str) -> Iterator[tuple[Finder, float]]:
        """Yields the method, ready for questions, and the seconds that it took to read the subject."""
        kind, _, count = method.partition("@")
        k, start = int(count) if count else None, time.perf_counter()
        if kind == "memory":
            with self._work.store(self._subject) as (store, seconds):
                # A store that is kept from a longer run has more than this stage of the text.
                ids = [str(number) for number in range(len(self._subject.parts))]
                yield (
                    partial(self._recall, Scope(store, ids if store.totals().documents > len(ids) else None), k),
                    seconds,
                )
        elif kind in RETRIEVERS:
            k = k or usual_passages(self._engine)
            seconds, handed = self._chunks.build(kind), self._handing()
            yield lambda question: handed(question, self._chunks.best(kind, question.text, k)), seconds
        elif kind in ("none", "gold"):
            handed = self._handing()
            yield lambda question: handed(question, question.gold if kind == "gold" else []), 0
        else:
            finder = self._prefilled(min(self._room, self._limits.truncate_tokens if kind == "truncate" else 1 << 62))
            yield finder, time.perf_counter() - start

    def _recall(self, scope: Scope, k: int | None, question: Question) -> Found:
        spans, offsets = find_sources(self._engine, scope, question.text, k), self._subject.offsets
        passages = [span.passage() for span in spans]
        sources = [(offsets[int(p.document)] + p.start, offsets[int(p.document)] + p.end) for p in passages]
        return Found(sources, partial(open_after, self._engine, spans, question.text))

    def _handing(self) -> Callable[[Question, Sequence[Range]], Found]:
        """The model reads ranges afresh, in source order, after a cached prefix. The best get room first."""
        engine, text = self._engine, self._subject.text
        prefix = engine.new_prefix(self._room + self._prompt_tokens)

        def hand(question: Question, ranges: Sequence[Range]) -> Found:
            room, kept = self._room, {}
            for start, end in ranges:
                tokens = engine.encoder.tokens(text[start:end])
                if (count := min(room, len(tokens.ids))) > 0:
                    kept[start, start + int(tokens.starts[count])] = tokens.ids[:count].tolist()
                room -= count + len(engine.separator)
            context = [id for place in sorted(kept) for id in engine.separator + kept[place]][len(engine.separator) :]
            return Found(list(kept), partial(open_answer, engine, prefix, context, question.text))

        return hand

    def _prefilled(self, tokens: int) -> Finder:
        """As LongBench does, a text that is too long loses its middle. All questions share one reading of the rest."""
        ids, starts = self._tokens.ids.tolist(), self._tokens.starts.tolist()
        kept = [(0, len(ids))] if len(ids) <= tokens else [(0, tokens // 2), (len(ids) - tokens // 2, len(ids))]
        context = [id for start, stop in kept for id in ids[start:stop]]
        stream = self._engine.new_prefix(len(context) + self._prompt_tokens)
        for piece in row(context).split(_READ_AT_ONCE, dim=1):
            stream.read(piece)
        sources = [(starts[start], starts[stop]) for start, stop in kept]
        return lambda question: Found(sources, partial(open_answer, self._engine, stream, [], question.text))


def lazy_embedder(engine: Engine, limits: Limits) -> Callable[[], Embedder]:
    return cache(lambda: Embedder(limits.embedder, engine.bridge.device))
