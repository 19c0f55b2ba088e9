"""Takes texts into a store. The model reads only what neither an old version nor an interrupted run has to offer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from retro_mem.errors import InvalidInput, StoreError
from retro_mem.indexers.tree.index import load_kernels
from retro_mem.lm.calibration import sample_queries
from retro_mem.lm.costs import LONG_JOB_TOKENS, announce, plan_cache, require_space
from retro_mem.lm.engine import Engine
from retro_mem.lm.reading import Job, Reader, batch_rows, in_runs, read_here
from retro_mem.progress import Advance, progress_bar
from retro_mem.storage.documents import DATA, INDEXED_ROLES, PART_TOKENS, Record, parts_of
from retro_mem.storage.draft import Draft, SavedDraft, Shard
from retro_mem.storage.files import folder_bytes
from retro_mem.storage.quantized import BLOCK_TOKENS
from retro_mem.store import Added, Entry, Snapshot, Store, digest


def entry_of(engine: Engine, id: str, text: str, **fields: Any) -> Entry:
    tokens = engine.encoder.tokens(text)
    if not len(tokens.ids):
        what = "The message" if fields.get("role") else id
        raise InvalidInput(f"{what} has no text that this model's tokenizer keeps.")
    return Entry(id, text, tokens.ids, tokens.starts, **fields)


def added_of(record: Record, replaced: bool) -> Added:
    return Added(record.id, record.tokens, "replaced" if replaced else "added")


@dataclass
class _Plan:
    """For an entry whose first `reused` tokens are as in `old`. `jobs` are by part."""

    entry: Entry
    cached: range
    draft: Draft
    old: Record | None
    reused: int
    jobs: dict[int, Job] = field(default_factory=dict)

    @property
    def parts(self) -> range:
        return parts_of(len(self.entry.tokens) * (self.entry.role in INDEXED_ROLES))

    def job(self, part: int, start: int) -> Job:
        """For the tokens of a part from `start` on, which may be none."""
        stop = min(len(self.entry.tokens), (part + 1) * PART_TOKENS)
        return Job.of(self.entry.tokens, min(stop, max(start, part * PART_TOKENS)), stop, part in self.cached)


def add_entries(
    engine: Engine,
    store: Store,
    entries: Sequence[Entry],
    cache_bytes: int | None = None,
    progress: bool = False,
    before_reading: Callable[[], None] = lambda: None,
    read: Reader = read_here,
) -> Iterator[tuple[Record, bool]]:
    """Yields each one's record once it is durable, and whether it replaced another. Short ones share a commit.

    `before_reading` is called if the job is accepted.
    """
    lengths = [len(entry.tokens) for entry in entries]
    budget_bytes = store.totals().cache_budget_bytes if cache_bytes is None else cache_bytes
    # Keys that could never be spliced back are not worth keeping.
    cached = plan_cache(engine.record.channels, lengths, budget_bytes if engine.bridge.splices else -1)
    plans = [_plan(store, entry, parts) for entry, parts in zip(entries, cached, strict=True)]
    jobs = [job for plan in plans for job in plan.jobs.values()]
    held_bytes = sum(folder_bytes(plan.draft.folder) for plan in plans if isinstance(plan.draft, SavedDraft))
    tokens = sum(job.tokens for job in jobs)
    disk_bytes = require_space(store, lengths, cached, held_bytes)
    if read is read_here:
        announce(engine, store, jobs, disk_bytes)
    before_reading()
    if tokens >= LONG_JOB_TOKENS:
        load_kernels()

    store.make_folders()
    with progress_bar("Reading", tokens, progress) as advance, ExitStack() as reading:
        shards = reading.enter_context(closing(read(engine, store.manifest, jobs, advance)))  # type: ignore[type-var]
        for run in in_runs(plans, lambda plan: len(plan.entry.tokens), batch_rows(engine) * PART_TOKENS):
            with ExitStack() as stack:
                for plan in run:
                    if isinstance(plan.draft, SavedDraft):
                        stack.enter_context(store.drafts.writing(plan.draft))
                    _fill(engine, store, plan, shards, advance)
                drafts = [(plan.entry, plan.draft) for plan in run]
                added = store.publish(drafts, cache_bytes, lambda: sample_queries(engine, store.manifest.profile))
            for plan in run:
                plan.draft = Draft()  # frees the shards
            yield from added


def _plan(store: Store, entry: Entry, cached: range) -> _Plan:
    old, reused = store.read(lambda snapshot: _old_version(snapshot, entry))
    draft = Draft()
    if len(entry.tokens) > PART_TOKENS:
        version = repr((digest(entry.text), store.manifest.model.fingerprint, store.manifest.profile))
        draft = store.drafts.find(entry.id, version)
    plan = _Plan(entry, cached, draft, old, reused)
    plan.jobs = {part: job for part in plan.parts if (job := plan.job(part, reused)).tokens and not draft.has(part)}
    return plan


def _old_version(store: Snapshot, entry: Entry) -> tuple[Record | None, int]:
    """With the tokens of its whole blocks before the first difference. Its last token has no kNN-LM key to reuse."""
    old = store.contents.by_id(entry.id)
    if old is None or old.tokens <= BLOCK_TOKENS or not store.is_intact(old, DATA):
        return None, 0
    count = min(old.tokens - 1, len(entry.tokens))
    same = int(np.append(store.open(old).tokens[:count] != entry.tokens[:count], True).argmax())
    return old, same - same % BLOCK_TOKENS


def _fill(engine: Engine, store: Store, plan: _Plan, shards: Iterator[Shard], advance: Advance) -> None:
    for part in plan.parts:
        fresh, reused = next(shards) if part in plan.jobs else None, plan.reused - part * PART_TOKENS
        if fresh is None and plan.draft.has(part):
            continue
        shard = fresh
        if reused > 0:
            old = _old_shard(store, plan, part)
            shard = old and (old.first(min(reused, PART_TOKENS)) + fresh if fresh else old.first(reused))
        if shard is None or len(shard.keys) != plan.job(part, 0).tokens:  # another writer took what was counted on
            (shard,) = read_here(engine, store.manifest, [plan.job(part, 0)], advance)
        plan.draft.put(part, shard)


def _old_shard(store: Store, plan: _Plan, part: int) -> Shard | None:
    old = plan.old
    try:
        return None if old is None else store.read(lambda snapshot: snapshot.shard(old, part, part in plan.cached))
    except StoreError:
        return None
