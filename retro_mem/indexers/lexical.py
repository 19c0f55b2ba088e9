"""An inverted index in the catalog. Adding or deleting a document touches only that document's terms."""

from dataclasses import dataclass

import numpy as np

from retro_mem.indexers.terms import find_terms
from retro_mem.kernels.jit import Array
from retro_mem.storage.table import Table, number_key


@dataclass(frozen=True)
class Postings:
    """A document's distinct terms, and its token positions for each: term i has positions[ends[i - 1] : ends[i]]."""

    terms: Array
    ends: Array
    positions: Array

    @staticmethod
    def of(text: str, token_starts: Array) -> "Postings":
        words, pairs = find_terms(text)
        hashes = np.concatenate([words.hashes, pairs.hashes])
        order = np.argsort(hashes, kind="stable")
        tokens = np.searchsorted(token_starts[:-1], np.concatenate([words.places, pairs.places]), side="right")
        terms, counts = np.unique(hashes, return_counts=True)
        return Postings(terms, np.cumsum(counts), (tokens - 1).clip(min=0).astype("<u4")[order])


class LexicalIndex:
    """Maps a term and a document's first address to the term's positions in that document."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def add(self, address: int, postings: Postings) -> None:
        start, suffix = 0, number_key(address)
        for term, end in zip(postings.terms.tolist(), postings.ends.tolist(), strict=True):
            self._table.put(number_key(term) + suffix, postings.positions[start:end].tobytes())
            start = end

    def delete(self, address: int, terms: Array | None) -> None:
        """Without the document's terms, it reads the whole index."""
        suffix = number_key(address)
        if terms is None:
            keys = [key for key, _ in self._table.scan() if key.endswith(suffix)]
        else:
            keys = [number_key(term) + suffix for term in terms.tolist()]
        for key in keys:
            self._table.delete(key)

    def occurrences(self, term: int) -> Array:
        """The term's addresses, in order."""
        found = list(self._table.scan(number_key(term)))
        firsts = np.frombuffer(b"".join(address for address, _ in found), ">i8")
        positions = np.frombuffer(b"".join(positions for _, positions in found), "<u4")
        addresses: Array = np.repeat(firsts, [len(positions) // 4 for _, positions in found]) + positions
        return addresses.astype(np.int64)
