"""Beam search down the tree, for queries and for inserts.

A node's entries lie in a page [tiles, words, LANES]. Each tile holds 16 entries side by side, so one `dot4` scores
four dimensions of all 16 with no sum across lanes. `table` has a row for each node.
"""

import numpy as np

from retro_mem.kernels.codes import FIELDS, REFERENCE, ROUTE, SCALE, SEARCH, transformed
from retro_mem.kernels.jit import Array, inner, kernel, summing
from retro_mem.kernels.select import exact_score, floor_of_best, keep_best, rank_rows
from retro_mem.kernels.simd import (
    LANES,
    at_least,
    bits_to_floats,
    dot4,
    floats,
    ints,
    keep,
    largest,
    load,
    lowest_bit,
    maximum,
    prefetch,
    store,
    to_floats,
)

PAGE, COUNT, PARENT, LEVEL = range(4)  # columns of the table; leaves are level 0

_TILES_AHEAD = 3
_CACHE_BYTES = 32 << 20

Scratch = tuple[Array, Array, Array, Array, Array, Array, Array]


@kernel
def _scratch(pages: Array, widths: Array) -> Scratch:
    tiles = max(1, widths[1:].max() if len(widths) > 1 else 1) * pages.shape[1]
    slots = (tiles + 1) * LANES
    return (
        np.empty(pages.shape[2] - FIELDS, np.int32),  # the query's code
        np.empty(tiles + _TILES_AHEAD, np.int64),  # where each tile to be scanned starts
        np.empty(tiles, np.int32),  # which of its lanes hold entries
        np.empty(slots, np.float32),  # their scores
        np.empty(slots, np.float32),  # the best score in each group of them
        np.empty(slots, np.float32),  # the scores of the entries kept
        np.empty(slots, np.int32),  # and their references
    )


@summing
def _encode_query(point: Array, code: Array) -> tuple[float, int, float]:
    """Fills `code`. Returns its scale, what cancels the keys' offset of 128, and the point's norm."""
    peaks, energy, total = floats(1e-30), np.float32(0), 0
    for i in range(0, len(point), LANES):
        peaks = maximum(maximum(load(point, i), load(point, i) * floats(-1)), peaks)
    peak, signed = largest(peaks), code.view(np.int8)
    inverse = np.float32(63) / peak
    for i in range(len(point)):
        signed[i] = np.int32(np.rint(point[i] * inverse))
        total += signed[i]
        energy += point[i] * point[i]
    return peak / 63, -128 * total, np.sqrt(energy)


@inner
def _list_tiles(pages: Array, table: Array, nodes: Array, count: int, starts: Array, lanes: Array) -> int:
    tiles, tile_words = 0, pages.shape[2] * LANES
    for n in range(count):
        first, entries = np.int64(table[nodes[n], PAGE]) * pages.shape[1], table[nodes[n], COUNT]
        # Every tile is written and only those in use are counted, which needs no branch.
        for t in range(pages.shape[1]):
            starts[tiles + t], lanes[tiles + t] = (first + t) * tile_words, 0xFFFF
        used = (entries + LANES - 1) // LANES
        tiles += used
        if used:
            lanes[tiles - 1] >>= used * LANES - entries
    starts[tiles : tiles + _TILES_AHEAD] = 0
    return tiles


@inner
def _descend(
    pages: Array,
    table: Array,
    root: int,
    widths: Array,
    last: int,
    point: Array,
    field: int,
    optimism: float,
    allowed: Array,
    open_nodes: Array,
    rows: int,
    scratch: Scratch,
) -> int:
    """Keeps the best widths[level] entries of each level, from the root's down to `last`, and returns how many.

    A score is point · entry plus the entry's `field`; with `optimism`, the field counts optimism · |point| times.
    A non-empty `allowed` flags the rows that may be kept, and `open_nodes` the nodes that lead to any.
    """
    code, starts, lanes, scores, peaks, values, kept = scratch
    scale, offset, norm = _encode_query(point, code)
    scales, weights = floats(scale), floats(optimism * norm if optimism > 0 else 1)
    words, flat = len(code), pages.reshape(-1)
    scale_at, field_at, reference_at = (
        (words + FIELDS + SCALE) * LANES,
        (words + FIELDS + field) * LANES,
        (words + FIELDS + REFERENCE) * LANES,
    )
    kept[0], count = root, 1
    for level in range(table[root, LEVEL], last - 1, -1):
        tiles = _list_tiles(pages, table, kept, count, starts, lanes)
        # A reader's page can be reused under it. It then searches again, but must not follow a wild reference first.
        limit = np.uint32(rows if level == 0 else len(table))
        if len(allowed):
            flags = open_nodes if level else allowed
            for t in range(tiles):
                for lane in range(LANES):
                    reference = np.uint32(flat[starts[t] + reference_at + lane])
                    if reference >= limit or not flags[reference]:
                        lanes[t] &= ~(1 << lane)

        groups, group = min(tiles, widths[level] // 4 + 1) * LANES, 0
        peaks[:groups] = -np.inf
        for t in range(tiles):
            start, ahead = starts[t], starts[t + _TILES_AHEAD]
            even, odd = ints(offset), ints(0)
            for w in range(0, words, 4):
                at = w * LANES
                for line in range(4):
                    prefetch(pages, ahead + at + line * LANES)
                even = dot4(even, load(pages, start + at), code[np.uint64(w)])
                odd = dot4(odd, load(pages, start + at + LANES), code[np.uint64(w + 1)])
                even = dot4(even, load(pages, start + at + 2 * LANES), code[np.uint64(w + 2)])
                odd = dot4(odd, load(pages, start + at + 3 * LANES), code[np.uint64(w + 3)])
            prefetch(pages, ahead + scale_at)
            prefetch(pages, ahead + field_at)
            score = to_floats(even + odd) * (bits_to_floats(load(pages, start + scale_at)) * scales)
            score = keep(score + bits_to_floats(load(pages, start + field_at)) * weights, lanes[t])
            store(scores, t * LANES, score)
            store(peaks, group, maximum(score, load(peaks, group)))
            group = 0 if group + LANES == groups else group + LANES

        # The best of the groups' peaks bound the best of all from below, and leave few others above the bound.
        floor, hits = floats(floor_of_best(peaks, groups, widths[level])), 0
        for t in range(tiles):
            mask = at_least(load(scores, t * LANES), floor)
            kept[hits], lanes[hits] = t, mask
            hits += mask != 0
        count = 0
        for hit in range(hits):
            starts[hit] = starts[kept[hit]] + reference_at
            store(scores, hit * LANES, load(scores, kept[hit] * LANES))
            prefetch(pages, starts[hit])
        for hit in range(hits):
            mask = np.int64(lanes[hit])
            while mask:
                lane = lowest_bit(mask)
                mask &= mask - 1
                values[count], kept[count] = scores[hit * LANES + lane], flat[starts[hit] + lane]
                count += np.uint32(kept[count]) < limit
        count = keep_best(values, kept, count, widths[level])
    return count


@kernel
def _order_by_leaf(pages: Array, table: Array, root: int, optimism: float, points: Array, scratch: Scratch) -> Array:
    """An order in which queries that go the same way follow each other, and so find their leaves and keys cached."""
    greedy, everything = np.ones(table[root, LEVEL] + 1, np.int64), np.empty(0, np.bool_)
    places = np.zeros(len(points), np.int64)
    for q, point in enumerate(points):
        if _descend(
            pages,
            table,
            root,
            greedy,
            np.int64(1),
            point,
            np.int64(SEARCH),
            optimism,
            everything,
            everything,
            np.int64(0),
            scratch,
        ):
            leaf = scratch[6][0]
            parent = table[leaf, PARENT]
            places[q] = (table[parent, PARENT] * len(table) + parent) * len(table) + leaf
    return np.argsort(places)


@kernel
def search(
    pages: Array,
    table: Array,
    root: int,
    widths: Array,
    optimism: float,
    centre: Array,
    matrix: Array,
    keys: Array,
    origin: Array,
    ids: Array,
    l2: bool,
    allowed: Array,
    open_nodes: Array,
    queries: Array,
    scores: Array,
    found: Array,
) -> None:
    """Writes each query's best exact scores [Q, k] and ids [Q, k], among the widths[0] best by int8 score.

    `keys` are measured from `origin`, unless that is empty.
    """
    scratch = _scratch(pages, widths)
    points, order = transformed(queries, centre, matrix), np.arange(len(queries))
    if pages.nbytes > _CACHE_BYTES and len(queries) * widths[1] > 4 * len(table):
        order = _order_by_leaf(pages, table, root, optimism, points, scratch)
    for q in order:
        point = points[q]
        count = _descend(
            pages,
            table,
            root,
            widths,
            np.int64(0),
            point,
            np.int64(SEARCH),
            optimism,
            allowed,
            open_nodes,
            len(keys),
            scratch,
        )
        query = queries[q] - origin if l2 and len(origin) else queries[q]
        rank_rows(query, scratch[6], count, keys, ids, l2, scratch[5], scores[q], found[q])
        if len(origin) and not l2:
            scores[q] += exact_score(query, origin.reshape(1, -1), np.int32(0), l2)


@kernel
def nearest(pages: Array, table: Array, root: int, widths: Array, rows: int, points: Array, found: Array) -> None:
    """Writes the widths[0] rows with the best int8 scores for each point to found, in no order."""
    scratch, everything = _scratch(pages, widths), np.empty(0, np.bool_)
    leaves, field = np.int64(0), np.int64(SEARCH)
    for n in range(len(points)):
        count = _descend(
            pages, table, root, widths, leaves, points[n], field, 0.0, everything, everything, rows, scratch
        )
        for place in range(count):
            found[n, place] = scratch[6][place]


@kernel
def route(pages: Array, table: Array, root: int, widths: Array, level: int, points: Array, nodes: Array) -> None:
    """Writes the node of `level` that each point should join to nodes[:, 0], and the runner-up to nodes[:, 1]."""
    scratch, everything = _scratch(pages, widths), np.empty(0, np.bool_)
    values, kept = scratch[5], scratch[6]
    for n in range(len(points)):
        count = _descend(
            pages,
            table,
            root,
            widths,
            level + 1,
            points[n],
            np.int64(ROUTE),
            0.0,
            everything,
            everything,
            np.int64(0),
            scratch,
        )
        best = 1 if count > 1 and values[1] > values[0] else 0
        nodes[n, 0], nodes[n, 1] = kept[best], kept[min(count - 1, 1 - best)]


@kernel
def read_entries(pages: Array, nodes: Array) -> Array:
    """The entries of the nodes whose rows of the table are given."""
    entries, n = np.empty((nodes[:, COUNT].sum(), pages.shape[2]), np.int32), 0
    for node in nodes:
        for slot in range(node[COUNT]):
            tile = pages[node[PAGE], slot // LANES]
            for word in range(pages.shape[2]):
                entries[n, word] = tile[word, slot & (LANES - 1)]
            n += 1
    return entries


@inner
def write_entries(pages: Array, table: Array, entries: Array, owners: Array) -> None:
    """Appends each entry to its owner."""
    for n in range(len(owners)):
        slot = table[owners[n], COUNT]
        table[owners[n], COUNT] += 1
        tile = pages[table[owners[n], PAGE], slot // LANES]
        for word in range(pages.shape[2]):
            tile[word, slot & (LANES - 1)] = entries[n, word]


@kernel
def nodes_leading_to(pages: Array, table: Array, allowed: Array) -> Array:
    """A flag for each node that has an allowed row below it."""
    flags = np.zeros(len(table), np.bool_)
    for leaf in np.flatnonzero(table[:, LEVEL] == 0):
        for slot in range(table[leaf, COUNT]):
            row = np.uint32(pages[table[leaf, PAGE], slot // LANES, REFERENCE, slot % LANES])
            if row < len(allowed) and allowed[row]:
                node = leaf
                while node >= 0 and not flags[node]:
                    flags[node], node = True, table[node, PARENT]
                break
    return flags
