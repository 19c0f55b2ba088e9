"""The index that scores every key."""

from retro_mem.indexers.base import Index
from retro_mem.kernels.jit import Array


class ExactIndex(Index):
    """Never misses a neighbor, and takes time in proportion to its size."""

    kind = "exact"

    def _search(self, queries: Array, k: int, rows: Array | None) -> tuple[Array, Array]:
        return self._scan(queries, k, rows)
