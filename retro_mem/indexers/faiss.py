"""Any FAISS index behind the contract. FAISS proposes candidates; the log scores them and knows which are gone."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from retro_mem.errors import InvalidInput, needs_extra
from retro_mem.indexers.approximate import UNTUNED_SIZE, ApproximateIndex
from retro_mem.indexers.scan import rank
from retro_mem.indexers.tuning import Effort
from retro_mem.kernels.jit import Array, thread_count
from retro_mem.storage.arrays import ArrayFolder, GrowingArray
from retro_mem.storage.files import damaged
from retro_mem.storage.table import Table

_POINTS_A_CENTROID = 39  # the fewest that FAISS trains on without complaint
_CODEBOOK = 256
_GPU_LIMIT = 2048  # of k and of nprobe
_KEYS_A_GRAPH_STEP = 100  # an exact scan scores about this many in the time that a graph visits one node


@contextmanager
def _faiss() -> Iterator[Any]:
    """The module, on torch's number of threads. It is imported only here, as it has crashed beside torch on macOS."""
    with needs_extra("A FAISS index", "faiss"):
        import faiss
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(thread_count())
    try:
        yield faiss
    finally:
        faiss.omp_set_num_threads(before)


class FaissIndex(ApproximateIndex):
    """`factory` is a FAISS factory string. The index runs on a GPU if FAISS has one and supports it there.

    Until there are enough keys to train on, search is exact. FAISS numbers its vectors as the log does its rows.
    """

    kind = "faiss"

    def __init__(self, dim: int, metric: str = "ip", *, factory: str = "HNSW32,SQ8") -> None:
        super().__init__(dim, metric)
        self.factory = factory
        self._index: Any = None
        self._on_gpu = False
        self._snapshot: tuple[GrowingArray, int] | None = None  # the serialized index, and the rows in it
        with _faiss() as faiss:
            index = self._new(faiss)
            lists = faiss.try_extract_index_ivf(index)
            self._lists: int = lists.nlist if lists else 0
            self._needed = UNTUNED_SIZE if index.is_trained else _POINTS_A_CENTROID * max(self._lists, _CODEBOOK)
        self._knob = "nprobe" if self._lists else "efSearch" if "HNSW" in factory else None

    def _new(self, faiss: Any) -> Any:
        parts = [part for part in self.factory.split(",") if not part.startswith("IDMap")]  # the log keeps the ids
        try:
            return faiss.index_factory(self.dim, ",".join(parts), self._faiss_metric(faiss))
        except RuntimeError as error:
            reason = str(error).strip().rsplit(": ", 1)[-1]
            raise InvalidInput(f"FAISS cannot make {self.factory!r} for {self.dim} dimensions: {reason}.") from error

    def _faiss_metric(self, faiss: Any) -> Any:
        return faiss.METRIC_INNER_PRODUCT if self.metric == "ip" else faiss.METRIC_L2

    @property
    def _widest(self) -> int:
        if self._index is None:
            return 0
        widest = self._lists or (min(2048, 128 + len(self._log) // _KEYS_A_GRAPH_STEP) if self._knob else 1)
        return min(widest, _GPU_LIMIT) if self._on_gpu else widest

    def _keys_scanned(self, beam: int) -> float:
        return _KEYS_A_GRAPH_STEP * beam if self._knob == "efSearch" else len(self._log) * beam / self._widest

    def _build(self, rows: Array) -> None:
        self._index, self._snapshot = None, None
        if len(rows) < self._needed:
            return
        with _faiss() as faiss:
            self._use(faiss, self._new(faiss))
            if not self._index.is_trained:
                self._index.train(self._log.keys.data[rows[: 2 * self._needed]] - self._centre)
        self._add_new_rows()

    def _use(self, faiss: Any, index: Any) -> None:
        self._index, self._on_gpu = index, False
        if faiss.get_num_gpus():
            with suppress(RuntimeError):  # this kind of index has no GPU form
                self._index = faiss.index_cpu_to_all_gpus(index, ngpu=1)
                self._on_gpu = True

    def _add_new_rows(self) -> None:
        with _faiss():
            # Graphs that are built in one go take all their keys at once.
            pieces = self._log.chunks if self._knob or self._index.ntotal else lambda rows: [rows]
            for rows in pieces(np.arange(self._index.ntotal, len(self._log.ids))):
                self._index.add(self._log.keys.data[rows] - self._centre)

    def _insert(self, rows: Array) -> None:
        with suppress(RuntimeError):
            self._add_new_rows()
        if self._index.ntotal != len(self._log.ids):  # some graphs refuse a second add, and some ignore it
            self._rebuild()

    def _delete(self, rows: Array) -> None:
        """Few FAISS indexes can remove. The rows stay until the log is compacted, and `_find` passes over them."""

    def _find(
        self, queries: Array, k: int, effort: Effort, allowed: Array | None, exact: bool = False
    ) -> tuple[Array, Array]:
        allowed = self._log.alive if allowed is None else allowed
        share = (len(self._log) if allowed is self._log.alive else np.count_nonzero(allowed)) / len(allowed)
        most = _GPU_LIMIT if self._on_gpu else self._widest if self._knob == "efSearch" else len(allowed)
        fetched = min(int(max(k + 4, k * effort.rescored) / share), most)  # the caller makes up for too few
        with _faiss() as faiss:
            if self._knob:
                space = faiss.GpuParameterSpace() if self._on_gpu else faiss.ParameterSpace()
                space.set_index_parameter(
                    self._index, self._knob, effort.beam if self._lists else max(effort.beam, fetched)
                )
            _, rows = self._index.search(queries if self.metric == "ip" else queries - self._centre, fetched)
        return rank(self._log, queries, np.where(allowed[rows], rows, -1).astype(np.int32), k, self.metric == "l2")

    def _tune(self) -> float:
        return self._retune()

    def _options(self) -> dict[str, Any]:
        return {"factory": self.factory}

    def _save(self, table: Table, folder: ArrayFolder) -> dict[str, Any]:
        state = super()._save(table, folder)
        if self._index is not None:
            # FAISS writes an index whole, so that waits until it has grown by an eighth. Opening adds the rest.
            grown = self._snapshot is None or self._index.ntotal - self._snapshot[1] > self._snapshot[1] // 8
            if self._snapshot is None or grown or (not self._knob and self._index.ntotal > self._snapshot[1]):
                self._snapshot = self._folder.new("faiss", np.uint8), self._index.ntotal
                with _faiss() as faiss:
                    index = faiss.index_gpu_to_cpu(self._index) if self._on_gpu else self._index
                    self._snapshot[0].append(faiss.serialize_index(index))
            state["snapshot"] = folder.save("faiss", self._snapshot[0])
        return state

    def _open(self, table: Table, state: dict[str, Any]) -> None:
        super()._open(table, state)
        self._index, self._snapshot = None, None
        if "snapshot" in state:
            serialized = self._folder.open(state["snapshot"], np.uint8)
            if not serialized.is_intact():  # FAISS trusts what it reads
                raise damaged(serialized.path)
            with _faiss() as faiss:
                self._use(faiss, faiss.deserialize_index(serialized.data))
            self._snapshot = serialized, self._index.ntotal
            self._add_new_rows()
