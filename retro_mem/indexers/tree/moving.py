"""The tree over unit vectors that keep moving, as a layer's keys do in training. Each has a bias on its score."""

import zlib

import numpy as np

from retro_mem.errors import InvalidInput
from retro_mem.indexers.tree.nodes import NONE, Nodes
from retro_mem.indexers.tree.settings import TreeSettings
from retro_mem.indexers.tree.upkeep import Tree, in_batches
from retro_mem.kernels import codes
from retro_mem.kernels import tree as kernels
from retro_mem.kernels.codes import REFERENCE, ROUTE, SEARCH
from retro_mem.kernels.jit import Array, in_parallel
from retro_mem.kernels.simd import LANES
from retro_mem.kernels.tree import COUNT, LEVEL, PARENT
from retro_mem.storage.arrays import ArrayFolder

_FIRST_BATCH, _LARGEST_BATCH = 4096, 65_536
_MOVES_A_REFILE = 512  # moved points that pay for refiling one leaf


class MovingTree(Tree):
    """Points are numbered from 0. An entry's bias is its SEARCH field less its ROUTE field, so inserts ignore it."""

    def __init__(self, dim: int, ema: float) -> None:
        settings, self._width = TreeSettings(ema=ema), -(-dim // LANES) * LANES
        super().__init__(Nodes(self._width, settings.leaf_size, ArrayFolder()), settings, spreads=False)
        self._count = 0

    @staticmethod
    def grown(points: Array, ema: float) -> "MovingTree":
        tree, done = MovingTree(points.shape[1], ema=1), 0
        order = np.random.default_rng(0).permutation(len(points))
        while done < len(order):  # no batch outweighs the tree that routes it
            rows = order[done : done + min(max(done, _FIRST_BATCH), _LARGEST_BATCH)]
            tree.insert(tree._entries(points[rows], rows, 0), tidy=False)
            done += len(rows)
        tree.polish()
        tree._settings, tree._count = TreeSettings(ema=ema), len(points)
        return tree

    def __len__(self) -> int:
        return self._count

    def add(self, points: Array) -> None:
        """They get the usual bias."""
        bias = _biases(self.nodes.read(np.array([self.root]))[0]).mean() if self._count else 0
        while len(points):
            some, points = np.split(points, [max(self._count, _FIRST_BATCH)])
            self.insert(self._entries(some, self._count + np.arange(len(some)), bias), tidy=True)
            self._count += len(some)

    def move(self, rows: Array, points: Array, pushes: Array) -> None:
        """Gives some points, in rising order, new places, and adds to their biases. The labels above them follow."""
        nodes = leaves = np.unique(self._leaves_of(rows))
        for batch in in_batches(leaves):
            entries, _ = self.nodes.read(batch)
            places = rows.searchsorted(entries[:, REFERENCE]).clip(max=len(rows) - 1)
            places = places[moved := rows[places] == entries[:, REFERENCE]]
            entries[moved] = self._entries(points[places], rows[places], _biases(entries[moved]) + pushes[places])
            owners = np.repeat(batch, self.nodes.table[batch, COUNT])
            self.nodes.clear(batch)
            self.nodes.append(entries, owners)
        for _ in range(self.height):
            self._relabel(nodes)
            nodes = np.unique(self.nodes.table[nodes, PARENT])
        if len(leaves):
            random = np.random.default_rng(zlib.crc32(points.tobytes()))  # so that a resumed run draws the same
            drawn = np.unique(random.choice(leaves, len(rows) // _MOVES_A_REFILE + 1))
            parents = np.unique(self.nodes.table[drawn[:: self._settings.branching], PARENT])
            self._refile(drawn, 0)
            self._refile(parents[parents != NONE], 1)

    def nearest(self, queries: Array, k: int, beam: int) -> Array:
        """Points [Q, k] in no order, by their codes and biases. Places left over hold -1."""
        widths, found = np.array([k] + [beam] * self.height), np.full((len(queries), k), NONE)
        queries, pages, table = self._padded(queries), self.nodes.pages.data, self.nodes.table

        def work(start: int, stop: int) -> None:
            kernels.nearest(pages, table, self.root, widths, self._count, queries[start:stop], found[start:stop])

        in_parallel(work, len(queries), least=32)
        return found

    def to_words(self) -> Array:
        """Each node's level, count and entries, as int32."""
        table = self.nodes.table
        entries, _ = self.nodes.read(np.flatnonzero(table[:, LEVEL] != NONE))
        return np.concatenate(
            [[self.root, len(table)], table[:, LEVEL], table[:, COUNT], entries.ravel()], dtype=np.int32
        )

    @staticmethod
    def from_words(dim: int, ema: float, words: Array) -> "MovingTree":
        tree, (root, count) = MovingTree(dim, ema), words[:2].tolist()
        levels, counts, flat = np.split(words[2:], [count, 2 * count])
        nodes, entries = tree.nodes, flat.reshape(-1, tree.nodes.pages.data.shape[2])
        tree.root, tree._count = root, int(counts[levels == 0].sum())
        # The kernels trust the tree, and a checkpoint may be anyone's.
        owners, references = np.repeat(np.arange(count), counts), entries[:, REFERENCE]
        above = levels[owners] > 0
        if not (
            0 <= root < count
            and levels[root] == levels.max() < 32
            and counts.max() <= nodes.capacity
            and np.array_equal(np.sort(references[~above]), np.arange(tree._count))
            and np.array_equal(np.sort(np.append(references[above], root)), np.flatnonzero(levels != NONE))
            and np.array_equal(levels[references[above]] + 1, levels[owners[above]])
        ):
            raise InvalidInput("The memory layer's saved tree is damaged. Load another checkpoint.")
        nodes.create(count - 1, 0)
        nodes.table[:, LEVEL] = levels
        nodes.append(entries, owners)
        nodes.table[references[above], PARENT] = owners[above]
        nodes.destroy(np.flatnonzero(levels == NONE))
        return tree

    def _padded(self, points: Array) -> Array:
        wide = (
            points if points.shape[1] == self._width else np.pad(points, ((0, 0), (0, self._width - points.shape[1])))
        )
        return np.ascontiguousarray(wide, np.float32)

    def _entries(self, points: Array, rows: Array, biases: Array | float) -> Array:
        entries = codes.encode(self._padded(points))
        entries.view(np.float32)[:, SEARCH] = entries.view(np.float32)[:, ROUTE] + biases
        entries[:, REFERENCE] = rows
        return entries

    def _labels(self, nodes: Array, entries: Array, ends: Array, means: Array, variances: Array) -> Array:
        """A node has the mean of its entries' biases."""
        labels, sizes = super()._labels(nodes, entries, ends, means, variances), np.diff(ends, prepend=0)
        labels.view(np.float32)[:, SEARCH] += np.add.reduceat(_biases(entries), ends - sizes) / sizes
        return labels


def _biases(entries: Array) -> Array:
    return entries.view(np.float32)[:, SEARCH] - entries.view(np.float32)[:, ROUTE]
