"""Attention for one token on the CPU, where torch's own reads keys and values at half the speed of memory.

Keys and values [G, places, D] are float32, or bfloat16 viewed as int16. D is a multiple of LANES, and only the first
S places count. The R queries of a group share each read.
"""

from retro_mem.kernels.jit import Array, inner
from retro_mem.kernels.simd import LANES, floats, load, load_floats, prefetch, store, total

BYTES_A_THREAD = 2 << 20  # the least for which another thread pays
_AHEAD_BYTES = 2048


@inner
def logits_of(queries: Array, keys: Array, logits: Array) -> None:
    """Writes logits [G, R, S] for queries [G, R, D]."""
    (groups, count, dim), ahead = queries.shape, _AHEAD_BYTES // keys.itemsize
    for group in range(groups):
        for place in range(logits.shape[2]):
            key = (group * keys.shape[1] + place) * dim
            for i in range(0, dim, LANES):
                prefetch(keys, key + ahead + i)
            for n in range(count):
                sums, query = floats(0), (group * count + n) * dim
                for i in range(0, dim, LANES):
                    sums = sums + load(queries, query + i) * load_floats(keys, key + i)
                logits[group, n, place] = total(sums)


@inner
def add_weighted(weights: Array, values: Array, sums: Array) -> None:
    """Adds weights [G, R, S] @ values to sums [G, R, D]."""
    (groups, count, dim), ahead = sums.shape, _AHEAD_BYTES // values.itemsize
    for group in range(groups):
        for place in range(weights.shape[2]):
            value = (group * values.shape[1] + place) * dim
            for i in range(0, dim, LANES):
                prefetch(values, value + ahead + i)
            for n in range(count):
                weight, at = floats(weights[group, n, place]), (group * count + n) * dim
                for i in range(0, dim, LANES):
                    store(sums, at + i, load(sums, at + i) + weight * load_floats(values, value + i))
