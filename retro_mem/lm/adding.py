"""Takes documents into a store: skips the unchanged, checks that the rest fit, then reads and commits each."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from retro_mem.errors import InvalidInput, NoSpace
from retro_mem.indexers.tree.index import load_kernels
from retro_mem.lm.calibration import sample_queries
from retro_mem.lm.engine import Engine
from retro_mem.lm.reading import Estimate, estimate, plan_cache, read_document, seconds_a_token
from retro_mem.lm.tokens import Tokens
from retro_mem.progress import progress_bar
from retro_mem.store import Store, digest
from retro_mem.units import format_duration, format_size

_LONG_JOB_TOKENS = 8192
_SPARE_BYTES = 50_000_000

_log = logging.getLogger("retro_mem")


@dataclass(frozen=True)
class Added:
    id: str
    tokens: int
    status: Literal["added", "replaced", "unchanged"]


def already_stored(store: Store, id: str, text: str) -> Added | None:
    record = store.record(id)
    return Added(id, record.tokens, "unchanged") if record and record.digest == digest(text) else None


def add_texts(
    engine: Engine, store: Store, texts: Mapping[str, str], cache_bytes: int | None, progress: bool
) -> Iterator[Added]:
    """Yields each document once it is durable."""
    tokenized = {id: engine.encoder.tokens(text) for id, text in texts.items()}
    for id, tokens in tokenized.items():
        if not len(tokens.ids):
            raise InvalidInput(f"{id} has no text that this model's tokenizer keeps.")
    lengths = [len(tokens.ids) for tokens in tokenized.values()]
    budget_bytes = store.totals().cache_budget_bytes if cache_bytes is None else cache_bytes
    # Keys that are tied to their positions could never be spliced back, so they are not worth keeping.
    plan = plan_cache(store.manifest, lengths, budget_bytes if engine.bridge.rotary else 0)
    _check(engine, store, estimate(store.manifest, lengths, plan), max(tokenized.values(), key=lambda t: len(t.ids)))

    if sum(lengths) >= _LONG_JOB_TOKENS:
        load_kernels()

    with progress_bar("Reading", sum(lengths), progress) as advance:
        for (id, tokens), parts in zip(tokenized.items(), plan, strict=True):
            with store.draft(len(tokens.ids), parts) as draft:
                read_document(engine, store.manifest, tokens.ids, draft, advance)
                replaced = store.publish(
                    draft,
                    id,
                    texts[id],
                    tokens.ids,
                    tokens.starts,
                    cache_bytes,
                    lambda: sample_queries(engine, store.manifest.profile),
                )
            yield Added(id, len(tokens.ids), "replaced" if replaced else "added")


def _check(engine: Engine, store: Store, cost: Estimate, longest: Tokens) -> None:
    free_bytes = max(0, shutil.disk_usage(store.path).free - _SPARE_BYTES)
    if cost.disk_bytes > free_bytes:
        least_bytes = cost.disk_bytes - cost.cache_bytes
        raise NoSpace(
            f"{cost.tokens:,} tokens need about {format_size(cost.disk_bytes)}, and {store.path} has "
            f"{format_size(free_bytes)} free. --cache-size (cache_bytes= in Python) shrinks that, down to "
            f"{format_size(least_bytes)} at --cache-size 0; so does a smaller --model for a new store."
        )
    if cost.tokens >= _LONG_JOB_TOKENS and _log.isEnabledFor(logging.INFO):
        seconds = cost.full_depth_tokens * seconds_a_token(engine, longest.ids)
        _log.info(
            "Reading %s tokens will take about %s and up to %s of disk.",
            f"{cost.tokens:,}",
            format_duration(seconds),
            format_size(cost.disk_bytes),
        )
