"""The token that follows each address: what kNN-LM predicts from a neighbor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.catalog import Table, number_key


class Successors:
    def __init__(self, table: Table, folder: ArrayFolder) -> None:
        self._folder, saved = folder, table.get_json(b"state")
        self.array = folder.open(saved, np.uint32) if saved else folder.new("successors", np.uint32)

    def add(self, address: int, tokens: NDArray[Any]) -> None:
        """Of a document that starts at `address`, past all that are here."""
        self.array.extend(address - len(self.array))[:] = 0
        self.array.append(tokens[1:])

    def commit(self, table: Table) -> None:
        table.put_json(b"state", self._folder.save("successors", self.array))

    @staticmethod
    def remove(table: Table, address: int, tokens: int) -> None:
        """The tokens stay until `sweep`, since the commit may yet fail."""
        (table / "removed").put_json(number_key(address), tokens)

    @staticmethod
    def sweep(table: Table, folder: ArrayFolder) -> None:
        """Writes over what committed removals left. The caller must keep writers out."""
        if removed := list((table / "removed").scan()):
            array = Successors(table, folder).array
            for address, tokens in removed:
                array.data[int.from_bytes(address, "big") :][: int(tokens)] = 0
            array.sync()
            (table / "removed").clear()
