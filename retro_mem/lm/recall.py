"""From a question to passages, and from passages back into the window."""

from collections.abc import Sequence

import torch

from retro_mem.kernels.jit import Array
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.passages import Span, span_around
from retro_mem.lm.reading import keys_and_values
from retro_mem.lm.stream import Stream
from retro_mem.lm.votes import STRIDE_TOKENS, score_places
from retro_mem.storage.contents import GAP_TOKENS, PASSAGE_TOKENS
from retro_mem.storage.documents import DocumentFiles, addresses
from retro_mem.store import Snapshot, Store

CLOSE_MARGIN = 4.0  # a passage that trails the best by more than this rarely overtakes it
MOST_PASSAGES = 16  # in the window at once
_MOST_RERANKED = 6
_MOST_REREAD = 3
_RERANKED_TOKENS = 64  # of the question, from its end
_LIKELIHOOD_WEIGHT = 0.35


def recall(
    engine: Engine, store: Store, text: str, question: list[int], k: int, documents: Sequence[str] | None
) -> list[Span]:
    """The best k passages for a question's text and tokens, best first, none overlapping. `documents` limits them."""
    queries = engine.head_queries(row(question), store.manifest.profile.heads)
    spans = store.read(lambda snapshot: _candidates(snapshot, store, text, queries, max(k, _MOST_RERANKED), documents))
    _rerank(engine, _contenders(engine, spans), question[-_RERANKED_TOKENS:])
    return _apart(sorted(spans, key=lambda span: -span.score)[:k])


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


def place(engine: Engine, spans: Sequence[Span]) -> Stream:
    """The prefix, then the passages in source order at consecutive positions."""
    stream = engine.prefix.fork()
    for number, span in enumerate(sorted(spans, key=lambda span: span.files.record.address + span.start)):
        if number:
            stream.read(row(engine.encoder.ids("\n\n")))
        # Keys that cannot be moved are right only directly after the prefix, where they were re-read.
        if _is_stored(engine, span) or (span.reread is not None and (engine.bridge.rotary or not number)):
            _splice(engine, stream, [span])
        else:
            stream.read(row(span.ids))
        stream = stream.fork()
    return stream


def _candidates(
    snapshot: Snapshot, store: Store, text: str, queries: list[Array], count: int, documents: Sequence[str] | None
) -> list[Span]:
    among = None
    if documents is not None:
        among = addresses([store.known(snapshot.contents, id) for id in documents])
    if not (snapshot.contents.totals.tokens if among is None else len(among)):
        return []
    spans: list[Span] = []
    by_document: dict[int, tuple[DocumentFiles, list[Span]]] = {}
    taken: set[int] = set()
    places, scores = score_places(snapshot, store.manifest.profile, text, queries, among)
    for centre, score in zip(places.tolist(), scores.tolist(), strict=True):
        if centre in taken:
            continue
        record = snapshot.contents.after(centre - GAP_TOKENS // 2)
        assert record is not None, "every place lies near a hit"
        if record.address not in by_document:
            by_document[record.address] = snapshot.open(record), []
        files, neighbors = by_document[record.address]
        span = span_around(files, centre - record.address, score)
        if 3 * sum(span.overlap(other) for other in neighbors) > span.stop - span.start:
            continue
        if len(spans) < MOST_PASSAGES:  # each mapped file holds a descriptor
            span.map_cache(snapshot.contents, store.manifest.model.channels)
        spans.append(span)
        neighbors.append(span)
        if len(spans) == count:
            break
        taken.update(range(centre - PASSAGE_TOKENS + STRIDE_TOKENS, centre + PASSAGE_TOKENS, STRIDE_TOKENS))
    return spans


def _is_stored(engine: Engine, span: Span) -> bool:
    return span.blocks is not None and engine.bridge.rotary is not None


def _contenders(engine: Engine, spans: list[Span]) -> list[Span]:
    """The leading spans that are close enough to be worth the model's opinion."""
    contenders, rereads = [], 0
    for span in spans[:_MOST_RERANKED]:
        rereads += not _is_stored(engine, span)
        if span.score < spans[0].score - CLOSE_MARGIN or rereads > _MOST_REREAD:
            break
        contenders.append(span)
    return contenders


def _rerank(engine: Engine, spans: list[Span], question: list[int]) -> None:
    """Raises each score by how much likelier the question is after that passage than after the worst of them."""
    if len(spans) < 2:
        return
    for span in spans:
        if not _is_stored(engine, span):
            span.reread = keys_and_values(engine, span.ids)
    stream = engine.prefix.fork()
    _splice(engine, stream, spans)
    prompt = row(engine.question_lead + question[:-1]).expand(len(spans), -1)
    logits = stream.fork().logits(prompt, last=len(question))
    targets = row(question).to(logits.device)[0]
    losses = [float(torch.nn.functional.cross_entropy(part.float(), targets, reduction="sum")) for part in logits]
    for span, loss in zip(spans, losses, strict=True):
        span.score += _LIKELIHOOD_WEIGHT * (max(losses) - loss)


def _splice(engine: Engine, stream: Stream, spans: Sequence[Span]) -> None:
    """Gives each span a row of the stream's batch."""
    bridge, lengths = engine.bridge, [span.stop - span.start for span in spans]
    stored = torch.empty(len(spans), max(lengths), bridge.layers, 2, bridge.kv_heads, bridge.head_dim)
    for rows, span, length in zip(stored, spans, lengths, strict=True):
        rows[length:] = 0
        if span.reread is None:
            span.decode(rows.flatten(1).numpy())
        else:
            rows[:length] = span.reread
    stream.splice(stored.permute(2, 3, 0, 4, 1, 5), lengths)
