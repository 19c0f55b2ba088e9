"""Finds the best of many scores by counting, not with a heap, whose branches cannot be predicted."""

import math

import numpy as np

from retro_mem.kernels.jit import Array, inner, kernel, summing
from retro_mem.kernels.simd import LANES, at_least, count_bits, floats, keep, largest, load, maximum, prefetch, store

LOWEST = np.finfo(np.float32).min
_COUNTED_SORT = 256


@inner
def _count_from(values: Array, count: int, floor: float) -> int:
    found, floors = 0, floats(floor)
    for i in range(0, count, LANES):
        found += count_bits(at_least(load(values, i), floors))
    return found


@inner
def floor_of_best(values: Array, count: int, wanted: int) -> float:
    """A value that `wanted` of values[:count] reach, and that fewer exceed. LOWEST if fewer are finite.

    `values` needs LANES spare places after `count`.
    """
    store(values, count, floats(-np.inf))
    highs = lows = floats(-np.inf)
    for i in range(0, count, LANES):
        part = load(values, i)
        highs = maximum(part, highs)
        lows = maximum(keep(part * floats(-1), at_least(part, floats(LOWEST))), lows)
    low, high = -largest(lows), largest(highs)
    if _count_from(values, count, LOWEST) < wanted:
        return float(LOWEST)
    if _count_from(values, count, high) >= wanted:
        return float(high)
    while True:
        middle = np.float32(0.5) * low + np.float32(0.5) * high
        if not low < middle < high:
            return float(low)
        found = _count_from(values, count, middle)
        if found == wanted:
            return float(middle)
        low, high = (middle, high) if found > wanted else (low, middle)


@inner
def keep_best(values: Array, items: Array, count: int, wanted: int) -> int:
    """Moves the `wanted` best values and their items to the front, in no order. Returns how many there are."""
    if count <= wanted:
        return count
    floor = floor_of_best(values, count, wanted)
    ties = wanted
    for i in range(count):
        ties -= values[i] > floor
    kept = 0
    for i in range(count):
        value = values[i]
        values[kept], items[kept] = value, items[i]
        tie = (value == floor) & (ties > 0)
        ties -= tie
        kept += (value > floor) | tie
    return min(kept, wanted)  # infinite scores can leave more


@summing
def exact_score(query: Array, keys: Array, row: int, l2: bool) -> float:
    """`keys` are floats, or rows from `to_shorts`."""
    total, key = np.float32(0), keys[row]
    scale = np.float32(math.ldexp(1.0, np.int32(key[len(query)])) if len(key) > len(query) else 1)
    if l2:
        for i in range(len(query)):
            total -= (query[i] - scale * np.float32(key[i])) ** 2
        return total
    for i in range(len(query)):
        total += query[i] * np.float32(key[i])
    return total * scale


@kernel
def rank_rows(
    query: Array, rows: Array, count: int, keys: Array, ids: Array, l2: bool, values: Array, scores: Array, found: Array
) -> None:
    """Scores rows[:count] exactly, and writes the best into `scores` and their ids into `found`, best first.

    Places left over get -inf and -1. `values` is scratch for count + LANES floats.
    """
    dim, wanted = keys.shape[1], len(scores)
    ahead = max(2, 4096 // (dim * keys.itemsize))
    for i in range(count):  # a first touch of every row lets their page-table walks overlap
        prefetch(keys, rows[i] * np.int64(dim))
        prefetch(ids, rows[i])
    for i in range(-ahead, count):
        if i + ahead < count:
            for part in range(0, dim, 64 // keys.itemsize):
                prefetch(keys, rows[i + ahead] * np.int64(dim) + part)
        if i >= 0:
            values[i] = exact_score(query, keys, rows[i], l2)
    scores[:], found[:] = -np.inf, -1
    if count > 2 * wanted:
        count = keep_best(values, rows, count, wanted)
    if count > _COUNTED_SORT:
        for place, i in enumerate(np.argsort(values[:count], kind="mergesort")[::-1][:wanted]):
            scores[place], found[place] = values[i], ids[rows[i]]
        return
    store(values, count, floats(-np.inf))
    for i in range(count):
        # The values that this one does not reach are the places before it. Equal values take the next free place.
        place, mine = 0, floats(values[i])
        for j in range(0, count, LANES):
            place += LANES - count_bits(at_least(mine, load(values, j)))
        while place < wanted and found[place] >= 0:
            place += 1
        if place < wanted:
            scores[place], found[place] = values[i], ids[rows[i]]


@kernel
def rank_candidates(
    queries: Array, rows: Array, keys: Array, ids: Array, l2: bool, scores: Array, found: Array
) -> None:
    """`rank_rows` for each query's candidates rows [Q, R], in which negative rows are padding."""
    values, present = np.empty(rows.shape[1] + LANES, np.float32), np.empty(rows.shape[1], np.int32)
    for q in range(len(queries)):
        count = 0
        for row in rows[q]:
            present[count] = row
            count += row >= 0
        rank_rows(queries[q], present, count, keys, ids, l2, values, scores[q], found[q])


@kernel
def merge_best(scores: Array, rows: Array, best_scores: Array, best_rows: Array) -> None:
    """Updates each query's unordered best [Q, R], which start at -inf, with scores [Q, N] of rows [N]."""
    wanted, total = best_scores.shape[1], len(rows)
    values, items = np.empty(wanted + total + LANES, np.float32), np.empty(wanted + total, np.int32)
    for q in range(len(scores)):
        floor, count = np.float32(np.inf), 0
        for i in range(wanted):
            values[count], items[count] = best_scores[q, i], best_rows[q, i]
            floor = min(floor, values[count])
            count += best_rows[q, i] >= 0
        floors = floats(floor)
        for first in range(0, total, LANES):
            if first + LANES > total or at_least(load(scores, q * total + first), floors):
                for i in range(first, min(total, first + LANES)):
                    values[count], items[count] = scores[q, i], rows[i]
                    count += scores[q, i] > floor
        for i in range(keep_best(values, items, count, wanted)):
            best_scores[q, i], best_rows[q, i] = values[i], items[i]


@inner
def first_unusable_row(vectors: Array, limit: float) -> int:
    """The first row with NaN or a magnitude over `limit`, or -1."""
    for row in range(len(vectors)):
        usable = 0
        for i in range(vectors.shape[1]):
            usable += abs(vectors[row, i]) <= np.float32(limit)
        if usable < vectors.shape[1]:
            return row
    return -1
