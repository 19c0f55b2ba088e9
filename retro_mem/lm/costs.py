"""What reading will cost, which is said, or refused, before it starts."""

import logging
import shutil
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retro_mem.errors import NoSpace
from retro_mem.lm.engine import Engine
from retro_mem.lm.reading import READ_TOKENS, Job, batch_rows, read_here, retrieval_depth
from retro_mem.storage.documents import part_bytes, parts_within
from retro_mem.store import Store
from retro_mem.units import format_duration, format_size

LONG_JOB_TOKENS = 8192
_TEXT_BYTES_A_TOKEN = 80  # the text, token ids, offsets and postings
_DOCUMENT_BYTES = 16_384
_SPARE_BYTES = 50_000_000

_log = logging.getLogger("retro_mem")


def plan_cache(channels: int, lengths: Sequence[int], budget_bytes: int) -> list[range]:
    """The cache files to write for each document: those that the later ones will not push out again."""
    plan = []
    for tokens in reversed(lengths):
        plan.append(parts_within(tokens, channels, budget_bytes))
        budget_bytes = -1 if plan[-1].start else budget_bytes - _cache_bytes(channels, tokens, plan[-1])
    return plan[::-1]


def require_space(store: Store, lengths: Sequence[int], plan: Sequence[range], held_bytes: int = 0) -> int:
    """Returns the most that the job needs while it runs, beyond what an interrupted run holds already."""
    manifest, tokens = store.manifest, sum(lengths)
    cache_bytes = sum(_cache_bytes(manifest.model.channels, *one) for one in zip(lengths, plan, strict=True))
    # A key lies in the draft and in the log as floats, and in a page as bytes; pages and files have room to spare.
    key_bytes = len(manifest.profile.key_heads) * (11 * manifest.model.head_dim + 48) + 11 * manifest.key_dim
    least_bytes = tokens * (key_bytes + _TEXT_BYTES_A_TOKEN) + len(lengths) * _DOCUMENT_BYTES
    if (needed_bytes := max(0, least_bytes + cache_bytes - held_bytes)) > _free_bytes(store):
        store.sweep()
    if needed_bytes > (free_bytes := _free_bytes(store)):
        raise NoSpace(
            f"{tokens:,} tokens need about {format_size(least_bytes + cache_bytes)}, and {store.path} has "
            f"{format_size(free_bytes)} free. --cache-size (cache_bytes= in Python) shrinks that, down to "
            f"{format_size(least_bytes)} at --cache-size 0; so does a smaller --model for a new store."
        )
    return needed_bytes


def announce(engine: Engine, store: Store, jobs: Sequence[Job], disk_bytes: int) -> None:
    manifest, tokens = store.manifest, sum(job.tokens for job in jobs)
    if tokens >= LONG_JOB_TOKENS and _log.isEnabledFor(logging.INFO):
        share = 1 if manifest.key_dim else retrieval_depth(manifest) / max(1, manifest.model.layers)
        work = sum(len(job.ids) * (1 if job.cached else share) for job in jobs)
        _log.info(
            "Reading %s tokens will take about %s and up to %s of disk.",
            f"{tokens:,}",
            format_duration(work * _seconds_a_token(engine, store, jobs[0].ids)),
            format_size(disk_bytes),
        )


def _seconds_a_token(engine: Engine, store: Store, ids: NDArray[Any]) -> float:
    """Of one batch, after a small one that pays for warming up."""
    for rows, tokens in (1, 2), (batch_rows(engine), READ_TOKENS):
        start = time.perf_counter()
        list(read_here(engine, store.manifest, [Job(np.resize(ids, tokens), 0, True)] * rows, lambda _: None))
    return (time.perf_counter() - start) / (rows * tokens)


def _free_bytes(store: Store) -> int:
    return max(0, shutil.disk_usage(store.path).free - _SPARE_BYTES)


def _cache_bytes(channels: int, tokens: int, parts: range) -> int:
    return sum(part_bytes(tokens, part, channels) for part in parts)
