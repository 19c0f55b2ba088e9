"""Reads the parts of documents through the model.

Each part is read by itself, after a few of the tokens before it. So parts can share a batch or go to other machines,
and an interrupted or edited document need not be read from its start.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retro_mem.lm.engine import Engine, row
from retro_mem.lm.projection import projected, projection_of
from retro_mem.lm.stream import Flush, Flushed
from retro_mem.progress import Advance
from retro_mem.storage.documents import PART_TOKENS
from retro_mem.storage.draft import Shard
from retro_mem.storage.manifest import Manifest
from retro_mem.storage.quantized import BLOCK_TOKENS, encode_blocks, rows_for

# A short reading window keeps attention a small share of the cost.
READ_TOKENS = 512
KEPT_TOKENS = 128

_MOST_ROWS, _MOST_RECURRENT_ROWS = 128, 16  # each row gets a copy of the prefix, and of any recurrent state
_LEAST_FILLED = 0.8  # of its batch's longest row, by any other
_GPU_BATCH_TOKENS, _GPU_BATCH_BYTES = 8192, 1 << 28  # in one pass, and of the keys and values that it makes in 8 bits


@dataclass(frozen=True)
class Job:
    """Tokens to read, of which the first are context only. With `cached`, every layer's keys and values are kept."""

    ids: NDArray[Any]
    context: int
    cached: bool

    @staticmethod
    def of(ids: NDArray[Any], start: int, stop: int, cached: bool) -> "Job":
        context = min(start, KEPT_TOKENS)
        return Job(ids[start - context : stop], context, cached)

    @property
    def tokens(self) -> int:
        return len(self.ids) - self.context


Reader = Callable[[Engine, Manifest, Iterable[Job], Advance], Iterator[Shard]]
"""Gives each job's shard, in order."""


def stream_through(engine: Engine, ids: Tensor, depth: int | None, flush: Flush) -> None:
    """Flushes ids [B, T], read under the prefix."""
    stream = engine.prefix.fork(size=READ_TOKENS, keep=KEPT_TOKENS, depth=depth, flush=flush)
    stream.read(ids)
    stream.flush()


def keys_and_values(engine: Engine, ids: NDArray[Any]) -> Tensor:
    """Those of a short text [T, layers, 2, G, D], on the CPU."""
    flushed: list[Tensor] = []
    stream_through(engine, row(ids), engine.bridge.layers or None, lambda part: flushed.append(part.kv[0]))
    return torch.cat(flushed).cpu()


def retrieval_depth(manifest: Manifest) -> int:
    return max((head.layer + 1 for head in manifest.profile.heads), default=0)


def batch_rows(engine: Engine) -> int:
    """Whole parts that are read side by side. A CPU gains nothing from more than one."""
    most_tokens = min(_GPU_BATCH_TOKENS, _GPU_BATCH_BYTES // max(1, engine.record.channels))
    return 1 if engine.bridge.device.type == "cpu" else max(1, most_tokens // READ_TOKENS)


def in_runs(items: Iterable[Any], size: Callable[[Any], int], most: int) -> Iterator[list[Any]]:
    """Consecutive items whose sizes add up to `most` at most, or a larger one alone."""
    run, total = list[Any](), 0
    for item in items:
        if run and total + size(item) > most:
            yield run
            run, total = [], 0
        run.append(item)
        total += size(item)
    if run:
        yield run


def read_here(engine: Engine, manifest: Manifest, jobs: Iterable[Job], advance: Advance) -> Iterator[Shard]:
    """The `Reader` of this process. It looks ahead for jobs of like length."""
    rows, projection = batch_rows(engine), projection_of(manifest, engine.bridge.device)

    def read(run: list[Job]) -> list[Shard]:
        flushes = [_Flushes(job, manifest, engine.bridge.device) for job in run]
        for batch in _alike(
            flushes, rows * READ_TOKENS, _MOST_RECURRENT_ROWS if engine.bridge.recurrent else _MOST_ROWS
        ):
            _read_batch(engine, manifest, projection, batch, advance)
        return [one.shard() for one in flushes]

    runs = in_runs(jobs, lambda job: job.tokens, rows * PART_TOKENS)
    if rows == 1:
        yield from chain.from_iterable(map(read, runs))
        return
    with ThreadPoolExecutor(1) as thread:  # a GPU reads the next run while the host writes and indexes this one
        for this, _ in pairwise(chain((thread.submit(copy_context().run, read, run) for run in runs), [None])):
            yield from this.result() if this else ()


class _Flushes:
    """Gathers one job's shard on the host. A GPU copies to pinned memory, and nothing waits for that."""

    def __init__(self, job: Job, manifest: Manifest, device: torch.device) -> None:
        model, pinned = manifest.model, device.type == "cuda"
        self.job, self._pinned = job, pinned
        self._keys = torch.empty(job.tokens, manifest.shard_width, dtype=torch.float32, pin_memory=pinned)
        self._cache = torch.empty(
            rows_for(job.tokens) * job.cached, model.channels, dtype=torch.uint8, pin_memory=pinned
        )
        self._taken, self._left_over = -job.context, list[Tensor]()
        self._copied = torch.cuda.Event() if pinned else None

    def take(self, keys: Tensor, kv: Tensor) -> int:
        """The next keys [T, W], and keys and values [T, channels]. Returns how many were the job's own."""
        own = slice(max(0, -self._taken), max(0, self.job.tokens - self._taken))
        start, self._taken = max(0, self._taken), self._taken + len(keys)
        keys, kv = keys[own], kv[own]
        self._keys[start : start + len(keys)].copy_(keys, self._pinned)
        if self.job.cached and len(kv):
            kv = torch.cat([*self._left_over, kv]) if self._left_over else kv
            whole = len(kv) if self._taken >= self.job.tokens else len(kv) - len(kv) % BLOCK_TOKENS
            blocks, self._left_over = encode_blocks(kv[:whole]), [kv[whole:]] * (whole < len(kv))
            self._cache[rows_for(start - start % BLOCK_TOKENS) :][: len(blocks)].copy_(blocks, self._pinned)
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(keys.device))
        return len(keys)

    def shard(self) -> Shard:
        if self._copied is not None:
            self._copied.synchronize()
        return Shard(self._keys.numpy(), self._cache.numpy() if self.job.cached else None)


def _alike(flushes: list[_Flushes], most_tokens: int, most_rows: int) -> Iterator[list[_Flushes]]:
    """Batches, each with its longest job first."""
    batch: list[_Flushes] = []
    for one in sorted(flushes, key=lambda one: (one.job.cached, -len(one.job.ids))):
        if batch:
            first = batch[0].job
            fits = len(batch) < most_rows and (len(batch) + 1) * min(len(first.ids), READ_TOKENS) <= most_tokens
            if not (fits and one.job.cached == first.cached and len(one.job.ids) >= _LEAST_FILLED * len(first.ids)):
                yield batch
                batch = []
        batch.append(one)
    yield batch


def _read_batch(
    engine: Engine, manifest: Manifest, projection: Tensor | None, batch: Sequence[_Flushes], advance: Advance
) -> None:
    """Without kNN-LM keys, the model stops at the last layer whose keys are kept. Padding comes last."""
    first = batch[0].job
    if projection is None and not manifest.model.layers:
        return
    ids = np.stack([np.pad(one.job.ids, (0, len(first.ids) - len(one.job.ids)), "edge") for one in batch])

    def flush(flushed: Flushed) -> None:
        keys = [flushed.kv[:, :, layer, 0, head].float() for layer, head in manifest.profile.key_heads]
        if projection is not None and flushed.hidden is not None:
            keys.append(projected(flushed.hidden, projection))
        rows = zip(batch, torch.cat(keys, dim=2), flushed.kv.flatten(2), strict=True)
        advance(sum(one.take(own_keys, kv) for one, own_keys, kv in rows))

    depth = manifest.model.layers if first.cached else retrieval_depth(manifest)
    stream_through(engine, torch.from_numpy(ids.astype(np.int64)), depth if projection is None else None, flush)
