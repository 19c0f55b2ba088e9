"""The linear map from keys and queries to the space in which they are coded as bytes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retro_mem.kernels.codes import ROUTE, SEARCH, encode, packed, transformed
from retro_mem.kernels.jit import Array, in_parallel
from retro_mem.kernels.simd import LANES

_QUERY_POWER = 0.15
_ALWAYS_WHOLE = 128  # no more dimensions than this are ever dropped from
_ENERGY_KEPT = 0.8
_KEYS_A_DIMENSION = 4  # fewer say too little about which directions matter
_DROPPED_WEIGHT = 0.5


@dataclass(frozen=True)
class Transform:
    """A key's point is (key - centre) @ keys, and a query's is (query - query_centre) @ queries.

    The map centres, drops the weakest directions of wide keys, and rotates at random so that every byte carries
    a like share. Points keep the order of inner products, or of distances, apart from what was dropped.
    """

    metric: str
    centre: Array
    query_centre: Array
    keys: Array
    queries: Array

    @property
    def code_dim(self) -> int:
        return int(self.keys.shape[1])

    @property
    def drops_dimensions(self) -> bool:
        return self.code_dim < len(self.keys)

    @cached_property
    def packed_keys(self) -> Array:
        return packed(self.keys)

    @cached_property
    def packed_queries(self) -> Array:
        return packed(self.queries)

    @staticmethod
    def fit(metric: str, keys: Array, queries: Array | None, code_dim: int | None) -> "Transform":
        """From a sample of keys [N, dim], and of queries if there is one. `code_dim` is chosen if None."""
        dim = keys.shape[1]
        centre = keys.mean(0, dtype=np.float64) if len(keys) else np.zeros(dim)
        forward = backward = np.eye(dim)
        if metric == "ip" and queries is not None and queries.any():
            # Stretch keys along the directions in which queries vary, so that clusters and bytes are spent there.
            # Shrinking the queries to match leaves every inner product as it was.
            strengths, axes = np.linalg.eigh(queries.T.astype(np.float64) @ queries)
            stretch = (strengths / strengths.mean() + dim / (dim + len(queries))) ** _QUERY_POWER
            forward, backward = axes * stretch, axes / stretch
        if dim > (code_dim or _ALWAYS_WHOLE) and len(keys) >= _KEYS_A_DIMENSION * dim:
            centred = keys - centre.astype(np.float32)
            centred /= max(np.abs(centred).max(), 1e-30)
            energies, axes = np.linalg.eigh(forward.T @ (centred.T @ centred) @ forward)
            enough = int(np.searchsorted(np.cumsum(energies[::-1]), _ENERGY_KEPT * energies.sum())) + 1
            axes = axes[:, ::-1][:, : _whole_tiles(code_dim or max(enough, _ALWAYS_WHOLE))]
            forward, backward = forward @ axes, backward @ axes
        kept = forward.shape[1]
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((_whole_tiles(kept), kept)))[0].T
        parts = centre, centre * (metric != "ip"), forward @ rotation, backward @ rotation
        return Transform(metric, *(np.ascontiguousarray(part, np.float32) for part in parts))

    def entries(self, keys: Array) -> Array:
        """Leaf entries for keys [N, dim], with no reference yet."""
        points = np.empty((len(keys), self.code_dim), np.float32)

        def work(start: int, stop: int) -> None:
            points[start:stop] = transformed(keys[start:stop], self.centre, self.packed_keys)

        in_parallel(work, len(keys), least=1024)
        entries = encode(points)
        fields = entries.view(np.float32)
        if self.metric != "ip":
            fields[:, SEARCH] = fields[:, ROUTE]
            if self.drops_dimensions:
                # A near neighbor shares some of the query's dropped part, so only some of its own counts against it.
                fields[:, SEARCH] -= 0.5 * _DROPPED_WEIGHT * (_energy(keys - self.centre) - _energy(points))
            if self.metric == "cosine":  # a zero key scores 0, as a key at distance √2 does
                fields[:, SEARCH] -= 0.5 * ~keys.any(1)
        return entries

    def to_bytes(self) -> bytes:
        return b"".join(part.tobytes() for part in (self.centre, self.query_centre, self.keys, self.queries))

    @staticmethod
    def from_bytes(metric: str, dim: int, raw: bytearray) -> "Transform":
        values = np.frombuffer(raw, np.float32)
        return Transform(metric, *values[: 2 * dim].reshape(2, dim), *values[2 * dim :].reshape(2, dim, -1))


def _energy(rows: Array) -> Array:
    energy: Array = np.einsum("nd,nd->n", rows, rows)
    return energy


def _whole_tiles(dim: int) -> int:
    return -(-dim // LANES) * LANES
