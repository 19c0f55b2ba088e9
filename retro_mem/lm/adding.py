"""Takes documents into a store: skips the unchanged, checks that the rest fit, then reads and commits each."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from retro_mem.errors import InvalidInput, NoSpace
from retro_mem.indexers.tree.index import load_kernels
from retro_mem.lm.calibration import sample_queries
from retro_mem.lm.engine import Engine
from retro_mem.lm.reading import Estimate, estimate, plan_cache, read_document, seconds_a_token
from retro_mem.lm.tokens import Tokens
from retro_mem.progress import Advance, progress_bar
from retro_mem.storage.documents import INDEXED_ROLES, Record
from retro_mem.store import Entry, Store, digest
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
    store.require_kind(id, conversation=False)
    record = store.record(id)
    return Added(id, record.tokens, "unchanged") if record and record.digest == digest(text) else None


def add_texts(
    engine: Engine,
    store: Store,
    texts: Mapping[str, str],
    cache_bytes: int | None,
    progress: bool,
    before_reading: Callable[[], None],
) -> Iterator[Added]:
    """Yields each document once it is durable. `before_reading` is called if the job is accepted."""
    tokenized = {id: engine.encoder.tokens(text) for id, text in texts.items()}
    for id, tokens in tokenized.items():
        if not len(tokens.ids):
            raise InvalidInput(f"{id} has no text that this model's tokenizer keeps.")
    lengths = [len(tokens.ids) for tokens in tokenized.values()]
    budget_bytes = store.totals().cache_budget_bytes if cache_bytes is None else cache_bytes
    plan = plan_cache(engine, lengths, budget_bytes)
    store.sweep()
    _check(engine, store, estimate(store.manifest, lengths, plan), max(tokenized.values(), key=lambda t: len(t.ids)))
    before_reading()

    if sum(lengths) >= _LONG_JOB_TOKENS:
        load_kernels()

    with progress_bar("Reading", sum(lengths), progress) as advance:
        for (id, tokens), parts in zip(tokenized.items(), plan, strict=True):
            entry = Entry(id, texts[id], tokens.ids, tokens.starts)
            _, replaced = commit(engine, store, entry, parts, cache_bytes, advance)
            yield Added(id, len(tokens.ids), "replaced" if replaced else "added")


def commit(
    engine: Engine, store: Store, entry: Entry, parts: range, cache_bytes: int | None, advance: Advance
) -> tuple[Record, bool]:
    """Reads a document or a turn into the store. Returns its record, and whether it replaced another."""
    with store.draft(len(entry.tokens), parts) as draft:
        if entry.role in INDEXED_ROLES:
            projection = None if entry.role else projection_of(engine, store)
            read_document(engine, store.manifest, projection, entry.tokens, draft, advance)
        return store.publish(draft, entry, cache_bytes, lambda: sample_queries(engine, store.manifest.profile))


def projection_of(engine: Engine, store: Store) -> torch.Tensor | None:
    return None if store.projection is None else torch.from_numpy(store.projection).to(engine.bridge.device)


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
