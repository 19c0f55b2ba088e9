"""Where the tree's entries are kept: copy-on-write pages under a table of nodes."""

from typing import Any

import numpy as np

from retro_mem.kernels.codes import FIELDS, REFERENCE
from retro_mem.kernels.jit import Array
from retro_mem.kernels.simd import LANES
from retro_mem.kernels.tree import COUNT, LEVEL, PAGE, PARENT, read_entries, write_entries
from retro_mem.storage.arrays import ArrayFolder, GrowingArray
from retro_mem.storage.files import checksum, damaged
from retro_mem.storage.table import Table

NONE = -1


class Nodes:
    """Each node has one page. An entry that was committed is never overwritten: the page is copied first.

    Appending needs no copy, since a reader stops at the count that it loaded.
    """

    def __init__(self, code_dim: int, capacity: int, folder: ArrayFolder, saved: Any = None) -> None:
        shape = (capacity // LANES, code_dim // 4 + FIELDS, LANES)
        self.capacity = capacity
        self.pages = folder.open(saved, np.int32, shape) if saved else folder.new("pages", np.int32, shape)
        self._table = GrowingArray(np.int32, (4,))
        self._committed = GrowingArray(np.bool_)
        self._free_pages: list[int] = []
        self._free_nodes: list[int] = []
        self.changed: set[int] | None = None  # noted only for a copy that follows them
        self._summed = np.empty((0, 3), np.uint32)  # each node's page and count when it was saved, and its checksum

    @property
    def table(self) -> Array:
        return self._table.data

    def at_level(self, level: int) -> Array:
        return np.flatnonzero(self.table[:, LEVEL] == level)

    def create(self, count: int, level: int) -> Array:
        nodes = _take(self._free_nodes, self._table, count)
        self.table[nodes] = 0, 0, NONE, level
        self.table[nodes, PAGE] = self._new_pages(count)
        self._note(nodes)
        return nodes

    def destroy(self, nodes: Array) -> None:
        pages = self.table[nodes, PAGE]
        self._free_pages += pages[~self._committed.data[pages]].tolist()
        self._free_nodes += nodes.tolist()
        self.table[nodes] = 0, 0, NONE, NONE
        self._note(nodes)

    def read(self, nodes: Array) -> tuple[Array, Array]:
        """The entries of some nodes, one node after another, and where each node's end."""
        ends = np.cumsum(self.table[nodes, COUNT], dtype=np.int64)
        return read_entries(self.pages.data, self.table[nodes]), ends

    def references(self, nodes: Array) -> Array:
        """What each slot refers to [N, capacity], or NONE past a node's count."""
        references = self.pages.data[self.table[nodes, PAGE], :, REFERENCE].reshape(len(nodes), self.capacity)
        return np.where(np.arange(self.capacity) < self.table[nodes, COUNT, None], references, NONE)

    def entries_at(self, owners: Array, slots: Array) -> Array:
        return np.ascontiguousarray(self.pages.data[self.table[owners, PAGE], slots // LANES, :, slots % LANES])

    def append(self, entries: Array, owners: Array) -> None:
        """Adds each entry to its owner, which must have room."""
        write_entries(self.pages.data, self.table, entries, owners.astype(np.int64))
        self._note(owners)

    def clear(self, nodes: Array) -> None:
        self._make_writable(nodes, copy=False)
        self.table[nodes, COUNT] = 0

    def overwrite(self, entries: Array, owners: Array, slots: Array) -> None:
        self._make_writable(np.unique(owners), copy=True)
        self.pages.data[self.table[owners, PAGE], slots // LANES, :, slots % LANES] = entries

    def save(self, table: Table, folder: ArrayFolder) -> Any:
        table.put_large("nodes", self.table.tobytes())
        saved, at_home = folder.save("pages", self.pages, changes=True), False
        if self.pages.path is not None and self.pages.path.parent == folder.path:
            self._committed.data[self._pages_in_use()] = at_home = True
        # Committed entries never change in place, so a node with its old page and count has its old checksum.
        summed = np.pad(self._summed[: len(self._summed) * at_home], ((0, len(self.table)), (0, 0)))[: len(self.table)]
        changed = np.flatnonzero((summed[:, :2] != self.table[:, [PAGE, COUNT]]).any(1))
        summed[changed] = np.column_stack([self.table[changed][:, [PAGE, COUNT]], self._checksums(changed)])
        table.put_large("checksums", summed.tobytes())
        self._summed = summed if at_home else self._summed
        return saved

    def load(self, table: Table) -> None:
        self._table.append(np.frombuffer(table.get_large("nodes"), np.int32).reshape(-1, 4))
        self._summed = np.frombuffer(table.get_large("checksums"), np.uint32).reshape(-1, 3)
        most = np.empty(4, np.int64)  # the kernels trust the table
        most[[PAGE, COUNT, PARENT, LEVEL]] = len(self.pages) - 1, self.capacity, len(self.table) - 1, 32
        if (self.table > most).any() or (self.table[:, [PAGE, COUNT]] < 0).any() or (self.table < NONE).any():
            raise damaged(self.pages.path, "the catalog has nodes that lie outside it")
        self._committed.extend(len(self.pages))
        self._free_nodes = self.at_level(NONE).tolist()
        self.settle()

    def is_intact(self) -> bool:
        return self._checksums(np.arange(len(self._summed))) == self._summed[:, 2].tolist()

    def _checksums(self, nodes: Array) -> list[int]:
        return [checksum(read_entries(self.pages.data, self.table[node : node + 1])) for node in nodes.tolist()]

    def settle(self) -> None:
        """Frees the pages that only earlier commits used. The table must be as it was last committed."""
        self._committed.data[:] = False
        self._committed.data[self._pages_in_use()] = True
        self._free_pages = np.flatnonzero(~self._committed.data).tolist()

    def _note(self, nodes: Array) -> None:
        if self.changed is not None:
            self.changed.update(np.unique(nodes).tolist())

    def _pages_in_use(self) -> Array:
        return self.table[self.table[:, LEVEL] != NONE, PAGE]

    def _new_pages(self, count: int) -> Array:
        pages = _take(self._free_pages, self.pages, count)
        self._committed.extend(len(self.pages) - len(self._committed))[:] = False
        return pages

    def _make_writable(self, nodes: Array, copy: bool) -> None:
        self._note(nodes)
        nodes = nodes[self._committed.data[self.table[nodes, PAGE]]]
        if len(nodes):
            pages = self._new_pages(len(nodes))
            if copy:
                self.pages.data[pages] = self.pages.data[self.table[nodes, PAGE]]
            self.table[nodes, PAGE] = pages


def _take(free: list[int], array: GrowingArray, count: int) -> Array:
    """Rows of `array` to use: free ones first, then new ones."""
    rows = [free.pop() for _ in range(min(count, len(free)))]
    first = len(array)
    array.extend(count - len(rows))
    return np.array([*rows, *range(first, len(array))], np.int64)
