"""The tree as an index: when to rebuild and retune it, and how wide to search."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from retro_mem.indexers.base import Index
from retro_mem.indexers.scan import empty_result
from retro_mem.indexers.tree.nodes import Nodes
from retro_mem.indexers.tree.transform import Transform
from retro_mem.indexers.tree.upkeep import Tree, TreeSettings
from retro_mem.indexers.tuning import MAX_SAMPLE, Target, assured, least_effort, recalls
from retro_mem.kernels import tree as kernels
from retro_mem.kernels.codes import REFERENCE
from retro_mem.kernels.jit import Array, in_parallel
from retro_mem.kernels.simd import LANES
from retro_mem.storage.arrays import ArrayFolder, GrowingArray
from retro_mem.storage.catalog import Table

_OPTIMISM = 0.2  # under "ip" a node is as good as its label, plus this times its spread times the query's norm
_SAMPLE_KEYS = 16_384  # the transform is fitted to this many, and fitted again at each doubling up to here
_SCANNED_WHOLE = 4096  # up to this many keys, every leaf is searched
_UNTUNED_QUERIES, _UNTUNED_K, _UNTUNED_RECALL = 256, 32, 0.96
_RESCORED = (1.25, 1.5, 2, 3, 4, 6, 8, 16, 64)  # candidates for exact scoring, as multiples of k
_EVERY_ROW = np.empty(0, np.bool_)


@dataclass(frozen=True)
class Effort:
    """`beam` leaves are scanned, and the best `rescored` times k keys in them get an exact score."""

    beam: int
    rescored: float


@dataclass
class _Since:
    """What has happened since the last build and the last tuning. Energy is squared distance from the centre."""

    built_keys: int = 0
    built_energy: float = 0.0
    added_keys: int = 0
    added_energy: float = 0.0
    tuned_keys: int = 0
    changed_keys: int = 0


class TreeIndex(Index):
    """A tree of int8 labels over int8 keys, searched by beam. It needs no training, and tunes itself as it changes."""

    kind = "tree"

    def __init__(self, dim: int, metric: str = "ip", **settings: Any) -> None:
        super().__init__(dim, metric)
        self.settings = TreeSettings(**settings)
        self._target: Target | None = None
        self._effort: Effort | None = None
        self._widths: dict[int, Array] = {}
        self._since = _Since()
        self._transform: Transform | None = None
        self._tree: Tree | None = None

    def _search(self, queries: Array, k: int, rows: Array | None) -> tuple[Array, Array]:
        if self._tree is None:
            return self._scan(queries, k, rows)
        if rows is None:
            if k not in self._widths:
                self._widths[k] = self._widths_for(self._effort_for(k), k)
            scores, ids = self._beam_search(queries, k, self._widths[k], _EVERY_ROW)
        else:
            effort = self._effort_for(k)
            # A filter's best keys lie as deep as the best k / share of all keys do.
            effort = replace(effort, beam=effort.beam * len(self) // max(1, len(rows)))
            if 4 * len(rows) <= effort.beam * self.settings.leaf_size:
                return self._scan(queries, k, rows)
            allowed = np.zeros(len(self._log.ids), np.bool_)
            allowed[rows] = True
            scores, ids = self._beam_search(queries, k, self._widths_for(effort, k), allowed)
        due = min(k, len(self) if rows is None else len(rows)) - 1
        if len(queries) and ids[:, due].min() < 0:
            short = ids[:, due] < 0
            scores[short], ids[short] = self._scan(queries[short], k, rows)
        return scores, ids

    def _effort_for(self, k: int) -> Effort:
        if self._effort is None:
            return Effort(len(self), 4)
        # Until the next tuning, a square-root law stands in for the growth in the keys, and in k.
        growth = max(1, len(self) / self._since.tuned_keys) * max(1, k / self._tuned_k)
        beam = max(round(self._effort.beam * math.sqrt(growth)), 8 * k // self.settings.leaf_size)
        return Effort(beam, self._effort.rescored * math.sqrt(max(1, self._tuned_k / k)))

    @property
    def _tuned_k(self) -> int:
        return self._target.k if self._target else _UNTUNED_K

    def _widths_for(self, effort: Effort, k: int) -> Array:
        """How many entries to keep from the nodes of each level, leaves first."""
        assert self._tree is not None
        beam = min(effort.beam, len(self._tree.nodes.table))
        above = max(4, beam // 2) if beam < len(self._tree.nodes.table) else beam
        return np.array([max(k + 4, int(k * effort.rescored)), beam] + [above] * self._tree.height)

    def _beam_search(self, queries: Array, k: int, widths: Array, allowed: Array) -> tuple[Array, Array]:
        tree, transform, log = self._tree, self._transform, self._log
        assert tree is not None and transform is not None
        scores, ids = empty_result(len(queries), k)
        shared = (
            *(tree.nodes.pages.data, tree.nodes.table, tree.root, widths, _OPTIMISM * (self.metric == "ip")),
            *(transform.query_centre, transform.queries, log.keys.data, log.ids.data, self.metric == "l2", allowed),
        )
        in_parallel(lambda a, b: kernels.search(*shared, queries[a:b], scores[a:b], ids[a:b]), len(queries), least=16)
        return scores, ids

    def _update(self, added: Array, removed: Array) -> None:
        since = self._since
        if self._tree is None or len(added) > len(self) // 2 or 2 * since.built_keys <= min(len(self), _SAMPLE_KEYS):
            self._rebuild()
            return
        self._widths.clear()
        if len(removed):
            self._tree.delete(removed)
        since.added_keys += len(added)
        since.added_energy += self._energy(added)
        since.changed_keys += len(added) + len(removed)
        # Keys much larger than those before them hide in clusters that were made for the small ones.
        if since.added_energy * since.built_keys > since.built_energy * (since.built_keys + 2 * since.added_keys):
            self._rebuild()
            return
        self._insert(added)
        if len(self) > _SCANNED_WHOLE and (self._effort is None or 2 * since.changed_keys > since.tuned_keys):
            self._retune()

    def _rebuild(self, whole: bool = False) -> float:  # type: ignore[override]
        self._tree, self._transform, self._effort = None, None, None
        self._widths.clear()
        if not len(self):
            return 1.0
        rows = self._log.live_rows()
        np.random.default_rng(0).shuffle(rows)  # so that the first splits see all of the data
        queries = self._target.queries if self._target else None
        code_dim = self.dim if whole else self.settings.code_dim
        self._transform = Transform.fit(self.metric, self._log.keys.data[rows[:_SAMPLE_KEYS]], queries, code_dim)
        nodes = Nodes(self._transform.code_dim, self.settings.leaf_size, self._folder)
        self._tree = Tree(nodes, self.settings, spreads=self.metric == "ip")
        done = 0
        while done < len(rows):
            batch = rows[done : max(2 * done, _SCANNED_WHOLE)]
            self._insert(batch)
            done += len(batch)
        for level in range(self._tree.height):
            self._tree.relabel(nodes.at_level(level))
            self._tree.refile(nodes.at_level(level), level)
            self._tree.relabel(nodes.at_level(level))
        self._since = _Since(len(rows), self._energy(rows))
        return self._retune() if len(self) > _SCANNED_WHOLE else 1.0

    def _insert(self, rows: Array) -> None:
        assert self._tree is not None and self._transform is not None
        for chunk in self._log.chunks(rows):
            entries = self._transform.entries(self._log.keys.data[chunk])
            entries[:, REFERENCE] = chunk
            self._tree.insert(entries)

    def _energy(self, rows: Array) -> float:
        assert self._transform is not None
        gaps = (self._log.keys.data[chunk] - self._transform.centre for chunk in self._log.chunks(rows))
        return sum(float(np.einsum("nd,nd->n", gap, gap).sum(dtype=np.float64)) for gap in gaps)

    def _tune(self, queries: Array, k: int, recall: float) -> float:
        self._target = Target(queries[np.random.default_rng(0).permutation(len(queries))[:MAX_SAMPLE]], k, recall)
        return self._rebuild() if self.metric == "ip" or len(self) <= _SCANNED_WHOLE else self._retune()

    def _retune(self) -> float:
        """Picks the cheapest effort that meets the target, or the greatest if none does. Returns its recall."""
        assert self._tree is not None and self._transform is not None
        target = self._target
        if target is None:  # keys stand in for queries, with a higher target to make up for being easier
            sample = np.random.default_rng(0).choice(self._log.live_rows(), _UNTUNED_QUERIES)
            target = Target(self._log.keys.data[sample], _UNTUNED_K, _UNTUNED_RECALL)
        truth, _ = self._scan(target.queries, target.k, None)

        def measure(effort: Effort) -> Array:
            scores, _ = self._beam_search(target.queries, target.k, self._widths_for(effort, target.k), _EVERY_ROW)
            return recalls(scores, truth)

        def bytes_read(effort: Effort) -> float:
            assert self._transform is not None
            scanned = effort.beam * self.settings.leaf_size * (self._transform.code_dim + 8)
            return scanned + effort.rescored * target.k * (4 * self.dim + 64) * 2  # scattered reads cost double

        everything = len(self._tree.nodes.table)
        best = Effort(everything, _RESCORED[-1])
        beam = least_effort(lambda beam: assured(measure(Effort(beam, 8))) >= target.recall, 2, everything)
        if beam is None and self._transform.drops_dimensions and self.settings.code_dim is None:
            return self._rebuild(whole=True)
        for rescored in _RESCORED:
            least = beam if beam is not None and rescored <= 8 else 2
            if bytes_read(Effort(least, rescored)) < bytes_read(best):
                found = least_effort(
                    lambda beam, rescored=rescored: assured(measure(Effort(beam, rescored))) >= target.recall,  # type: ignore[misc]
                    least,
                    min(everything, 4 * (beam or everything)),
                )
                best = min(best, Effort(found or everything, rescored), key=bytes_read) if found else best
        self._effort = best
        self._since.tuned_keys, self._since.changed_keys = len(self), 0
        self._widths.clear()
        return float(measure(best).mean())

    def arrays(self) -> list[GrowingArray]:
        return super().arrays() + ([self._tree.nodes.pages] if self._tree else [])

    def _options(self) -> dict[str, Any]:
        return asdict(self.settings)

    def _save(self, table: Table, folder: ArrayFolder) -> dict[str, Any]:
        state: dict[str, Any] = {"since": asdict(self._since), "effort": self._effort and asdict(self._effort)}
        if self._target is not None:
            table.put_large("queries", self._target.queries.tobytes())
            state["target"] = {"k": self._target.k, "recall": self._target.recall}
        if self._tree is not None and self._transform is not None:
            table.put_large("transform", self._transform.to_bytes())
            state.update(root=self._tree.root, pages=self._tree.nodes.save(table, folder))
        return state

    def _open(self, table: Table, state: dict[str, Any]) -> None:
        self._since, self._effort = _Since(**state["since"]), state["effort"] and Effort(**state["effort"])
        if "target" in state:
            queries = np.frombuffer(table.get_large("queries"), np.float32).reshape(-1, self.dim)
            self._target = Target(queries, **state["target"])
        if "root" in state:
            self._transform = Transform.from_bytes(self.metric, self.dim, table.get_large("transform"))
            nodes = Nodes(self._transform.code_dim, self.settings.leaf_size, self._folder, state["pages"])
            nodes.load(table)
            self._tree = Tree(nodes, self.settings, self.metric == "ip", state["root"])


@cache
def load_kernels() -> None:
    """Compiles the kernels, or loads them, so that a long job meets their cost or failure at its start."""
    TreeIndex(LANES).add(np.random.default_rng(0).standard_normal((_SCANNED_WHOLE + 1, LANES)))
