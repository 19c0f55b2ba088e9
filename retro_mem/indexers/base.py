"""The contract that every index keeps."""

import json
import os
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from retro_mem.errors import InvalidInput, StoreError
from retro_mem.indexers.home import Home
from retro_mem.indexers.inputs import as_count, as_ids, as_vectors, like
from retro_mem.indexers.log import KeyLog
from retro_mem.indexers.scan import scan
from retro_mem.indexers.tuning import Target, sample_size
from retro_mem.kernels.codes import unit_rows
from retro_mem.kernels.jit import Array
from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.table import Table

_T = TypeVar("_T")

METRICS = ("ip", "l2", "cosine")
MAX_DIM = 16_384
MAX_K = 1 << 20
_WAITING_ROWS = 4096
MAX_KEYS = (1 << 31) - 1


class Neighbors(NamedTuple):
    """scores and ids [Q, k], best first. Unfilled places hold -inf and -1."""

    scores: Any
    ids: Any


@dataclass(frozen=True)
class Tuning:
    """The recall that `tune` measured on the sample, and whether that meets the target."""

    recall: float
    reached: bool


class Index(ABC):
    """Keys with ids, and the search for those that score highest against a query.

    A score is the inner product ("ip"), the cosine ("cosine") or minus the squared distance ("l2"), so higher is
    always better. Scores are exact in float32, or to 14 bits of each key in a tree of over 256 dimensions; an
    approximate index may only miss a neighbor.
    NumPy or torch goes in, and the same comes out. A refused batch changes nothing.
    """

    kind: ClassVar[str]

    def __init__(self, dim: int, metric: str = "ip") -> None:
        if metric not in METRICS:
            raise InvalidInput(f"Unknown metric {metric!r}. Use one of {', '.join(METRICS)}.")
        self.dim, self.metric = as_count(dim, "dim", MAX_DIM), metric
        self._folder = ArrayFolder()
        self._log = KeyLog(self.dim, self._folder)
        self._target: Target | None = None
        self._home: Home | None = None
        self._followed: tuple[int, int, int] | None = self._log.bookmark()  # None if a change broke off
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return self._reading(lambda: len(self._log), log_only=True)

    def add(self, keys: Any, ids: Any = None) -> Any:
        """Adds keys [N, dim] and returns their ids, which count on from the highest yet unless given.

        An id that is already there gets the new key. One id twice in a batch is refused.
        """
        vectors = self._vectors(keys, "keys")
        numbers = None if ids is None else _new_ids(ids, len(vectors))
        with self._changing():
            if numbers is None:
                numbers = np.arange(len(vectors)) + self._log.next_id
            self.extend([(vectors, numbers)])
        return like(keys, numbers)

    def remove(self, ids: Any) -> int:
        """Returns how many keys were removed. Ids that are not there are ignored."""
        numbers = as_ids(ids)
        if self._home is not None and not len(self._reading(lambda: self._rows(numbers), log_only=True)):
            return 0  # without taking the folder's lock
        with self._changing():
            before = len(self._log)
            self.discard(numbers)
            return before - len(self._log)

    def get(self, ids: Any) -> Any:
        """The keys [N, dim] of some ids: of unit length under "cosine", else as they were added."""
        numbers = as_ids(ids)

        def get() -> Array:
            rows = self._log.find(numbers)
            if (rows < 0).any():
                raise KeyError(f"The index has no id {numbers[rows.argmin()]}.")
            return self._log.keys.data[rows]

        return like(ids, self._reading(get, log_only=True))

    def search(self, queries: Any, k: int, *, ids: Any = None) -> Neighbors:
        """The best k keys for each of queries [Q, dim], among `ids` if given. All k come back if k keys match."""
        vectors, k = self._vectors(queries, "queries"), as_count(k, "k", MAX_K)
        scores, found = self._reading(
            lambda: self._search(vectors, k, None if ids is None else self._rows(as_ids(ids)))
        )
        if type(queries) is not np.ndarray:
            scores, found = like(queries, scores), like(queries, found)
        return Neighbors(scores, found)

    def tune(self, queries: Any, k: int = 32, recall: float = 0.9) -> Tuning:
        """Adapts to sample queries, and from now on keeps to the fastest setting that finds `recall` of the best k.

        If even its widest search falls short, it warns, and searches exactly.
        """
        vectors, k = self._vectors(queries, "queries"), as_count(k, "k", MAX_K)
        if not 0 < recall <= 1 or not len(vectors):
            raise InvalidInput(f"tune needs queries and a recall in (0, 1], not {len(vectors)} and {recall}.")
        with self._changing():
            self._catch_up()
            sample = np.random.default_rng(0).permutation(len(vectors))[: sample_size(self.dim)]
            self._target = Target(vectors[sample], k, float(recall))
            measured, reached = self._tune(), not self._fell_short
        if not reached:
            message = (
                f"A recall of {recall} is out of this index's reach: it gets {measured:.3f}. Search will be exact."
            )
            warnings.warn(message, stacklevel=2)
        return Tuning(measured, reached)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the index to a folder, atomically. To the one that it was loaded from, it writes what has changed."""
        with self._lock:
            if self._home is not None and self._home.path == Path(path).resolve():
                self._home.save(self.commit)
                self.settle()
            else:
                source = self._home.frozen() if self._home else nullcontext()
                with source, closing(Home(Path(path), lambda _: None, create=True)) as home:
                    home.save(self.commit)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Maps a saved index, which may exceed RAM. Changes are this object's own until `save`."""
        with closing(Home(Path(path), lambda _: None)) as home:
            state = json.loads(home.state() or "{}")
        if state.get("kind") != cls.kind:
            raise StoreError(f"{path} holds {state.get('kind', 'no')} index, not {cls.kind}. Load it with that class.")
        index = cls(state["dim"], state["metric"], **state["options"])
        opened = weakref.proxy(index)  # no cycle, so that dropping the index frees the folder's lock at once
        index._home = home = Home(Path(path), lambda table: opened.restore(table, opened._home.arrays))
        weakref.finalize(index, home.close)
        home.read(lambda: None)
        return index

    def close(self) -> None:
        """Lets go of the folder of a loaded index. Unsaved changes are dropped."""
        if self._home is not None:
            self._home.close()

    # For a store, which keeps its indexes in its own folder and catalog.

    def keep_in(self, folder: ArrayFolder) -> Self:
        """Has a new index make its arrays in `folder`."""
        self._folder, self._log = folder, KeyLog(self.dim, folder)
        return self

    def extend(self, batches: Iterable[tuple[Array, Array]]) -> None:
        """Logs checked keys and ids a batch at a time. The next read or commit indexes them in one go."""
        for keys, ids in batches:
            if len(self._log.ids) + len(keys) > MAX_KEYS:
                raise InvalidInput(f"An index holds at most {MAX_KEYS:,} keys.")
            if len(keys):
                rows = self._log.find(ids)
                self._log.append(keys, ids)
                if rows.max() >= 0:
                    self._log.kill(rows[rows >= 0])

    def discard(self, ids: Array) -> None:
        """Logs a removal, which the next read or commit likewise follows."""
        rows = self._rows(ids)
        if len(rows):
            self._log.kill(rows)

    def commit(self, table: Table, folder: ArrayFolder) -> None:
        """Makes the arrays durable in `folder`, and records in `table` all that `restore` needs."""
        self._catch_up()
        state = self._identity()
        if self._target is not None:
            table.put_large("queries", self._target.queries.tobytes())
            state["target"] = {"k": self._target.k, "recall": self._target.recall}
        table.put_json(b"state", {**state, "log": self._log.save(folder), "derived": self._save(table, folder)})

    def require_intact(self) -> None:
        """Checks a restored index against its checksums."""
        self._log.require_intact()

    @property
    def target(self) -> Target | None:
        return self._target

    def settle(self) -> None:  # noqa: B027
        """Called once a commit has gone through, and before any other change."""

    def restore(self, table: Table, folder: ArrayFolder, rebuild: bool = False) -> Self:
        """Maps what was committed, or starts empty in `folder`. With `rebuild`, any back end may have committed it."""
        state = table.get_json(b"state", {})
        if state and not rebuild and any(state[name] != value for name, value in self._identity().items()):
            raise StoreError(f"{folder.path} now holds another kind of index. Load it again.")
        self._folder, self._log, self._target = folder, KeyLog(self.dim, folder, state.get("log")), None
        if "target" in state:
            queries = np.frombuffer(table.get_large("queries"), np.float32).reshape(-1, self.dim)
            self._target = Target(queries, **state["target"])
        if rebuild:
            self._log = self._log.compacted()
            self._rebuild()
        elif state:
            self._open(table, state["derived"])
        self._followed = self._log.bookmark()
        return self

    # What a back end supplies. It speaks of keys by their rows in the log.

    @abstractmethod
    def _search(self, queries: Array, k: int, rows: Array | None) -> tuple[Array, Array]: ...

    def _update(self, added: Array, removed: Array) -> None:  # noqa: B027
        """Follows a change that the log has already had."""

    def _rebuild(self) -> float:
        """Derives everything afresh from the log. Returns the recall on the target's queries."""
        return 1.0

    def _tune(self) -> float:
        """Follows a new target. Returns the recall on its queries."""
        return 1.0

    @property
    def _fell_short(self) -> bool:
        return False

    def _options(self) -> dict[str, Any]:
        return {}

    def _save(self, table: Table, folder: ArrayFolder) -> dict[str, Any]:
        return {}

    def _open(self, table: Table, state: dict[str, Any]) -> None:  # noqa: B027
        """The inverse of `_save`."""

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """A change that fails or is interrupted is taken back out of the log, and the rest is derived again."""
        with self._lock:
            if self._home is not None:
                self._home.begin_change()
            log, bookmark, target = self._log, self._log.bookmark(), self._target
            try:
                yield
                now = self._log.bookmark()
                if self._followed is None or sum(now[:2]) - sum(self._followed[:2]) >= _WAITING_ROWS:
                    self._catch_up()
            except BaseException:
                log.roll_back(bookmark)
                self._log, self._target, self._followed = log, target, None
                raise

    def _reading(self, work: Callable[[], _T], log_only: bool = False) -> _T:
        with self._lock:
            if not log_only and self._followed != self._log.bookmark():
                self._catch_up()
            return work() if self._home is None else self._home.read(work)

    def _identity(self) -> dict[str, Any]:
        return {"kind": self.kind, "dim": self.dim, "metric": self.metric, "options": self._options()}

    def _catch_up(self) -> None:
        """Has the back end follow the log. Small changes wait for the next read, since upkeep is cheaper in bulk."""
        followed, self._followed = self._followed, None
        if followed is None:
            self._rebuild()
        elif followed != self._log.bookmark():
            if self._log.mostly_dead:  # the work is then less than what was removed since the last time
                self._log = self._log.compacted()
                self._rebuild()
            else:
                self._update(*self._log.changes_since(followed))
        self._followed = self._log.bookmark()

    def _scan(self, queries: Array, k: int, rows: Array | None) -> tuple[Array, Array]:
        return scan(self._log, queries, self._log.live_rows() if rows is None else rows, k, self.metric == "l2")

    def _rows(self, ids: Array) -> Array:
        rows = np.sort(self._log.find(ids))
        return rows[np.diff(rows, prepend=-1) > 0]

    def _vectors(self, values: Any, what: str) -> Array:
        vectors = as_vectors(values, self.dim, what)
        return unit_rows(vectors) if self.metric == "cosine" else vectors


def _new_ids(ids: Any, count: int) -> Array:
    numbers = as_ids(ids)
    if len(numbers) != count:
        raise InvalidInput(f"Got {len(numbers)} ids for {count} keys.")
    wrong = np.flatnonzero((numbers < 0) | (numbers >= 1 << 62))
    if len(wrong):
        raise InvalidInput(f"Row {wrong[0]} has the id {numbers[wrong[0]]}. Ids run from 0 to 2^62 - 1.")
    order = np.argsort(numbers, kind="stable")
    repeats = order[1:][np.diff(numbers[order]) == 0]
    if len(repeats):
        raise InvalidInput(f"Row {repeats.min()} repeats the id {numbers[repeats.min()]}. Give each key its own.")
    return numbers
