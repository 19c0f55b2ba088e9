"""The tree's shape under inserts and deletes: filing, splitting, merging, relabelling and refiling.

All leaves are at one depth, as in a B-tree, so no input can make the tree deep. A node's label is an entry of its
parent. Every step works on many nodes of one level at once.
"""

import numpy as np

from retro_mem.indexers.tree.nodes import NONE, Nodes
from retro_mem.indexers.tree.settings import TreeSettings
from retro_mem.indexers.tree.steps import Steps
from retro_mem.kernels import codes
from retro_mem.kernels.codes import REFERENCE, ROUTE, SEARCH
from retro_mem.kernels.jit import Array
from retro_mem.kernels.simd import LANES
from retro_mem.kernels.tree import COUNT, LEVEL, PARENT
from retro_mem.storage.arrays import GrowingArray

_NODES_AT_ONCE = 256
_REFILED_A_SPLIT = 3


class Tree:
    """With `spreads`, a label's SEARCH field is how far its keys lie from it; otherwise it is -|label|²/2."""

    def __init__(self, nodes: Nodes, settings: TreeSettings, spreads: bool, root: int | None = None) -> None:
        self.nodes, self.steps = nodes, Steps()
        self._settings, self._spreads = settings, spreads
        self.root = int(nodes.create(1, level=0)[0]) if root is None else root
        self._random = np.random.default_rng(len(nodes.table))
        self._leaf_of: GrowingArray | None = None  # by row of the log; made when it is first needed

    @property
    def height(self) -> int:
        return int(self.nodes.table[self.root, LEVEL])

    def insert(self, entries: Array, tidy: bool) -> None:
        """New labels draw keys from older nodes too. With `tidy`, each split pays for refiling a few of those."""
        divided = self._file(entries, self._route(codes.decode(entries), 0, self._settings.epsilon), 0)
        for level, nodes in divided.items():
            self._refile(nodes, level)
        if tidy and divided:
            drawn = self._random.integers(len(self.nodes.table), size=len(divided[0]) // 2 * _REFILED_A_SPLIT)
            self._refile(np.unique(drawn), 0)
            parents = self.nodes.table[drawn[::_REFILED_A_SPLIT], PARENT]
            self._refile(np.unique(parents[parents != NONE]), 1)

    def polish(self) -> None:
        """One round of Lloyd's algorithm on each level, from the leaves up."""
        for level in range(self.height):
            self._relabel(self.nodes.at_level(level))
            self._refile(self.nodes.at_level(level), level)
            self._relabel(self.nodes.at_level(level))

    def _leaves_of(self, rows: Array) -> Array:
        if self._leaf_of is None:
            self._leaf_of = GrowingArray(np.int32)
            for leaves in in_batches(self.nodes.at_level(0)):
                references = self.nodes.references(leaves)
                self._adopt(references[references != NONE], np.repeat(leaves, self.nodes.table[leaves, COUNT]), 0)
        return self._leaf_of.data[rows]

    def delete(self, rows: Array) -> None:
        order = np.argsort(owners := self._leaves_of(rows), kind="stable")
        rows, owners = rows[order], owners[order]
        touched = np.unique(owners)
        for leaves in in_batches(touched):
            self._take_out(leaves, rows[owners.searchsorted(leaves[0]) : owners.searchsorted(leaves[-1], "right")])
        self._merge(touched, level=0)

    def _refile(self, nodes: Array, level: int) -> None:
        """Moves those entries of some nodes that lie nearer another label of the level."""
        for batch in in_batches(nodes) if self._settings.refile else ():
            batch = batch[(self.nodes.table[batch, LEVEL] == level) & (batch != self.root)]
            if not len(batch):
                continue
            entries, _ = self.nodes.read(batch)
            points, owners = codes.decode(entries), np.repeat(batch, self.nodes.table[batch, COUNT])
            targets = self._route(points, level)
            moves = np.flatnonzero(targets != owners)
            # The beam can miss the present label, and equal keys tie everywhere, so a move must be a real gain.
            there, here = (self._distances(points[moves], side[moves]) for side in (targets, owners))
            moves = moves[there < 0.999 * here]
            if len(moves):
                sources = np.unique(owners[moves])
                self._take_out(sources, entries[moves, REFERENCE])
                self._file(entries[moves], targets[moves], level)
                self._merge(sources, level)

    def _relabel(self, nodes: Array) -> None:
        """Moves each label toward the mean of its node's entries, and each bias toward an even load."""
        remembers = self._settings.ema < 1 or self._settings.balance
        for batch in in_batches(nodes[(nodes != self.root) & (self.nodes.table[nodes, COUNT] > 0)]):
            entries, ends = self.nodes.read(batch)
            places, biases = self._label_places(batch), np.zeros(len(batch), np.float32)
            labels = np.zeros((len(batch), 4 * (entries.shape[1] - codes.FIELDS)), np.float32)
            if remembers:
                labels = codes.decode(old := self.nodes.entries_at(*places))
                biases = old.view(np.float32)[:, ROUTE] - codes.encode(labels).view(np.float32)[:, ROUTE]
            usual = 2 / 3 * self._limit(self.nodes.table[batch[0], LEVEL])
            labels, biases, variances = self.steps.follow(entries, ends, labels, biases, self._settings, usual)
            new = self._labels(batch, entries, ends, labels, variances)
            new.view(np.float32)[:, ROUTE] += biases
            self.nodes.overwrite(new, *places)

    def _limit(self, level: int) -> int:
        return self._settings.branching if level else self.nodes.capacity

    def _route(self, points: Array, level: int, epsilon: float = 0) -> Array:
        widths = np.full(self.height + 1, self._settings.insert_beam)
        widths[: level + 2] = 2
        targets = self.steps.route(self.nodes, self.root, widths, level, points)
        explores = self._random.random(len(points)) < epsilon
        return np.where(explores, targets[:, 1], targets[:, 0])

    def _file(self, entries: Array, targets: Array, level: int) -> dict[int, Array]:
        """Puts entries into their targets, and splits those that overflow. Returns the split nodes of each level."""
        nodes, which, arrivals = np.unique(targets, return_inverse=True, return_counts=True)
        before = self.nodes.table[nodes, COUNT]
        # The root may fill its page: every search scans it, and one level less is the better trade.
        limit = self.nodes.capacity if level == self.height else self._limit(level)
        fits = before + arrivals <= limit
        placed = fits[which]
        self._append(entries[placed], targets[placed], level)
        # A label follows a leaf once for each tile that it gains, which spares most inserts a copy of the parent.
        self._relabel(nodes[fits & ((level > 0) | ((before + arrivals) // LANES > before // LANES))])
        return {} if fits.all() else self._split(nodes[~fits], entries[~placed], targets[~placed], level)

    def _split(self, nodes: Array, arrivals: Array, targets: Array, level: int) -> dict[int, Array]:
        held, _ = self.nodes.read(nodes)
        owners = np.concatenate([np.repeat(nodes, self.nodes.table[nodes, COUNT]), targets])
        order = np.argsort(owners, kind="stable")
        entries, owners = np.concatenate([held, arrivals])[order], owners[order]
        points = codes.decode(entries)
        order, ends = codes.split(points, owners.searchsorted(nodes, "right"), self._limit(level))
        entries, origins = entries[order], owners[ends - 1]

        # Each node keeps its first cluster. The others become its siblings.
        parts, is_new = origins.copy(), np.diff(origins, prepend=NONE) == 0
        parts[is_new] = self.nodes.create(int(is_new.sum()), level)
        labels = self._labels(parts, entries, ends, *codes.summarize(points[order], ends))
        if nodes[0] == self.root:
            self.root = int(self.nodes.create(1, level + 1)[0])
            self._append(labels[:1], np.array([self.root]), level + 1)
        self.nodes.clear(nodes)
        self._append(entries, np.repeat(parts, np.diff(ends, prepend=0)), level)
        self.nodes.overwrite(labels[~is_new], *self._label_places(nodes))
        return {level: parts, **self._file(labels[is_new], self.nodes.table[origins[is_new], PARENT], level + 1)}

    def _merge(self, nodes: Array, level: int) -> None:
        """Dissolves those of `nodes` that have become small, and inserts their entries anew."""
        least = max(2, self._limit(level) // 8) if self._settings.merge else 1
        counts = self.nodes.table[nodes, COUNT]
        small = nodes[(counts < least) & (nodes != self.root)]
        if len(small) and len(small) == len(self.nodes.at_level(level)):
            small = np.delete(small, self.nodes.table[small, COUNT].argmax())
        if len(small):
            entries, _ = self.nodes.read(small)
            parents = np.unique(self.nodes.table[small, PARENT])
            self._take_out(parents, small)
            self.nodes.destroy(small)
            self._merge(parents, level + 1)
            self._file(entries, self._route(codes.decode(entries), level), level)
        while self.height > level and self.nodes.table[self.root, COUNT] == 1:
            top = np.array([self.root])
            self.root = int(self.nodes.references(top)[0, 0])
            self.nodes.table[self.root, PARENT] = NONE
            self.nodes.destroy(top)

    def _take_out(self, nodes: Array, references: Array) -> None:
        entries, _ = self.nodes.read(nodes)
        owners = np.repeat(nodes, self.nodes.table[nodes, COUNT])
        stays = ~np.isin(entries[:, REFERENCE], references)
        self.nodes.clear(nodes)
        self.nodes.append(entries[stays], owners[stays])
        self._relabel(nodes)

    def _append(self, entries: Array, owners: Array, level: int) -> None:
        self.nodes.append(entries, owners)
        self._adopt(entries[:, REFERENCE], owners, level)

    def _adopt(self, references: Array, owners: Array, level: int) -> None:
        if level > 0:
            self.nodes.table[references, PARENT] = owners
        elif self._leaf_of is not None and len(references):
            self._leaf_of.extend(max(0, int(references.max()) + 1 - len(self._leaf_of)))
            self._leaf_of.data[references] = owners

    def _labels(self, nodes: Array, entries: Array, ends: Array, means: Array, variances: Array) -> Array:
        labels = codes.encode(means)
        fields, sizes = labels.view(np.float32), np.diff(ends, prepend=0)
        if self._spreads:
            within = np.add.reduceat(entries.view(np.float32)[:, SEARCH] ** 2, ends - sizes) / sizes
            fields[:, SEARCH] = np.sqrt(variances + within)
        else:
            fields[:, SEARCH] = fields[:, ROUTE]
        labels[:, REFERENCE] = nodes
        return labels

    def _label_places(self, nodes: Array) -> tuple[Array, Array]:
        parents = self.nodes.table[nodes, PARENT]
        return parents, (self.nodes.references(parents) == nodes[:, None]).argmax(1)

    def _distances(self, points: Array, nodes: Array) -> Array:
        """Squared, from each point to its node's label."""
        distinct, which = np.unique(nodes, return_inverse=True)
        gaps = points - codes.decode(self.nodes.entries_at(*self._label_places(distinct)))[which]
        distances: Array = np.einsum("nd,nd->n", gaps, gaps)
        return distances


def in_batches(nodes: Array) -> list[Array]:
    return [nodes[start : start + _NODES_AT_ONCE] for start in range(0, len(nodes), _NODES_AT_ONCE)]
