"""Chooses the passages for a live stream. Unlike `ask`, it may choose none: a passage on another topic does harm."""

import re

import numpy as np

from retro_mem.indexers.terms import find_terms
from retro_mem.kernels.jit import Array
from retro_mem.lm.engine import Engine
from retro_mem.lm.overlay import OVERLAY_ADDRESS
from retro_mem.lm.passages import Span
from retro_mem.lm.recall import (
    close_to_best,
    in_source_order,
    recall,
    recall_by_vote,
    rounded_off,
    usual_passages,
)
from retro_mem.lm.scope import Scope
from retro_mem.lm.wording import asks
from retro_mem.storage.contents import PASSAGE_TOKENS

CHUNK_PASSAGES = 2
_WORDS_TOKENS = 64  # the last tokens, whose words vote
_NEIGHBORS = 32
_SURE_SCORE = 8.0  # a passage that shares no word needs this much from the heads
_SHARED_WORDS, _PHRASE_WORDS = 0.3, 2  # the share needed, and the words that a shared pair of them counts for
_MOST_TURNS, _LEAD_TOKENS = 3, 8
_CORRECTS = re.compile(
    r"\b(actually|correction|wrong|mistake|meant|instead|updated?|changed|moved|sorry|now|no longer)\b", re.IGNORECASE
)


def for_chunk(engine: Engine, scope: Scope, recent: list[int], queries: list[Array], count: int) -> list[Span]:
    """For the tokens to come, in source order. `queries` are each head's for the last tokens [T, D]."""
    text = engine.encoder.text(recent[-_WORDS_TOKENS:])
    spans = _related(recall_by_vote(scope, text, queries, count, _NEIGHBORS), text)
    return in_source_order([s for s in spans if s.addresses.start >= OVERLAY_ADDRESS or _same_subject(s, text)])


def for_question(engine: Engine, scope: Scope, question: list[int], room_tokens: int) -> list[Span]:
    """Best first. Turns of a conversation are short, and a later one may correct an earlier, so more of them come."""
    text, usual = engine.encoder.text(question), usual_passages(engine)
    if not text.strip() or room_tokens < 1 or not scope.store.read(scope.sources):
        return []
    spans = _related(close_to_best(recall(engine, scope, text, question, max(usual, _MOST_TURNS))), text)
    if usual == 1:  # shown a fact and its correction, a small model mostly repeats the first
        spans = [span for span in spans if not any(_corrects(other, span, text) for other in spans)]
    chosen: list[Span] = []
    for rank, span in enumerate(spans):
        fits = sum(len(other.addresses) + _LEAD_TOKENS for other in [*chosen, span]) <= room_tokens
        if fits and (rank < usual or span.files.record.role):
            chosen.append(span)
    return rounded_off(chosen, room_tokens - _LEAD_TOKENS * len(chosen))


def _corrects(later: Span, earlier: Span, question: str) -> bool:
    """Whether a later, short turn says that something has changed, and matches the question wherever the other does."""
    new, old = later.files.record, earlier.files.record
    if not (new.role and new.id == old.id and old.address < new.address and new.tokens <= PASSAGE_TOKENS):
        return False
    said = later.passage().text
    asked, before, after = (
        np.concatenate([t.hashes for t in find_terms(x)]) for x in (question, earlier.passage().text, said)
    )
    return bool(_CORRECTS.search(said) and not asks(said) and np.isin(np.intersect1d(asked, before), after).all())


def _same_subject(span: Span, text: str) -> bool:
    """A stream's own past is on its subject. A store may not be, and its best passage always shares a word or two."""
    (words, pairs), (other_words, other_pairs) = find_terms(text), find_terms(span.passage().text)
    shared = len(np.intersect1d(words.hashes, other_words.hashes))
    fewer = min(len(set(words.hashes)), len(set(other_words.hashes)))
    of_two_words = np.isin(pairs.places, words.places) & np.isin(np.roll(pairs.places, -1), words.places)
    phrases = len(np.intersect1d(pairs.hashes[:-1][of_two_words[:-1]], other_pairs.hashes))
    return shared >= min(2, fewer) and shared + _PHRASE_WORDS * phrases >= _SHARED_WORDS * fewer > 0


def _related(spans: list[Span], text: str) -> list[Span]:
    words = find_terms(text)[0].hashes
    return [
        span
        for span in spans
        if span.score >= _SURE_SCORE or np.isin(find_terms(span.passage().text)[0].hashes, words).any()
    ]
