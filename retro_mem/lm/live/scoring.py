"""How well the model predicts a text, with its memory."""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from retro_mem.errors import InvalidInput
from retro_mem.indexers.terms import find_terms
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.live.generating import plain_ids
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.scope import Scope
from retro_mem.lm.stream import Stream
from retro_mem.progress import progress_bar
from retro_mem.store import Snapshot

_EXCERPTS, _EXCERPT_CHARACTERS, _PLACES_TRIED = 32, 200, 16


def perplexity(engine: Engine, scope: Scope, text: str, tiers: Tiers, progress: bool) -> float:
    ids = scorable_ids(engine, text)
    if tiers.recall or tiers.knn:
        warn_if_stored(scope, text)
    total = 0.0
    with progress_bar("Scoring", len(ids) - 1, progress) as advance:
        for part in losses(LiveStream(engine, scope, tiers, progress), row(ids)):
            total += float(part.sum())
            advance(len(part))
    return math.exp(total / (len(ids) - 1))


def scorable_ids(engine: Engine, text: str) -> list[int]:
    if len(ids := plain_ids(engine, text)) < 2:
        raise InvalidInput("The text is one token, and a first token is not scored. Give a longer one.")
    return ids


def warn_if_stored(scope: Scope, text: str) -> None:
    if holder := scope.store.read(lambda snapshot: _holder(snapshot, scope, text)):
        message = f"All or part of this text is already in the store, in {holder!r}, so its perplexity is too low."
        warnings.warn(message, stacklevel=4)


def losses(stream: Stream, ids: Tensor) -> Iterator[Tensor]:
    """Minus the log probability of each token of ids [1, T] but the first, a chunk at a time."""
    done = 1
    for output in stream.outputs(ids[:, :-1]):
        assert output.logits is not None
        logits = output.logits[0].float()
        targets, done = ids[0, done : done + len(logits)].to(logits.device), done + len(logits)
        yield torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def _holder(snapshot: Snapshot, scope: Scope, text: str) -> str | None:
    """A document that has one of some excerpts from all through the text, word for word."""
    sources, count = scope.sources(snapshot), min(_EXCERPTS, 2 * len(text) // _EXCERPT_CHARACTERS + 1)
    for start in np.unique(np.linspace(0, max(0, len(text) - _EXCERPT_CHARACTERS), count, dtype=int)).tolist():
        excerpt = text[start : start + _EXCERPT_CHARACTERS]
        pairs = find_terms(excerpt)[1].hashes.tolist()
        for source in sources:
            # The words at the ends may be cut.
            rarest = min(map(source.occurrences, pairs[1:-1] or pairs), key=len, default=np.empty(0, int))
            for address in rarest[:_PLACES_TRIED].tolist():
                record, open_files, _ = scope.near(snapshot, address)
                files = open_files()
                place, end = int(files.starts[address - record.address]), int(files.starts[-1])
                around = files.text(max(0, place - 2 * len(excerpt)), min(end, place + 2 * len(excerpt)))
                if " ".join(excerpt.split()) in " ".join(around.split()):
                    return record.id
    return None
