"""From a question to passages, and from passages back into the window."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from retro_mem.indexers.terms import find_terms
from retro_mem.kernels.jit import Array
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.passages import Files, Span, span_around
from retro_mem.lm.reading import keys_and_values
from retro_mem.lm.scope import Scope
from retro_mem.lm.stream import Stream
from retro_mem.lm.votes import STRIDE_TOKENS, score_places
from retro_mem.lm.wording import asks
from retro_mem.storage.contents import PASSAGE_TOKENS
from retro_mem.store import Snapshot
from retro_mem.store.indexes import NEIGHBORS

CLOSE_MARGIN = 4.0  # a passage that trails the best by more than this rarely overtakes it
MOST_PASSAGES = 16  # in the window at once
MOST_RERANKED = 6
_MOST_REREAD = 3
_RERANKED_TOKENS = 64  # of the question, from its end
_LIKELIHOOD_WEIGHT = 0.35
_SMALL_MODEL_PARAMETERS = 1_000_000_000
_LARGE_MODEL_PASSAGES = 3


def usual_passages(engine: Engine) -> int:
    """A small model reads one passage better than three."""
    return 1 if engine.model.num_parameters() < _SMALL_MODEL_PARAMETERS else _LARGE_MODEL_PASSAGES


def close_to_best(spans: list[Span]) -> list[Span]:
    return [span for span in spans if span.score >= spans[0].score - CLOSE_MARGIN]


def recall(engine: Engine, scope: Scope, text: str, question: list[int], k: int) -> list[Span]:
    """The best k passages for a question's text and tokens, best first, none overlapping."""
    queries = engine.head_queries(row(question), scope.store.manifest.profile.heads)
    spans = scope.store.read(lambda snapshot: _candidates(snapshot, scope, text, queries, max(k, MOST_RERANKED)))
    _rerank(engine, _contenders(engine, spans), question[-_RERANKED_TOKENS:])
    return _apart(sorted(spans, key=lambda span: -span.score)[:k])


def recall_by_vote(scope: Scope, text: str, queries: list[Array], k: int, neighbors: int) -> list[Span]:
    """The same without running the model, from queries that it has already made."""
    return _apart(scope.store.read(lambda snapshot: _candidates(snapshot, scope, text, queries, k, neighbors)))


def rounded_off(spans: list[Span], room_tokens: int) -> list[Span]:
    """The spans as the model reads them best, within the room that the window has."""
    for span in spans:
        span.round_off(growth=max(0, room_tokens // len(spans) - PASSAGE_TOKENS - 2) // 2)
    return _apart(spans)


def _apart(spans: list[Span]) -> list[Span]:
    for number, span in enumerate(spans):
        for better in spans[:number]:
            span.trim(better)
    return [span for span in spans if span.start < span.stop]


def in_source_order(spans: Sequence[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: span.addresses.start)


def place(engine: Engine, spans: Sequence[Span]) -> Stream:
    """The prefix, then the passages in source order at consecutive positions, with their emphasis."""
    stream, emphasis = engine.prefix.fork(), torch.zeros(engine.bridge.window)
    for number, span in enumerate(in_source_order(spans)):
        # Keys that cannot be moved are right only directly after the prefix, where they were re-read.
        stored = at_hand(engine, span) if engine.bridge.splices or not number else None
        separator = engine.separator * bool(number)
        if stored is None:
            stream.read(row([*separator, *span.ids]))
        else:
            stream.read(row(separator))
            stream.insert(row(span.ids), stored)
        if span.emphasis is not None and len(stream.window):
            emphasis[len(stream.window) - len(span.emphasis) : len(stream.window)] = torch.from_numpy(span.emphasis)
    if emphasis.any():
        stream.window.emphasis = emphasis[: len(stream.window)].to(engine.bridge.device)
    return stream.fork()


def at_hand(engine: Engine, span: Span) -> Tensor | None:
    """A passage's keys and values [T, layers, 2, G, D], if they are cached or have been read again."""
    if not _is_stored(engine, span):
        return span.reread
    bridge = engine.bridge
    stored = torch.empty(span.stop - span.start, bridge.layers, 2, bridge.kv_heads, bridge.head_dim)
    span.decode(stored.flatten(1).numpy())
    return stored


def _candidates(
    snapshot: Snapshot, scope: Scope, text: str, queries: list[Array], count: int, neighbors: int = NEIGHBORS
) -> list[Span]:
    if not (sources := scope.sources(snapshot)):
        return []
    spans: list[Span] = []
    by_document: dict[int, tuple[Files, list[Span]]] = {}
    taken: set[int] = set()
    places, scores = score_places(sources, scope.store.manifest.profile, text, queries, neighbors)
    for centre, score in zip(places.tolist(), scores.tolist(), strict=True):
        if centre in taken:
            continue
        record, open_files, is_cached = scope.near(snapshot, centre)
        if record.address not in by_document:
            by_document[record.address] = open_files(), []
        files, others = by_document[record.address]
        span = span_around(files, centre - record.address, score)
        if 3 * sum(span.overlap(other) for other in others) > span.stop - span.start:
            continue
        others.append(replace(span))
        taken.update(range(centre - PASSAGE_TOKENS + STRIDE_TOKENS, centre + PASSAGE_TOKENS, STRIDE_TOKENS))
        if record.role is not None and _only_asks(span, scope.question, text):
            if record.tokens <= PASSAGE_TOKENS:
                del by_document[record.address]  # each mapped file holds a descriptor
            continue
        if len(spans) < MOST_PASSAGES:  # likewise
            span.map_cache(is_cached, scope.store.manifest.model.channels)
        spans.append(span)
        if len(spans) == count:
            break
    return spans


def _only_asks(span: Span, question: range, text: str) -> bool:
    """Nothing matches a question as well as itself, or the same one from an earlier turn. It is cut from the span."""
    address = span.files.record.address
    span.trim(Span(span.files, question.start - address, question.stop - address, 0))
    if span.start >= span.stop:
        return True
    said = span.passage().text
    adds_nothing = np.isin(find_terms(said)[0].hashes, find_terms(text)[0].hashes).all()
    return said == text.strip() or (asks(said) and bool(adds_nothing)) or not said


def _is_stored(engine: Engine, span: Span) -> bool:
    return span.blocks is not None and engine.bridge.splices


def _contenders(engine: Engine, spans: list[Span]) -> list[Span]:
    """The leading spans that are close enough to be worth the model's opinion."""
    contenders, rereads = [], 0
    for span in spans[:MOST_RERANKED]:
        rereads += not _is_stored(engine, span)
        if span.score < spans[0].score - CLOSE_MARGIN or rereads > _MOST_REREAD:
            break
        contenders.append(span)
    return contenders


def _rerank(engine: Engine, spans: list[Span], question: list[int]) -> None:
    """Raises each score by how much likelier the question is after that passage than after the worst of them."""
    if len(spans) < 2:
        return
    prompt = engine.question_lead + question[:-1]
    if engine.bridge.recurrent:
        logits = torch.cat([engine.prefix.fork().logits(row([*span.ids, *prompt]), len(question)) for span in spans])
    else:
        logits = _side_by_side(engine, spans).logits(row(prompt).expand(len(spans), -1), last=len(question))
    targets = row(question).to(logits.device)[0]
    losses = [float(torch.nn.functional.cross_entropy(part.float(), targets, reduction="sum")) for part in logits]
    for span, loss in zip(spans, losses, strict=True):
        span.score += _LIKELIHOOD_WEIGHT * (max(losses) - loss)


def _side_by_side(engine: Engine, spans: Sequence[Span]) -> Stream:
    """Gives each span a row of the stream's batch."""
    bridge, lengths = engine.bridge, [len(span.addresses) for span in spans]
    shape = len(spans), max(lengths), bridge.layers, 2, bridge.kv_heads, bridge.head_dim
    rows = torch.empty(shape, dtype=engine.model.dtype)
    for own, span, length in zip(rows, spans, lengths, strict=True):
        stored = at_hand(engine, span)
        if stored is None:
            stored = span.reread = keys_and_values(engine, span.ids)
        own[:length], own[length:] = stored, 0
    stream = engine.prefix.fork()
    stream.splice(rows, lengths)
    return stream.fork()
