"""The tree's kernels in Triton. They read the pages that `tree` describes, and none waits for the host.

`table` has a row for each node: the place of its page, and its count. A candidate is an int64 whose high half sorts
as its score does, and whose low half is its reference, or -1.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from retro_mem.kernels import codes, simd

_LANES, _FIELDS = tl.constexpr(simd.LANES), tl.constexpr(codes.FIELDS)
_SCALE, _REFERENCE = tl.constexpr(codes.SCALE), tl.constexpr(codes.REFERENCE)
_FEWEST_KEPT, MOST_KEPT = 32, 512  # in a program's registers
_BUSY_PROGRAMS = 1024  # so many keep a GPU busy
_QUERIES_A_DOT = 16
_ROWS_AT_ONCE, _DIMS_AT_ONCE = 16, 64


class Queries(NamedTuple):
    """Points as 7-bit codes [Q, D] with their scales [Q], and what each multiplies an entry's field by [Q]."""

    codes: Tensor
    scales: Tensor
    weights: Tensor

    @staticmethod
    def of(points: Tensor, optimism: float) -> "Queries":
        scales = points.abs().amax(1).clamp_(min=1e-30) / 63
        weights = optimism * points.norm(dim=1) if optimism else torch.ones_like(scales)
        return Queries((points / scales[:, None]).round_().to(torch.int8), scales, weights)


@triton.jit
def _locate(table, nodes, slots, tiles, WORDS: tl.constexpr):
    """The word at which each entry starts, and whether it is there. Its later words follow a tile's width apart."""
    place = tl.load(table + 2 * nodes, nodes >= 0, other=0).to(tl.int64)
    present = slots < tl.load(table + 2 * nodes + 1, nodes >= 0, other=0)
    return (place * tiles + slots // _LANES) * ((WORDS + _FIELDS) * _LANES) + slots % _LANES, present


@triton.jit
def _fields(pages, starts, present, flags, field, WORDS: tl.constexpr, FILTERED: tl.constexpr):
    ends = pages + starts + (WORDS + _FIELDS) * _LANES
    references = tl.load(ends + _REFERENCE * _LANES, present, other=-1)
    if FILTERED:
        present = present & (tl.load(flags + references, present, other=0) != 0)
    scales = tl.load(ends + _SCALE * _LANES, present, other=0).to(tl.float32, bitcast=True)
    return references, present, scales, tl.load(ends + field * _LANES, present, other=0).to(tl.float32, bitcast=True)


@triton.jit
def _candidates(scores, references):
    bits = scores.to(tl.int32, bitcast=True)
    high = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32
    return high | references.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit(do_not_specialize=["tiles", "count", "units", "span", "share", "field"])
def _best_entries(
    pages,
    table,
    flags,
    items,
    query_codes,
    query_scales,
    query_weights,
    out,
    tiles,
    count,
    units,
    span,
    share,
    field,
    WORDS: tl.constexpr,
    KEEP: tl.constexpr,
    SELECTS: tl.constexpr,
    FILTERED: tl.constexpr,
):
    """A program scans `share` of one query's entries, and keeps the best. Without SELECTS, a share is one block."""
    splits = tl.cdiv(count * span, share)
    query, first = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits * share
    scale, weight = tl.load(query_scales + query), tl.load(query_weights + query)
    best = _candidates(tl.full([KEEP], float("-inf"), tl.float32), tl.full([KEEP], -1, tl.int32))
    block, stop = first, tl.minimum(first + share, count * span)
    while block < stop:
        places = block + tl.arange(0, KEEP)
        item = tl.load(items + query * count + places // span, places < stop, other=-1)
        nodes = tl.where(item >= 0, item // units, -1)
        starts, present = _locate(table, nodes, tl.maximum(item, 0) % units * span + places % span, tiles, WORDS)
        references, present, scales, extras = _fields(pages, starts, present, flags, field, WORDS, FILTERED)
        sums = tl.zeros([4, KEEP], tl.int32)
        for word in range(0, WORDS, 4):
            words = word + tl.arange(0, 4)[:, None]
            packed = tl.load(pages + starts[None, :] + words * _LANES, present[None, :], other=0)
            for byte in tl.static_range(4):
                code = tl.load(query_codes + (query * WORDS + words) * 4 + byte).to(tl.int32)
                sums += (((packed >> (8 * byte)) & 255) - 128) * code
        scores = tl.sum(sums, 0).to(tl.float32) * (scales * scale) + extras * weight
        found = _candidates(tl.where(present, scores, float("-inf")), tl.where(present, references, -1))
        if not SELECTS:
            best = found
        elif tl.max(found, 0) > tl.min(best, 0):
            best = tl.topk(tl.reshape(tl.join(best, found), [2 * KEEP]), KEEP)
        block += KEEP
    tl.store(out + tl.program_id(0).to(tl.int64) * KEEP + tl.arange(0, KEEP), best)


def best_entries(
    pages: Tensor,
    table: Tensor,
    queries: Queries,
    items: Tensor,
    span: int,
    width: int,
    field: int,
    flags: Tensor | None = None,
    units: int = 1,
) -> Tensor:
    """The references [Q, width or fewer] of the best entries of each query's items [Q, N], best first, or -1.

    An item is -1, or node * units + n, for the nth run of `span` entries of that node. `flags` admit references.
    """
    (rows, count), entries = items.shape, items.shape[1] * span
    keep = min(MOST_KEPT, max(_FEWEST_KEPT, triton.next_power_of_2(width)))
    blocks = triton.cdiv(entries, keep)
    each = 1 if width > keep else triton.cdiv(blocks, max(1, _BUSY_PROGRAMS // rows))
    splits = triton.cdiv(blocks, each)
    out, selects = torch.empty(rows, splits * keep, dtype=torch.int64, device=pages.device), each > 1
    _best_entries[(rows * splits,)](
        *(pages, table, table if flags is None else flags, items.contiguous(), *queries, out),
        *(pages.shape[1], count, units, span, each * keep, field),
        WORDS=pages.shape[2] - codes.FIELDS,
        KEEP=keep,
        SELECTS=selects,
        FILTERED=flags is not None,
    )
    return (out[:, :width] if selects and splits == 1 else out.topk(min(width, out.shape[1])).values).to(torch.int32)


@triton.jit(do_not_specialize=["tiles", "count", "field"])
def _tile_peaks(
    pages,
    page_bytes,
    table,
    flags,
    pairs,
    bounds,
    query_codes,
    query_scales,
    query_weights,
    out,
    tiles,
    count,
    field,
    WORDS: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    FILTERED: tl.constexpr,
):
    """A program scores one leaf for all the queries that have chosen it, on tensor cores."""
    leaf = tl.program_id(0)
    block, stop = tl.load(bounds + leaf), tl.load(bounds + leaf + 1)
    if block < stop:
        slots = tl.arange(0, TILES * _LANES)
        starts, present = _locate(table, leaf + 0 * slots, slots, tiles, WORDS)
        _, present, scales, extras = _fields(pages, starts, present, flags, field, WORDS, FILTERED)
        while block < stop:
            asking = block + tl.arange(0, ROWS) < stop
            pair = tl.load(pairs + block + tl.arange(0, ROWS), asking, other=0)
            query, sums = pair // count, tl.zeros([ROWS, TILES * _LANES], tl.int32)
            for first in range(0, 4 * WORDS, 32):
                dims = first + tl.arange(0, 32)
                inside = dims < 4 * WORDS
                code = tl.load(query_codes + query[:, None] * (4 * WORDS) + dims[None, :], inside[None, :], other=0)
                at = 4 * starts[None, :] + (dims // 4 * (4 * _LANES) + dims % 4)[:, None]
                keys = tl.load(page_bytes + at, inside[:, None] & present[None, :], other=0).to(tl.int32) - 128
                sums = tl.dot(code, keys.to(tl.int8), sums, out_dtype=tl.int32)
            scores = sums.to(tl.float32) * (scales[None, :] * tl.load(query_scales + query)[:, None])
            scores += extras[None, :] * tl.load(query_weights + query)[:, None]
            peaks = tl.max(tl.reshape(tl.where(present[None, :], scores, float("-inf")), [ROWS, TILES, _LANES]), 2)
            tile = tl.arange(0, TILES)[None, :]
            tl.store(out + pair[:, None] * tiles + tile, peaks, asking[:, None] & (tile < tiles))
            block += ROWS


def tile_peaks(
    pages: Tensor, table: Tensor, queries: Queries, leaves: Tensor, field: int, flags: Tensor | None = None
) -> Tensor:
    """The best score in each tile [Q, N, tiles] of each query's leaves [Q, N]. Each leaf is read once for them all."""
    tiles, (chosen, pairs) = pages.shape[1], leaves.flatten().sort()
    bounds = torch.searchsorted(chosen, torch.arange(len(table) + 1, dtype=chosen.dtype, device=pages.device))
    out = torch.full((*leaves.shape, tiles), -torch.inf, dtype=torch.float32, device=pages.device)
    _tile_peaks[(len(table),)](
        *(pages, pages.view(torch.uint8), table, table if flags is None else flags, pairs, bounds, *queries, out),
        *(tiles, leaves.shape[1], field),
        WORDS=pages.shape[2] - codes.FIELDS,
        TILES=triton.next_power_of_2(tiles),
        ROWS=_QUERIES_A_DOT,
        FILTERED=flags is not None,
    )
    return out


def best_in_leaves(
    pages: Tensor, table: Tensor, queries: Queries, leaves: Tensor, width: int, field: int, flags: Tensor | None
) -> Tensor:
    """As `best_entries`. Where queries share leaves, it first finds the tiles that hold the best."""
    tiles = pages.shape[1]
    if leaves.numel() < 2 * len(table) or leaves.shape[1] * tiles <= 2 * width:
        return best_entries(pages, table, queries, leaves, tiles * simd.LANES, width, field, flags)
    best = tile_peaks(pages, table, queries, leaves, field, flags).flatten(1).topk(width, sorted=False).indices
    items = (leaves.gather(1, best // tiles) * tiles + best % tiles).to(torch.int32)  # negative if the leaf is -1
    return best_entries(pages, table, queries, items, simd.LANES, width, field, flags, units=tiles)


@triton.jit(do_not_specialize=["count"])
def _rescore(
    queries, keys, rows, out, count, DIM: tl.constexpr, L2: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr
):
    blocks = tl.cdiv(count, ROWS)
    query, places = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    row = tl.load(rows + query * count + places, places < count, other=-1).to(tl.int64)
    sums = tl.zeros([ROWS, DIMS], tl.float32)
    for first in range(0, DIM, DIMS):
        dims = first + tl.arange(0, DIMS)[None, :]
        asked = tl.load(queries + query * DIM + dims, dims < DIM, other=0.0)
        key = tl.load(keys + row[:, None] * DIM + dims, (row[:, None] >= 0) & (dims < DIM), other=0.0)
        if L2:
            sums -= (asked - key) * (asked - key)
        else:
            sums += asked * key
    tl.store(out + query * count + places, tl.where(row >= 0, tl.sum(sums, 1), float("-inf")), places < count)


def rescore(queries: Tensor, keys: Tensor, rows: Tensor, l2: bool) -> Tensor:
    """Exact scores [Q, R] of each query's rows of the keys. A row of -1 gets -inf."""
    out = torch.empty(rows.shape, dtype=torch.float32, device=keys.device)
    _rescore[(len(rows) * triton.cdiv(rows.shape[1], _ROWS_AT_ONCE),)](
        *(queries.contiguous(), keys, rows.contiguous(), out, rows.shape[1]),
        DIM=keys.shape[1],
        L2=l2,
        ROWS=_ROWS_AT_ONCE,
        DIMS=_DIMS_AT_ONCE,
    )
    return out


@triton.jit
def _points(entries, rows, inside, dims, WORDS: tl.constexpr):
    """Decoded [rows, dims], with 0 outside."""
    starts, inside = rows[:, None] * (WORDS + _FIELDS), inside[:, None]
    scales = tl.load(entries + starts + (WORDS + _FIELDS + _SCALE), inside, other=0).to(tl.float32, bitcast=True)
    inside = inside & (dims < 4 * WORDS)[None, :]
    words = tl.load(entries + starts + (dims // 4)[None, :], inside, other=0)
    return tl.where(inside, (((words >> (8 * (dims % 4))[None, :]) & 255) - 128).to(tl.float32) * scales, 0.0)


@triton.jit
def _follow(
    entries,
    ends,
    labels,
    biases,
    variances,
    ema,
    balance,
    usual,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
):
    node = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(ends + node - 1, node > 0, other=0), tl.load(ends + node)
    size, spread = (stop - start).to(tl.float32), tl.zeros([DIMS], tl.float32)
    for first in range(0, 4 * WORDS, DIMS):
        dims, mean, block = first + tl.arange(0, DIMS), tl.zeros([DIMS], tl.float32), start
        while block < stop:
            rows = block + tl.arange(0, ROWS)
            mean += tl.sum(_points(entries, rows, rows < stop, dims, WORDS), 0) / size
            block += ROWS
        block = start
        while block < stop:
            rows = block + tl.arange(0, ROWS)
            gaps = tl.where(
                (rows < stop)[:, None], _points(entries, rows, rows < stop, dims, WORDS) - mean[None, :], 0.0
            )
            spread += tl.sum(gaps * gaps, 0)
            block += ROWS
        label = labels + node * (4 * WORDS) + dims
        tl.store(label, mean + (1 - ema) * (tl.load(label, dims < 4 * WORDS, other=0.0) - mean), dims < 4 * WORDS)
    variance = tl.sum(spread, 0) / size
    tl.store(variances + node, variance)
    room = (size < usual).to(tl.float32) - (size > usual).to(tl.float32)
    tl.store(biases + node, tl.load(biases + node) + balance * variance * room)


def follow(
    entries: Tensor, ends: Tensor, labels: Tensor, biases: Tensor, ema: float, balance: float, usual: float
) -> Tensor:
    """Moves labels [N, D] toward the means of their runs of entries, and biases [N] toward the `usual` load, in place.

    Returns the runs' variances.
    """
    variances = torch.empty_like(biases)
    _follow[(len(ends),)](
        *(entries, ends, labels, biases, variances, float(ema), float(balance), float(usual)),
        WORDS=entries.shape[1] - codes.FIELDS,
        ROWS=_ROWS_AT_ONCE,
        DIMS=_DIMS_AT_ONCE,
    )
    return variances
