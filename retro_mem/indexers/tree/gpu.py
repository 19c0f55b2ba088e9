"""Searches a tree on a GPU. The tree itself, its upkeep and its files stay the CPU's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from retro_mem.errors import InvalidInput, needs_extra
from retro_mem.indexers.inputs import LARGEST_VALUE
from retro_mem.indexers.log import KeyLog
from retro_mem.indexers.scan import SPARE, rank
from retro_mem.indexers.tree.mirror import GROWTH, KeyMirror, NodeMirror, sent
from retro_mem.indexers.tree.nodes import Nodes
from retro_mem.indexers.tree.settings import TreeSettings
from retro_mem.indexers.tree.steps import Steps
from retro_mem.indexers.tree.transform import Transform
from retro_mem.kernels.codes import ROUTE, SEARCH
from retro_mem.kernels.jit import Array
from retro_mem.kernels.tree import LEVEL

with needs_extra("A tree on a GPU", "gpu"):
    from retro_mem.kernels import gpu as kernels

_SHARE_OF_FREE = 0.7
_SCRATCH_BYTES = 1 << 29
_LEAST_POINTS = 2048  # with fewer, the CPU has finished before a GPU has been sent them
_SCANNED_KEYS = 1 << 16

Found = tuple[Tensor, Tensor]


def cuda_device(device: Any) -> torch.device:
    try:
        if torch.device(device).type == "cuda":
            return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InvalidInput(f"Cannot use the device {str(device)!r}: {str(error).splitlines()[0]}") from error
    raise InvalidInput(f"The tree runs on the CPU or on CUDA, not on {device}. Tensors on any device may be passed.")


class Gpu(Steps):
    """Within `budget_bytes` it holds the inner nodes, then the leaves, then the keys. The rest is fetched as needed."""

    def __init__(self, device: torch.device, budget_bytes: int | None, metric: str) -> None:
        self.device, self._metric = device, metric
        free_bytes = torch.cuda.mem_get_info(device)[0] if budget_bytes is None else 0
        self._budget_bytes = int(_SHARE_OF_FREE * free_bytes) if budget_bytes is None else budget_bytes
        self.reset()

    def reset(self) -> None:
        """Drops the copies."""
        self._nodes: NodeMirror | None = None
        self._keys: KeyMirror | None = None
        self._transform: tuple[Transform, Tensor, Tensor] | None = None
        self._holds_leaves = False

    def follow_up(self, nodes: Nodes, log: KeyLog) -> bool:
        """Sends what has changed. Returns whether everything is resident."""
        page_bytes, key_bytes = len(nodes.table) * nodes.pages.data[0].nbytes, log.keys.data.nbytes + 12 * len(log.ids)
        fits, all_fit = (GROWTH * size <= self._budget_bytes for size in (page_bytes, page_bytes + key_bytes))
        if not all_fit or (self._keys is not None and self._keys.log is not log):
            self._keys = None
        self._nodes, self._holds_leaves = None if self._holds_leaves > fits else self._nodes, fits
        try:
            with self._working():
                self._mirror(nodes).refresh(leaves=fits)
                if all_fit:
                    self._keys = self._keys or KeyMirror(log, self.device)
                    self._keys.refresh()
            return all_fit
        except torch.OutOfMemoryError:  # something else has taken the room
            if not fits:
                raise
            self._budget_bytes = page_bytes + key_bytes * all_fit
        return self.follow_up(nodes, log)

    def checked(self, queries: Tensor, dim: int, search: Callable[[Tensor], Found]) -> Found:
        """Refusing a bad value would wait for the host, so such a query finds nothing instead."""
        if queries.ndim != 2 or queries.shape[1] != dim:
            raise InvalidInput(f"The queries must have shape [N, {dim}], not {list(queries.shape)}.")
        usable = ((queries := queries.detach().float()).abs() <= LARGEST_VALUE).all(1, keepdim=True)
        queries = queries.where(usable, 0)
        if self._metric == "cosine":
            queries = (queries / queries.double().norm(dim=1, keepdim=True).clamp_(min=1e-300)).float()
        scores, ids = search(queries)
        return scores.where(usable, -torch.inf), ids.where(usable, -1)

    def find(
        self,
        queries: Tensor,
        k: int,
        log: KeyLog,
        transform: Transform,
        root: int,
        widths: Array,
        optimism: float,
        flags: tuple[Array, Array] | None,
    ) -> Found:
        """After `follow_up`. `flags` are those of the allowed rows, and of the nodes that lead to any."""
        mirror = self._nodes
        assert mirror is not None
        if self._transform is None or self._transform[0] is not transform:
            self._transform = transform, self.send(transform.query_centre), self.send(transform.queries)
        (_, centre, matrix), capacity = self._transform, mirror.nodes.capacity
        allowed, open_nodes = (self.send(part).view(torch.uint8) for part in flags) if flags else (None, None)
        # Even the smallest leaves must hold k keys, since the host is not asked to make up for too few.
        widths = np.maximum(widths, int(mirror.leaf_counts.searchsorted(k)) + 1)

        def find(queries: Tensor) -> Found:
            coded = kernels.Queries.of((queries - centre) @ matrix, optimism)
            leaves = self._descend(mirror, coded, root, widths, 0, SEARCH, open_nodes)
            pages, table, leaves = (mirror.pages, mirror.table, leaves) if self._holds_leaves else mirror.fetch(leaves)
            rows = kernels.best_in_leaves(pages, table, coded, leaves, int(widths[0]), SEARCH, allowed)
            return self._rank(queries, rows, k, log)

        scored_bytes = capacity * (8 if widths[0] > kernels.MOST_KEPT else 1)
        leaf_bytes = scored_bytes if self._holds_leaves else mirror.nodes.pages.data[0].nbytes
        return self._in_batches(queries, find, int(widths[1]) * leaf_bytes)

    def scan(self, queries: Tensor, k: int, rows: Array | None) -> Found:
        """Exact search, among some rows or all. The keys must be resident."""
        mirror = self._keys
        assert mirror is not None
        live = mirror.live_rows if rows is None else self.send(rows)
        # As on the CPU, distances are taken from the data's middle. In float64, no setting of torch can round them.
        centre = mirror.keys[live[:: len(live) // 32 + 1]].double().mean(0) if self._metric == "l2" else 0

        def scan(queries: Tensor) -> Found:
            best = torch.full((len(queries), 1), -torch.inf, dtype=torch.float64, device=self.device)
            best_rows, asked = torch.full_like(best, -1, dtype=live.dtype), queries.double() - centre
            for some in live.split(_SCANNED_KEYS) if len(live) else ():
                keys = mirror.keys[some].double() - centre
                scores = asked @ keys.T - (0.5 * keys.square().sum(1) if self._metric == "l2" else 0)
                best, places = torch.cat([best, scores], dim=1).topk(min(k + SPARE, best.shape[1] + len(some)))
                best_rows = torch.cat([best_rows, some.expand(len(queries), -1)], dim=1).gather(1, places)
            return self._rank(queries, best_rows, k, mirror.log)

        return self._in_batches(queries, scan, 8 * (min(len(live), _SCANNED_KEYS) + k))

    def send(self, array: Array) -> Tensor:
        return sent(array, self.device)

    def route(self, nodes: Nodes, root: int, widths: Array, level: int, points: Array) -> Array:
        if len(points) < _LEAST_POINTS or nodes.table[root, LEVEL] <= level:
            return super().route(nodes, root, widths, level, points)
        with self._working():
            (mirror := self._mirror(nodes)).refresh(leaves=False)
            found = self._descend(mirror, kernels.Queries.of(self.send(points), 0), root, widths, level, ROUTE, None)
            return found.where(found >= 0, found[:, :1]).long().cpu().numpy()

    def follow(
        self, entries: Array, ends: Array, labels: Array, biases: Array, settings: TreeSettings, usual: float
    ) -> tuple[Array, Array, Array]:
        if len(entries) < _LEAST_POINTS:
            return super().follow(entries, ends, labels, biases, settings, usual)
        with self._working():
            moved = self.send(labels).clone(), self.send(biases).clone()
            variances = kernels.follow(
                self.send(entries), self.send(ends), *moved, settings.ema, settings.balance, usual
            )
            return moved[0].cpu().numpy(), moved[1].cpu().numpy(), variances.cpu().numpy()

    def _descend(
        self,
        mirror: NodeMirror,
        queries: kernels.Queries,
        root: int,
        widths: Array,
        level: int,
        field: int,
        flags: Tensor | None,
    ) -> Tensor:
        """The best nodes of a level for each query."""
        nodes = torch.full((len(queries.codes), 1), root, dtype=torch.int32, device=self.device)
        for above in range(len(mirror.fullest) - 1, level, -1):
            span, width = max(1, mirror.fullest[above]), int(widths[above])
            nodes = kernels.best_entries(mirror.pages, mirror.table, queries, nodes, span, width, field, flags)
        return nodes

    def _rank(self, queries: Tensor, rows: Tensor, k: int, log: KeyLog) -> Found:
        if self._keys is None:
            found = rank(
                log, queries.contiguous().cpu().numpy(), rows.contiguous().cpu().numpy(), k, self._metric == "l2"
            )
            return self.send(found[0]), self.send(found[1])
        rows = pad(rows, (0, k - rows.shape[1]), value=-1) if rows.shape[1] < k else rows
        scores, places = kernels.rescore(queries, self._keys.keys, rows, self._metric == "l2").topk(k)
        rows = rows.gather(1, places)
        return scores, self._keys.ids[rows].where(rows >= 0, -1)

    def _in_batches(self, queries: Tensor, search: Callable[[Tensor], Found], bytes_each: int) -> Found:
        with self._working():
            parts = [search(some) for some in queries.split(max(1, _SCRATCH_BYTES // bytes_each))]
        return parts[0] if len(parts) == 1 else (torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts]))

    def _mirror(self, nodes: Nodes) -> NodeMirror:
        if self._nodes is None or self._nodes.nodes is not nodes:
            self._nodes = NodeMirror(nodes, self.device)
        return self._nodes

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Triton launches on the current device. A caller's inference mode and autocast must not reach the copies."""
        current = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        try:
            with current, torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
                yield
        except BaseException:
            self.reset()  # they may be half brought up to date
            raise
