"""The tree as an index."""

from dataclasses import asdict
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from retro_mem.indexers.approximate import SAMPLE_KEYS, UNTUNED_SIZE, ApproximateIndex
from retro_mem.indexers.base import MAX_K, Neighbors
from retro_mem.indexers.inputs import as_count
from retro_mem.indexers.scan import empty_result
from retro_mem.indexers.tree.nodes import Nodes
from retro_mem.indexers.tree.settings import TreeSettings
from retro_mem.indexers.tree.steps import Steps
from retro_mem.indexers.tree.transform import Transform
from retro_mem.indexers.tree.upkeep import Tree
from retro_mem.indexers.tuning import Effort
from retro_mem.kernels import tree as kernels
from retro_mem.kernels.codes import REFERENCE, to_shorts
from retro_mem.kernels.jit import Array, in_parallel
from retro_mem.kernels.simd import LANES
from retro_mem.storage.arrays import ArrayFolder, GrowingArray
from retro_mem.storage.files import damaged
from retro_mem.storage.table import Table

if TYPE_CHECKING:
    from retro_mem.indexers.tree.gpu import Gpu

_OPTIMISM = 0.2  # under "ip" a node is as good as its label, plus this times its spread times the query's norm
_NO_FILTER, _NO_ORIGIN = np.empty(0, np.bool_), np.empty(0, np.float32)
_WIDE = 256  # above this many dimensions, fetching keys to score them takes most of a search, so it reads 16-bit copies


class TreeIndex(ApproximateIndex):
    """A tree of int8 labels over int8 keys, searched by beam. `settings` are the fields of `TreeSettings`."""

    kind = "tree"

    def __init__(
        self, dim: int, metric: str = "ip", *, device: Any = "cpu", device_bytes: int | None = None, **settings: Any
    ) -> None:
        super().__init__(dim, metric)
        self.settings = TreeSettings.named(settings)
        self._code_dim = self.settings.code_dim
        self._built: tuple[Tree, Transform] | None = None
        self._shorts: GrowingArray | None = None  # by row of the log
        self._short_shape = ((self.dim // 32 + 1) * 32,)  # whole cache lines, with room for the scale
        self._gpu: Gpu | None = None
        self.to(device, device_bytes)

    def to(self, device: Any, device_bytes: int | None = None) -> Self:
        """Has searches run on a device from now on, in at most `device_bytes` of its memory."""
        if device_bytes is not None:
            as_count(device_bytes, "device_bytes", 1 << 60)
        with self._lock:
            if self._gpu is not None:
                self._gpu.reset()
            if str(device) == "cpu":
                self._gpu = None
            else:
                from retro_mem.indexers.tree.gpu import Gpu, cuda_device

                self._gpu = Gpu(cuda_device(device), device_bytes, self.metric)
        return self

    def search(self, queries: Any, k: int, *, ids: Any = None) -> Neighbors:
        """With queries on its GPU, no filter and everything resident, it never waits for the host."""
        gpu = self._gpu
        if gpu is None or ids is not None or getattr(queries, "device", None) != gpu.device or not queries.numel():
            return super().search(queries, k, ids=ids)
        k = as_count(k, "k", MAX_K)

        def find(queries: Any) -> Any:
            effort = self._usual_effort(k)
            return gpu.scan(queries, k, None) if effort is None else self._find_there(queries, k, effort, None)

        found = self._reading(lambda: gpu.checked(queries, self.dim, find) if self._is_resident() else None)
        return super().search(queries, k) if found is None else Neighbors(*found)

    def _is_resident(self) -> bool:
        return bool(self._gpu and self._built and self._gpu.follow_up(self._built[0].nodes, self._log))

    def _scan(self, queries: Array, k: int, rows: Array | None) -> tuple[Array, Array]:
        if self._gpu is None or not len(queries) or not self._is_resident():
            return super()._scan(queries, k, rows)
        scores, ids = self._gpu.scan(self._gpu.send(queries), k, rows)
        return scores.cpu().numpy(), ids.cpu().numpy()

    def _find_there(self, queries: Any, k: int, effort: Effort, allowed: Array | None) -> Any:
        assert self._built is not None and self._gpu is not None
        tree, transform = self._built
        pages, table, optimism = tree.nodes.pages.data, tree.nodes.table, _OPTIMISM * (self.metric == "ip")
        widths = _widths(effort.beam, effort.rescored, k, len(table), tree.height)
        flags = None if allowed is None else (allowed, kernels.nodes_leading_to(pages, table, allowed))
        return self._gpu.find(queries, k, self._log, transform, tree.root, widths, optimism, flags)

    def leaf_sizes(self) -> Array:
        self._reading(lambda: None)
        if self._built is None:
            return np.empty(0, np.int32)
        nodes = self._built[0].nodes
        return nodes.table[nodes.at_level(0), kernels.COUNT]

    @property
    def _widest(self) -> int:
        return len(self._built[0].nodes.table) if self._built else 0

    @property
    def _code_bytes(self) -> int:
        return self._built[1].code_dim + 8 if self._built else 0

    def _keys_scanned(self, beam: int) -> float:
        return beam * self.settings.leaf_size * 0.8

    def _find(
        self, queries: Array, k: int, effort: Effort, allowed: Array | None, exact: bool = False
    ) -> tuple[Array, Array]:
        assert self._built is not None
        if self._gpu is not None and len(queries):
            self._is_resident()
            found = self._find_there(self._gpu.send(queries), k, effort, allowed)
            return found[0].cpu().numpy(), found[1].cpu().numpy()
        (tree, transform), log = self._built, self._log
        pages, table = tree.nodes.pages.data, tree.nodes.table
        widths = _widths(effort.beam, effort.rescored, k, len(table), table.item(tree.root, kernels.LEVEL))
        keys, origin = (log.keys, _NO_ORIGIN) if exact or self._shorts is None else (self._shorts, transform.centre)
        open_nodes = _NO_FILTER if allowed is None else kernels.nodes_leading_to(pages, table, allowed)
        search = partial(
            kernels.search,
            pages,
            table,
            tree.root,
            widths,
            _OPTIMISM * (self.metric == "ip"),
            transform.query_centre,
            transform.packed_queries,
            keys.data,
            origin,
            log.ids.data,
            self.metric == "l2",
            _NO_FILTER if allowed is None else allowed,
            open_nodes,
        )
        scores, ids = empty_result(len(queries), k)
        if len(queries) == 1:  # even slicing would show in its time
            search(queries, scores, ids)
        else:
            in_parallel(lambda a, b: search(queries[a:b], scores[a:b], ids[a:b]), len(queries), 16)
        return scores, ids

    def _build(self, rows: Array) -> None:
        self._built, self._shorts = None, None
        if self._gpu is not None:
            self._gpu.reset()
        if not len(rows):
            return
        queries = self._target.queries if self._target else None
        transform = Transform.fit(self.metric, self._log.keys.data[rows[:SAMPLE_KEYS]], queries, self._code_dim)
        nodes = Nodes(transform.code_dim, self.settings.leaf_size, self._folder)
        tree = Tree(nodes, self.settings, spreads=self.metric == "ip")
        if self.dim > _WIDE:
            self._shorts = self._folder.new("shorts", np.int16, self._short_shape)
        self._built, done = (tree, transform), 0
        while done < len(rows):  # no batch outweighs the tree that routes it
            batch = rows[done : max(2 * done, UNTUNED_SIZE)]
            self._insert(batch, tidy=False)
            done += len(batch)
        tree.polish()

    def _insert(self, rows: Array, tidy: bool = True) -> None:
        assert self._built is not None
        tree, transform = self._built
        tree.steps = self._gpu or Steps()
        if self._shorts is not None:
            new = self._log.keys.data[len(self._shorts) :]
            shorts = self._shorts.extend(len(new))
            in_parallel(lambda a, b: to_shorts(new[a:b], transform.centre, shorts[a:b]), len(new), least=1024)
        height = tree.height
        for chunk in self._log.chunks(rows):
            entries = transform.entries(self._log.keys.data[chunk])
            entries[:, REFERENCE] = chunk
            tree.insert(entries, tidy)
        if tree.height > height:  # a new level is one more place to miss, so tuning is due
            self._since.changed_keys += self._since.tuned_keys

    def _delete(self, rows: Array) -> None:
        assert self._built is not None
        self._built[0].steps = self._gpu or Steps()
        self._built[0].delete(rows)

    def _tune(self) -> float:
        return self._rebuild() if self.metric == "ip" else self._retune()  # only then do queries shape the transform

    def _give_up_shortcuts(self) -> bool:
        if self._code_dim is not None or self._built is None or not self._built[1].drops_dimensions:
            return False
        self._code_dim = self.dim
        return True

    def _options(self) -> dict[str, Any]:
        return asdict(self.settings)

    def _save(self, table: Table, folder: ArrayFolder) -> dict[str, Any]:
        state = super()._save(table, folder)
        if self._built is not None:
            tree, transform = self._built
            table.put_large("transform", transform.to_bytes())
            state.update(root=tree.root, pages=tree.nodes.save(table, folder))
        if self._shorts is not None:
            state["shorts"] = folder.save("shorts", self._shorts)
        return state

    def _open(self, table: Table, state: dict[str, Any]) -> None:
        super()._open(table, state)
        self._built = None
        self._shorts = self._folder.open(state["shorts"], np.int16, self._short_shape) if "shorts" in state else None
        if "root" in state:
            transform = Transform.from_bytes(self.metric, self.dim, table.get_large("transform"))
            nodes = Nodes(transform.code_dim, self.settings.leaf_size, self._folder, state["pages"])
            nodes.load(table)
            self._built = Tree(nodes, self.settings, self.metric == "ip", state["root"]), transform

    def require_intact(self) -> None:
        super().require_intact()
        if self._built is not None and not self._built[0].nodes.is_intact():
            raise damaged(self._built[0].nodes.pages.path)
        if self._shorts is not None and not self._shorts.is_intact():
            raise damaged(self._shorts.path)

    def settle(self) -> None:
        if self._built is not None:
            self._built[0].nodes.settle()


@lru_cache(maxsize=256)
def _widths(beam: int, rescored: float, k: int, widest: int, height: int) -> Array:
    """How many entries to keep from the nodes of each level, leaves first."""
    return np.array([max(k + 4, int(k * rescored)), beam] + [max(8, beam * 3 // 4) if beam < widest else beam] * height)


@cache
def load_kernels() -> None:
    """Compiles the kernels, or loads them, so that a long job meets their cost or failure at its start."""
    TreeIndex(LANES).add(np.random.default_rng(0).standard_normal((UNTUNED_SIZE + 1, LANES)))
