"""Vectors as int8 entries, and the arithmetic that tree upkeep does on them.

An entry is a row of int32 words: the code, four dimensions to a word as bytes offset by 128, then the fields below.
"""

import math

import numpy as np

from retro_mem.kernels.jit import Array, in_parallel, inner, kernel, summing
from retro_mem.kernels.simd import LANES, bits_to_floats, floats, ints, load, store

FIELDS = 4
SCALE = -4  # float32: a dimension's value is SCALE * (byte - 128)
SEARCH = -3  # float32: added, times the query's weight, to a search score
ROUTE = -2  # float32: added to an insert's score
REFERENCE = -1  # int32: a row of the key log in a leaf, a child node above

_SPLIT_ROUNDS = 6


def packed(matrix: Array) -> Array:
    """A float32 matrix as bfloat16, which is finer than the codes, with rows 2i and 2i + 1 in one row of int32.

    The low half of a word is the even row's value. The whole word, read as a float, is the odd row's.
    """
    bits = np.pad(matrix, ((0, -len(matrix) % 4), (0, 0))).view(np.uint32).astype(np.int64)
    low = (bits[0::2] + 0x8000) >> 16
    size = np.maximum((bits[1::2] & 0x7FFFFFFF) - low + 0x8000, 0) >> 16 << 16
    return (bits[1::2] & 0x80000000 | size | low).astype(np.uint32).view(np.int32)


@kernel
def transformed(vectors: Array, centre: Array, matrix: Array) -> Array:
    """(vectors - centre) @ a `packed` matrix, whose width is a multiple of LANES, without BLAS and its threads."""
    (pairs, width), (count, dim) = matrix.shape, vectors.shape
    points, rows = np.zeros((count, width), np.float32), np.zeros((4, 2 * pairs), np.float32)
    for first in range(0, count, 4):
        for row in range(min(4, count - first)):
            for i in range(dim):
                rows[row, i] = vectors[first + row, i] - centre[i]
        if first + 4 <= count:
            _project_four(rows, matrix, points[first:])
        else:
            for row in range(count - first):
                _project_one(rows[row], matrix, points[first + row])
    return points


@inner
def _project_four(rows: Array, matrix: Array, points: Array) -> None:
    """Four rows share each load of the matrix."""
    pairs, width = matrix.shape
    for column in range(0, width, LANES):
        a = b = c = d = floats(0)
        for pair in range(pairs):
            words, i = load(matrix, pair * width + column), np.uint64(2 * pair)
            for weights in bits_to_floats(words * ints(1 << 16)), bits_to_floats(words):
                a, b = a + weights * floats(rows[0, i]), b + weights * floats(rows[1, i])
                c, d = c + weights * floats(rows[2, i]), d + weights * floats(rows[3, i])
                i += np.uint64(1)
        store(points, column, a)
        store(points, column + width, b)
        store(points, column + 2 * width, c)
        store(points, column + 3 * width, d)


@inner
def _project_one(row: Array, matrix: Array, point: Array) -> None:
    """A lone row finds the matrix out of the cache, so it reads it in order."""
    pairs, width = matrix.shape
    for pair in range(0, pairs, 2):
        i = 2 * pair
        a, b, c, d = floats(row[i]), floats(row[i + 1]), floats(row[i + 2]), floats(row[i + 3])
        for column in range(0, width, LANES):
            first, second = load(matrix, pair * width + column), load(matrix, (pair + 1) * width + column)
            total = load(point, column) + bits_to_floats(first * ints(1 << 16)) * a + bits_to_floats(first) * b
            store(point, column, total + bits_to_floats(second * ints(1 << 16)) * c + bits_to_floats(second) * d)


@summing
def square_distance(a: Array, b: Array) -> float:
    total = np.float32(0)
    for i in range(len(a)):
        total += (a[i] - b[i]) ** 2
    return total


@inner
def square_distances(vectors: Array, rows: Array, centre: Array, out: Array) -> None:
    for n, row in enumerate(rows):
        out[n] = square_distance(vectors[row], centre)


@kernel
def encode(points: Array) -> Array:
    """Entries for points [N, D]. ROUTE is -|x|²/2 of the decoded point; SEARCH and REFERENCE are 0."""
    count, dim = points.shape
    entries = np.zeros((count, dim // 4 + FIELDS), np.int32)
    codes, fields = entries.view(np.uint8), entries.view(np.float32)
    for n in range(count):
        peak = np.float32(1e-30)
        for i in range(dim):
            peak = max(peak, abs(points[n, i]))
        inverse, energy = np.float32(127) / peak, 0
        for i in range(dim):
            code = np.int32(np.rint(points[n, i] * inverse))
            codes[n, i] = code + 128
            energy += code * code
        fields[n, SCALE] = peak / 127
        fields[n, ROUTE] = -0.5 * energy * (peak / 127) ** 2
    return entries


@kernel
def decode(entries: Array) -> Array:
    codes, fields = entries.view(np.uint8), entries.view(np.float32)
    points = np.empty((len(entries), 4 * (entries.shape[1] - FIELDS)), np.float32)
    for n in range(len(points)):
        scale = fields[n, SCALE]
        for i in range(points.shape[1]):
            points[n, i] = scale * (np.float32(codes[n, i]) - np.float32(128))
    return points


@inner
def _mean(points: Array, members: Array, out: Array) -> None:
    out[:] = 0
    for member in members:
        for i in range(len(out)):
            out[i] += points[member, i]
    for i in range(len(out)):
        out[i] /= max(1, len(members))


@kernel
def summarize(points: Array, ends: Array) -> tuple[Array, Array]:
    """The mean, and the mean squared distance from it, of each run of points. Run g stops at ends[g]."""
    means, variances = np.empty((len(ends), points.shape[1]), np.float32), np.zeros(len(ends), np.float32)
    everyone, start = np.arange(len(points)), 0
    for g, stop in enumerate(ends):
        _mean(points, everyone[start:stop], means[g])
        for n in range(start, stop):
            variances[g] += square_distance(points[n], means[g]) / (stop - start)
        start = stop
    return means, variances


@kernel
def _bisect(points: Array, members: Array) -> int:
    """Reorders `members` into two clusters by 2-means, each at least a quarter. Returns the size of the first."""
    count = len(members)
    a, b = np.empty(points.shape[1], np.float32), np.empty(points.shape[1], np.float32)
    leaning, cut = np.empty(count, np.float32), count // 2
    for _ in range(_SPLIT_ROUNDS):
        _mean(points, members[:cut], a)
        _mean(points, members[cut:], b)
        cut = 0
        for n in range(count):
            leaning[n] = square_distance(points[members[n]], a) - square_distance(points[members[n]], b)
            cut += leaning[n] < 0
        for n, member in enumerate(members[np.argsort(leaning, kind="mergesort")]):
            members[n] = member
        least = max(1, count // 4)
        cut = min(max(cut, least), count - least) if leaning.min() < leaning.max() else count // 2
    return cut


def split(points: Array, ends: Array, capacity: int) -> tuple[Array, Array]:
    """Cuts each run of points into clusters of at most `capacity`. Returns the new order, and the new runs' ends."""
    order, cuts = np.arange(len(points)), np.zeros(len(points) + 1, np.bool_)
    in_parallel(
        lambda a, b: _split_runs(points, ends[a - 1] if a else 0, ends[a:b], capacity, order, cuts), len(ends), least=8
    )
    return order, np.flatnonzero(cuts)


@kernel
def _split_runs(points: Array, start: int, ends: Array, capacity: int, order: Array, cuts: Array) -> None:
    stops = np.empty(len(points), np.int64)
    for end in ends:
        stops[0], depth = end, 1
        while depth:
            stop = stops[depth - 1]
            if stop - start > capacity:
                stops[depth] = start + _bisect(points, order[start:stop])
                depth += 1
            else:
                cuts[stop], start, depth = True, stop, depth - 1


@kernel
def _scale_rows(vectors: Array, units: Array) -> None:
    origin = np.zeros(vectors.shape[1], np.float32)
    for n in range(len(vectors)):
        energy = np.float64(square_distance(vectors[n], origin))
        if energy < 1e-30:  # the squares underflowed
            energy = (vectors[n].astype(np.float64) ** 2).sum()
        inverse = np.float32(min(1 / np.sqrt(energy), 1e38) if energy else 0)
        for i in range(vectors.shape[1]):
            units[n, i] = vectors[n, i] * inverse


def unit_rows(vectors: Array) -> Array:
    """Each row at unit length. A zero row stays zero."""
    units = np.empty_like(vectors)
    if len(vectors) == 1:  # even slicing would show in a lone query's time
        _scale_rows(vectors, units)
    else:
        in_parallel(lambda a, b: _scale_rows(vectors[a:b], units[a:b]), len(vectors), least=4096)
    return units


@summing
def to_shorts(vectors: Array, centre: Array, shorts: Array) -> None:
    """Writes vectors - centre as int16, each row followed by the power of two that scales it back."""
    dim = len(centre)
    for n in range(len(vectors)):
        peak = np.float32(1e-30)
        for i in range(dim):
            peak = max(peak, abs(vectors[n, i] - centre[i]))
        power = math.frexp(peak / 32767)[1]
        inverse = np.float32(math.ldexp(1.0, -power))
        for i in range(dim):
            shorts[n, i] = np.int32(np.rint((vectors[n, i] - centre[i]) * inverse))
        shorts[n, dim:] = power
