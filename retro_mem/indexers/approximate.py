"""What every approximate index does for its user: it builds, rebuilds and tunes itself, and fills all k places."""

import math
from abc import abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from retro_mem.indexers.base import Index
from retro_mem.indexers.tuning import EXACT, Effort, Target, assured, cheapest_effort, recalls
from retro_mem.kernels.codes import square_distances
from retro_mem.kernels.jit import Array, in_parallel
from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.table import Table

SAMPLE_KEYS = 16_384  # up to this size, an index is built again each time that it doubles
UNTUNED_SIZE = 4096  # up to this size, every search is as wide as can be
_WARY_SCAN = 24  # times the square root of the size: the fewest keys scanned for queries that nothing was tuned on
_OWN_QUERIES, _OWN_K, _OWN_RECALL = 256, 32, 0.96


@dataclass
class _Since:
    """What has happened since the last build and the last tuning. Energy is squared distance from the centre."""

    built_keys: int = 0
    built_energy: float = 0.0
    added_keys: int = 0
    added_energy: float = 0.0
    tuned_keys: int = 0
    changed_keys: int = 0


class ApproximateIndex(Index):
    """A rebuild or a tuning reads every key, but comes only after a change in proportion, or of the keys' scale."""

    def __init__(self, dim: int, metric: str) -> None:
        super().__init__(dim, metric)
        self._since = _Since()
        self._effort: Effort | None = None
        self._efforts: dict[int, Effort] = {}  # by k
        self._centre = np.zeros(dim, np.float32)

    @property
    @abstractmethod
    def _widest(self) -> int:
        """The beam that searches everything. 0 until something is built."""

    @abstractmethod
    def _build(self, rows: Array) -> None:
        """Starts afresh from the live rows, which are shuffled. It may build nothing if there are too few."""

    @abstractmethod
    def _insert(self, rows: Array) -> None: ...

    @abstractmethod
    def _delete(self, rows: Array) -> None: ...

    @abstractmethod
    def _find(
        self, queries: Array, k: int, effort: Effort, allowed: Array | None, exact: bool = False
    ) -> tuple[Array, Array]:
        """Scores and ids, perhaps fewer than k. `allowed` flags rows. `exact` scores equal a scan's to the last bit."""

    @abstractmethod
    def _keys_scanned(self, beam: int) -> float: ...

    def _cost(self, effort: Effort, k: int) -> float:
        """In bytes read. Scattered reads count double."""
        return self._keys_scanned(effort.beam) * self._code_bytes + 2 * effort.rescored * k * (4 * self.dim + 64)

    @property
    def _code_bytes(self) -> int:
        return self.dim

    def _search(self, queries: Array, k: int, rows: Array | None) -> tuple[Array, Array]:
        effort, allowed = self._efforts.get(k) or self._usual_effort(k), None
        if effort is None:
            return self._scan(queries, k, rows)
        if rows is not None:
            # The keys that pass may be far from the query, and lie as deep as the best k / share of all keys.
            effort = self._effort_for(k, wary=True)
            effort = replace(effort, beam=min(self._widest, effort.beam * len(self._log) // max(1, len(rows))))
            if len(rows) <= max(UNTUNED_SIZE, self._keys_scanned(effort.beam) / 4):
                return self._scan(queries, k, rows)
            allowed = np.zeros(len(self._log.ids), np.bool_)
            allowed[rows] = True
        scores, ids = self._find(queries, k, effort, allowed)
        if -1 in ids[:, -1].tolist():  # as a list, since NumPy's fixed cost would show in a lone query's time
            short = ids[:, min(k, len(self._log) if rows is None else len(rows)) - 1] < 0
            if short.any():
                scores[short], ids[short] = self._scan(queries[short], k, rows)
        return scores, ids

    def _usual_effort(self, k: int) -> Effort | None:
        """None if every key is to be scored."""
        if self._widest and self._effort != EXACT and k not in self._efforts:
            self._efforts[k] = self._effort_for(k, wary=self._target is None)
        return self._efforts.get(k)

    def _effort_for(self, k: int, wary: bool) -> Effort:
        if self._effort is None:
            return Effort(self._widest, max(4, _OWN_K / k))
        # Until the next tuning, the beam grows with the keys. A power law stands in for another k.
        more = k / (self._target.k if self._target else _OWN_K)
        beam = self._effort.beam * max(1, len(self._log) / self._since.tuned_keys) * max(1, more) ** 0.7
        rescored = self._effort.rescored / math.sqrt(min(1, more))
        if wary:
            beam, rescored = max(beam, _WARY_SCAN * math.sqrt(len(self._log)) / self._keys_scanned(1)), max(rescored, 2)
        return Effort(min(self._widest, round(beam)), rescored)

    def _update(self, added: Array, removed: Array) -> None:
        since = self._since
        since.added_keys += len(added)
        since.added_energy += self._energy(added)
        since.changed_keys += len(added) + len(removed)
        doubled = len(added) > len(self._log) // 2 or 2 * since.built_keys <= min(len(self._log), SAMPLE_KEYS)
        # Keys much larger than those before them would hide in clusters that were made for the small ones.
        rescaled = since.added_energy * since.built_keys > since.built_energy * (
            since.built_keys + 2 * since.added_keys
        )
        if doubled or rescaled or not self._widest:
            self._rebuild()
            return
        self._efforts.clear()
        if len(removed):
            self._delete(removed)
        if len(added):
            self._insert(added)
        if self._effort is None or 2 * since.changed_keys > since.tuned_keys:
            self._retune()

    def _rebuild(self) -> float:
        rows = self._log.live_rows()
        np.random.default_rng(0).shuffle(rows)
        if len(rows):
            self._centre = self._log.keys.data[rows[:SAMPLE_KEYS]].mean(0, dtype=np.float64).astype(np.float32)
        self._build(rows)
        self._since = _Since(len(rows), self._energy(np.sort(rows)) if self._widest else 0.0)
        return self._retune()

    def _energy(self, rows: Array) -> float:
        keys, each = self._log.keys.data, np.empty(len(rows), np.float32)
        in_parallel(lambda a, b: square_distances(keys, rows[a:b], self._centre, each[a:b]), len(rows), least=4096)
        return float(each.sum(dtype=np.float64))

    def _retune(self) -> float:
        """Picks the cheapest effort that meets the target, or else exact search. Returns the recall reached."""
        guess, self._effort = self._effort if self._effort and self._effort.beam else Effort(32, 2), None
        self._efforts.clear()
        if len(self._log) <= UNTUNED_SIZE or not self._widest:
            return 1.0
        target = self._target or self._own_target()
        truth, _ = self._scan(target.queries, target.k, None)

        def measure(effort: Effort) -> Array:
            return recalls(self._find(target.queries, target.k, effort, None, exact=True)[0], truth)

        found = cheapest_effort(
            lambda effort: assured(measure(effort)) >= target.recall,
            lambda effort: self._cost(effort, target.k),
            guess,
            self._widest,
        )
        if found is None and self._give_up_shortcuts():
            return self._rebuild()
        self._effort = found or EXACT
        self._since.tuned_keys, self._since.changed_keys = len(self._log), 0
        return float(measure(found or Effort(self._widest, 4)).mean())

    @property
    def _fell_short(self) -> bool:
        return self._effort == EXACT

    def _give_up_shortcuts(self) -> bool:
        """Whether another build could reach a recall that this one cannot."""
        return False

    def _own_target(self) -> Target:
        """Keys stand in for queries, with a higher target to make up for being easier."""
        random, rows = np.random.default_rng(0), self._log.live_rows()
        newest = rows[-max(_OWN_QUERIES, len(rows) // 64) :]  # they may be unlike the rest
        sample = np.concatenate([random.choice(part, _OWN_QUERIES // 2) for part in (rows, newest)])
        return Target(self._log.keys.data[sample], _OWN_K, _OWN_RECALL)

    def _save(self, table: Table, folder: ArrayFolder) -> dict[str, Any]:
        table.put_large("centre", self._centre.tobytes())
        return {"since": asdict(self._since), "effort": self._effort and asdict(self._effort)}

    def _open(self, table: Table, state: dict[str, Any]) -> None:
        self._centre = np.frombuffer(table.get_large("centre"), np.float32)
        self._since, self._effort = _Since(**state["since"]), state["effort"] and Effort(**state["effort"])
        self._efforts.clear()
