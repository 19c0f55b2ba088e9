"""The two steps of the tree's upkeep that a GPU can take over."""

import numpy as np

from retro_mem.indexers.tree.nodes import Nodes
from retro_mem.indexers.tree.settings import TreeSettings
from retro_mem.kernels import codes
from retro_mem.kernels import tree as kernels
from retro_mem.kernels.jit import Array, in_parallel


class Steps:
    def route(self, nodes: Nodes, root: int, widths: Array, level: int, points: Array) -> Array:
        """The node of `level` that each point should join, and the runner-up [N, 2]."""
        targets, pages, table = np.empty((len(points), 2), np.int64), nodes.pages.data, nodes.table

        def work(start: int, stop: int) -> None:
            kernels.route(pages, table, root, widths, level, points[start:stop], targets[start:stop])

        in_parallel(work, len(points), least=256)
        return targets

    def follow(
        self, entries: Array, ends: Array, labels: Array, biases: Array, settings: TreeSettings, usual: float
    ) -> tuple[Array, Array, Array]:
        """For each run of entries: its label moved toward their mean, its bias toward the usual load, its variance."""
        means, variances = codes.summarize(codes.decode(entries), ends)
        if settings.ema < 1 or settings.balance:
            means += (1 - settings.ema) * (labels - means)
            biases = biases + settings.balance * variances * np.sign(usual - np.diff(ends, prepend=0))
        return means, biases, variances
