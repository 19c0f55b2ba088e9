"""Reads a document through the model, and says beforehand what that will cost."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from retro_mem.lm.engine import Engine, row
from retro_mem.lm.projection import project
from retro_mem.lm.stream import Flush, Flushed
from retro_mem.progress import Advance
from retro_mem.storage.documents import part_bytes, parts_within
from retro_mem.storage.draft import Draft
from retro_mem.storage.manifest import Manifest

# A short reading window keeps attention a small share of the cost.
READ_TOKENS = 512
KEPT_TOKENS = 128

_TEXT_BYTES_A_TOKEN = 80  # the text, token ids, offsets and postings
_DOCUMENT_BYTES = 8192
_TIMED_TOKENS = 256


@dataclass(frozen=True)
class Estimate:
    """`disk_bytes` is the most that the job needs while it runs, and `cache_bytes` the part that a budget can cut."""

    tokens: int
    disk_bytes: int
    cache_bytes: int
    full_depth_tokens: float
    """The work, in tokens that pass through every layer."""


def stream_through(
    engine: Engine, ids: NDArray[Any], span: range, depth: int | None, flush: Flush, advance: Advance = lambda _: None
) -> None:
    """Flushes the tokens of `span`, read under the prefix after a few of the tokens before them."""

    def counted(flushed: Flushed) -> None:
        flush(flushed)
        advance(len(flushed.kv))

    if span:
        stream = engine.prefix.fork(size=READ_TOKENS, keep=KEPT_TOKENS, depth=depth, flush=counted)
        stream.read(row(ids[max(0, span.start - KEPT_TOKENS) : span.start]), flush=False)
        stream.read(row(ids[span.start : span.stop]))
        stream.flush()


def read_document(
    engine: Engine, manifest: Manifest, projection: Tensor | None, ids: NDArray[Any], draft: Draft, advance: Advance
) -> None:
    """Without a `projection` for kNN-LM keys, the model stops at the last layer whose keys are kept."""

    def flush(flushed: Flushed) -> None:
        keys = None if projection is None or flushed.hidden is None else project(flushed.hidden, projection)
        draft.take(flushed.kv.float().cpu().numpy(), keys)

    uncached, cached = (None, None) if projection is not None else (_retrieval_depth(manifest), manifest.model.layers)
    if projection is not None or manifest.model.layers:
        stream_through(engine, ids, range(draft.first_cached), uncached, flush, advance)
        stream_through(engine, ids, range(draft.first_cached, len(ids)), cached, flush, advance)


def plan_cache(engine: Engine, lengths: Sequence[int], budget_bytes: int) -> list[range]:
    """The cache files to write for each document: those that the later ones will not push out again.

    Keys that could never be spliced back are not worth keeping.
    """
    plan, channels = [], engine.record.channels
    budget_bytes = budget_bytes if engine.bridge.splices else -1
    for tokens in reversed(lengths):
        plan.append(parts_within(tokens, channels, budget_bytes))
        budget_bytes = -1 if plan[-1].start else budget_bytes - _cache_bytes(channels, tokens, plan[-1])
    return plan[::-1]


def estimate(manifest: Manifest, lengths: Sequence[int], plan: Sequence[range]) -> Estimate:
    model, tokens = manifest.model, sum(lengths)
    cache_bytes = sum(_cache_bytes(model.channels, length, parts) for length, parts in zip(lengths, plan, strict=True))
    # A key lies in the draft and in the log as floats, and in a page as bytes; pages and files have room to spare.
    key_bytes = len(manifest.profile.key_heads) * (11 * model.head_dim + 48) + 11 * manifest.key_dim
    disk_bytes = cache_bytes + tokens * (key_bytes + _TEXT_BYTES_A_TOKEN) + len(lengths) * _DOCUMENT_BYTES
    cached = tokens if manifest.key_dim or not model.layers else min(tokens, cache_bytes / model.channels * 64 / 68)
    work = cached + (tokens - cached) * _retrieval_depth(manifest) / max(1, model.layers)
    return Estimate(tokens, disk_bytes, cache_bytes, work)


def keys_and_values(engine: Engine, ids: NDArray[Any]) -> Tensor:
    """Those of a short text [T, layers, 2, G, D], on the CPU."""
    flushed: list[Tensor] = []
    stream_through(engine, ids, range(len(ids)), engine.bridge.layers or None, lambda part: flushed.append(part.kv))
    return torch.cat(flushed).cpu()


def seconds_a_token(engine: Engine, ids: NDArray[Any]) -> float:
    """Timed on the start of a text, after a first pass that pays for warming up."""
    keys_and_values(engine, ids[:1])
    start = time.perf_counter()
    tokens = len(keys_and_values(engine, ids[:_TIMED_TOKENS]))
    return (time.perf_counter() - start) / tokens


def _retrieval_depth(manifest: Manifest) -> int:
    return max((head.layer + 1 for head in manifest.profile.heads), default=0)


def _cache_bytes(channels: int, tokens: int, parts: range) -> int:
    return sum(part_bytes(tokens, part, channels) for part in parts)
