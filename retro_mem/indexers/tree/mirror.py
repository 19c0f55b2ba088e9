"""Copies of a tree and of its keys on a GPU, which follow the originals by what has changed."""

import numpy as np
import torch
from torch import Tensor

from retro_mem.indexers.log import KeyLog
from retro_mem.indexers.tree.nodes import NONE, Nodes
from retro_mem.kernels.jit import Array
from retro_mem.kernels.tree import COUNT, LEVEL, PAGE

GROWTH = 1.25  # a copy that is full is made again with this much room
_PAGES_AT_ONCE = 4096


def sent(array: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)


class NodeMirror:
    """`pages` has all inner nodes, and the leaves if they are wanted. `table` is as the kernels take it."""

    def __init__(self, nodes: Nodes, device: torch.device) -> None:
        self.nodes, self._device = nodes, device
        self._places = np.empty(0, np.int32)
        self._stale = np.empty(0, np.bool_)
        self._has_leaves = False
        self.pages = self._new_pages(0)
        self.table = torch.empty(0, 2, dtype=torch.int32, device=device)
        self.fullest: list[int] = []  # the highest count on each level
        self.leaf_counts = np.empty(0, np.int64)  # the keys in the smallest leaf, in the two smallest, and so on
        nodes.changed = set(range(len(nodes.table)))

    def refresh(self, leaves: bool) -> None:
        nodes, table = self.nodes, self.nodes.table
        if not nodes.changed and (self._has_leaves or not leaves):
            return
        more = len(table) - len(self._places)
        self._places, self._stale = (
            np.pad(self._places, (0, more), constant_values=NONE),
            np.pad(self._stale, (0, more)),
        )
        self._stale[list(nodes.changed or ())], nodes.changed = True, set()
        wanted = table[:, LEVEL] >= (0 if leaves else 1)
        new, used = np.flatnonzero(wanted & (self._places == NONE)), int(self._places.max()) + 1
        if used + len(new) > len(self.pages):
            new, used, self._places[:] = np.flatnonzero(wanted), 0, NONE
            del self.pages  # first, so that the two are never held at once
            self.pages = self._new_pages(int(GROWTH * len(new)) + 1)
        self._places[new], self._stale[new] = used + np.arange(len(new)), True
        stale = np.flatnonzero(wanted & self._stale)
        for start in range(0, len(stale), _PAGES_AT_ONCE):
            some = stale[start : start + _PAGES_AT_ONCE]
            self.pages[sent(self._places[some], self._device)] = sent(nodes.pages.data[table[some, PAGE]], self._device)
        self._stale[stale], self._has_leaves = False, leaves
        self.table = sent(np.column_stack([self._places, table[:, COUNT] * wanted]), self._device)
        self.fullest = [int(table[nodes.at_level(level), COUNT].max()) for level in range(table[:, LEVEL].max() + 1)]
        self.leaf_counts = np.sort(table[nodes.at_level(0), COUNT]).cumsum()

    def fetch(self, leaves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pages and a table for just some leaves, read from the host or its disk, and their numbers in that table."""
        distinct, numbers = leaves.clamp(min=0).unique(return_inverse=True)
        rows = self.nodes.table[distinct.cpu().numpy()]
        table = np.column_stack([np.arange(len(rows), dtype=np.int32), rows[:, COUNT]])
        pages = sent(self.nodes.pages.data[rows[:, PAGE]], self._device)
        return pages, sent(table, self._device), numbers.where(leaves >= 0, NONE).to(torch.int32)

    def _new_pages(self, count: int) -> Tensor:
        return torch.empty(count, *self.nodes.pages.data.shape[1:], dtype=torch.int32, device=self._device)


class KeyMirror:
    """The log's keys and ids, and which rows are alive."""

    def __init__(self, log: KeyLog, device: torch.device) -> None:
        self.log, self._device = log, device
        self._rows = self._dead = 0
        self._live: Tensor | None = None
        self._allot(0)

    def refresh(self) -> None:
        log, (rows, dead, _) = self.log, self.log.bookmark()
        if rows > len(self.keys):
            del self.keys
            self._allot(int(GROWTH * rows))
        if (rows, dead) != (self._rows, self._dead):
            for some in log.chunks(np.arange(self._rows, rows)):
                span = slice(int(some[0]), int(some[-1]) + 1)
                self.keys[span], self.ids[span] = (sent(part.data[span], self._device) for part in (log.keys, log.ids))
            self._rows, self._dead, self._live = rows, dead, None

    @property
    def live_rows(self) -> Tensor:
        self._live = sent(self.log.live_rows(), self._device) if self._live is None else self._live
        return self._live

    def _allot(self, rows: int) -> None:
        self.keys = torch.empty(rows, self.log.dim, dtype=torch.float32, device=self._device)
        self.ids = torch.empty(rows, dtype=torch.int64, device=self._device)
        self._rows = 0
