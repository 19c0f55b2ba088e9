"""The token that follows each address: what kNN-LM predicts from a neighbor."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.table import Table, number_key


class Successors:
    """One array holds those of all documents. Each of `runs` is an address, and the place in it where that lies."""

    def __init__(self, table: Table, folder: ArrayFolder) -> None:
        self._folder = folder
        self.clear()
        if saved := table.get_json(b"state"):
            self._tokens = folder.open(saved, np.uint32)
            if "runs" in saved:  # format 2 has one run, with room for every address
                self._runs = [folder.open(part, np.int64) for part in saved["runs"]]

    def __len__(self) -> int:
        """With those of forgotten documents."""
        return len(self._tokens)

    def __getitem__(self, addresses: NDArray[np.int64]) -> NDArray[np.uint32]:
        """An address of -1 gets any token."""
        return self._tokens.data[self._places(np.maximum(addresses, 0))]

    def clear(self) -> None:
        self._tokens = self._folder.new("successors", np.uint32)
        self._runs = [self._folder.new("runs", np.int64) for _ in range(2)]

    def add(self, address: int, tokens: NDArray[Any]) -> None:
        """Of a document that starts at `address`, past all that are here."""
        for array, value in zip(self._runs, (address, len(self._tokens)), strict=True):
            array.append(np.array([value] if len(array) else [0, value]))
        self._tokens.append(tokens[1:])

    def keep_only(self, table: Table, spans: Iterable[range]) -> None:
        """Moves to new arrays, with just the documents that have these addresses."""
        old = copy.copy(self)
        self.clear()
        (table / "removed").clear()
        for span in spans:
            self.add(span.start, np.append(0, old[np.arange(span.start, span.stop - 1)]))

    def commit(self, table: Table) -> None:
        runs = [self._folder.save("runs", array) for array in self._runs]
        table.put_json(b"state", {**self._folder.save("successors", self._tokens, changes=True), "runs": runs})

    def is_intact(self) -> bool:
        return all(array.is_intact() for array in self._runs)

    def remove(self, table: Table, address: int, tokens: int) -> None:
        """The tokens stay until `sweep`, since the commit may yet fail."""
        (table / "removed").put_json(number_key(int(self._places(np.array(address)))), tokens - 1)

    def _places(self, addresses: NDArray[np.int64]) -> NDArray[np.int64]:
        starts, places = (array.data for array in self._runs)
        runs = starts.searchsorted(addresses, "right") - 1
        return addresses - starts[runs] + places[runs] if len(starts) else addresses

    @staticmethod
    def sweep(table: Table, folder: ArrayFolder) -> None:
        """Writes over what committed removals left. The caller must keep writers out."""
        if removed := list((table / "removed").scan()):
            array = Successors(table, folder)._tokens
            for place, tokens in removed:
                array.data[int.from_bytes(place, "big") :][: int(tokens)] = 0
            array.sync()
            (table / "removed").clear()
