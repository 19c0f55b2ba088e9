"""Brute-force search: the exact index, the fallback for narrow filters, and the truth that tuning aims at."""

import numpy as np

from retro_mem.indexers.log import KeyLog
from retro_mem.kernels.jit import Array
from retro_mem.kernels.select import merge_best, rank_candidates

_QUERIES_AT_ONCE, _KEYS_AT_ONCE = 256, 4096  # so that their scores stay in the cache
SPARE = 8  # the matrix product rounds differently from the final score


def empty_result(queries: int, k: int) -> tuple[Array, Array]:
    return np.empty((queries, k), np.float32), np.empty((queries, k), np.int64)


def rank(log: KeyLog, queries: Array, candidates: Array, k: int, l2: bool) -> tuple[Array, Array]:
    """Exact scores and ids [Q, k] of the best of each query's candidate rows [Q, R]."""
    scores, ids = empty_result(len(queries), k)
    rank_candidates(queries, candidates, log.keys.data, log.ids.data, l2, scores, ids)
    return scores, ids


def scan(log: KeyLog, queries: Array, rows: Array, k: int, l2: bool) -> tuple[Array, Array]:
    """The same, of the best among `rows` for every query."""
    best = np.full((len(queries), min(k + SPARE, len(rows) + 1)), -np.inf, np.float32)
    best_rows = np.full(best.shape, -1, np.int32)
    # Distances from products lose their digits far from the origin, so move it to the data.
    centre = np.median(log.keys.data[rows[:: len(rows) // 32 + 1]], axis=0) if l2 and len(rows) else 0
    for chunk in log.chunks(rows, max(_KEYS_AT_ONCE, 16 * k)):
        keys = log.keys.data[chunk]
        if l2:
            keys -= centre
            half_norms = 0.5 * np.einsum("nd,nd->n", keys, keys)
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            some = slice(start, start + _QUERIES_AT_ONCE)
            scores = (queries[some] - centre) @ keys.T
            if l2:
                scores -= half_norms
            merge_best(scores, chunk, best[some], best_rows[some])
    return rank(log, queries, best_rows, k, l2)
