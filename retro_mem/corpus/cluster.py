"""Has the workers of a Ray cluster run the model. Their shards come back through Ray's object store, in order."""

import io
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from retro_mem.errors import InvalidInput, RetroMemError, needs_extra
from retro_mem.lm.engine import Engine
from retro_mem.lm.loading import load
from retro_mem.lm.reading import Job, Reader, in_runs, read_here
from retro_mem.progress import Advance
from retro_mem.storage.documents import PART_TOKENS
from retro_mem.storage.draft import Shard
from retro_mem.storage.manifest import Manifest

_THREADS = 4  # for a worker with no GPU
_GPU_TASK_PARTS = 16


@contextmanager
def cluster_reader(address: str, dtype: Any, window: int | None) -> Iterator[Reader]:
    """It starts no cluster. A connection that the process has already is used, and left open."""
    with needs_extra("--ray", "ray"):
        import ray
    if address in ("", "local"):
        raise InvalidInput("Name a cluster that is running. On one of its machines, the address is auto.")
    connected = ray.is_initialized()
    if not connected:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise RetroMemError(f"Cannot reach a Ray cluster at {address}: {' '.join(str(error).split())}") from error
    try:
        yield partial(_read_on_cluster, dtype=dtype, window=window)
    finally:
        if not connected:
            ray.shutdown()


def _read_on_cluster(
    engine: Engine, manifest: Manifest, jobs: Iterable[Job], advance: Advance, dtype: Any, window: int | None
) -> Iterator[Shard]:
    """A task may run twice, as after a worker's death. It writes nowhere, so that does no harm."""
    import pyarrow
    import ray

    resources = ray.cluster_resources()
    gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 1))
    threads = 1 if gpus else min(_THREADS, max(1, cpus // 2))
    runs = list(in_runs(jobs, lambda job: job.tokens, PART_TOKENS * (_GPU_TASK_PARTS if gpus else 1)))
    if not runs:
        return
    context = ray.data.DataContext.get_current().copy()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    context.actor_task_retry_on_errors, context.print_on_execution_start = False, False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    with ray.data.DataContext.current(context):
        tasks = ray.data.from_arrow([pyarrow.Table.from_pylist([_fields(job) for job in run]) for run in runs])
        shards = tasks.map_batches(
            _Worker,
            fn_constructor_args=(manifest, engine.record.name, dtype, window, threads),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(len(runs), gpus or cpus // threads)),
            num_cpus=threads,
            num_gpus=int(gpus > 0),
        )
    try:
        for table in shards.iter_batches(batch_size=None, batch_format="pyarrow"):
            for keys, cache in zip(table["keys"], table["cache"], strict=True):
                shard = Shard(_unpacked(keys), _unpacked(cache) if cache.is_valid else None)
                advance(len(shard.keys))
                yield shard
    except ray.exceptions.RayError as error:
        raise RetroMemError(f"A worker failed: {str(error).strip().splitlines()[-1]}") from error


class _Worker:
    def __init__(self, manifest: Manifest, model: str, dtype: Any, window: int | None, threads: int) -> None:
        torch.set_num_threads(threads)
        self._manifest = manifest
        self._engine = Engine(load(model, None, manifest.model.revision, None, dtype), window)
        self._engine.require_same(manifest.model, "The store")

    def __call__(self, table: Any) -> Any:
        import pyarrow

        jobs = [Job(np.frombuffer(row["ids"], "<u4"), row["context"], row["cached"]) for row in table.to_pylist()]
        shards = list(read_here(self._engine, self._manifest, jobs, lambda _: None))
        columns = {name: [_packed(getattr(shard, name)) for shard in shards] for name in ("keys", "cache")}
        return pyarrow.table({name: pyarrow.array(cells, pyarrow.large_binary()) for name, cells in columns.items()})


def _fields(job: Job) -> dict[str, Any]:
    return {"ids": job.ids.astype("<u4").tobytes(), "context": job.context, "cached": job.cached}


def _packed(array: Any) -> bytes | None:
    if array is None:
        return None
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def _unpacked(cell: Any) -> Any:
    return np.load(io.BytesIO(cell.as_py()))
