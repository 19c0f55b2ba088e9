"""Every vector index of a store, opened and committed together."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retro_mem.indexers import ExactIndex, Index
from retro_mem.indexers.backends import make_index
from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.contents import Contents
from retro_mem.storage.documents import PART_TOKENS, Record, addresses, parts_of
from retro_mem.storage.draft import Draft
from retro_mem.storage.files import damaged
from retro_mem.storage.manifest import Manifest
from retro_mem.storage.successors import Successors
from retro_mem.storage.table import Table

NEIGHBORS = 128  # keys that each query of a retrieval head fetches
_RECALL = 0.95


class Indexes:
    """`public` and `private` have an index for each of the profile's key heads. `hidden` holds the kNN-LM keys.

    Private turns are kept apart, so that an ordinary search needs no filter. They are searched one conversation at
    a time, which a scan does best.
    """

    def __init__(self, table: Table, folder: ArrayFolder, manifest: Manifest, backend: str, rebuild: bool) -> None:
        self._folder = folder
        self._by_name: dict[str, Index] = {}

        def opened(name: str, dim: int, metric: str, exact: bool = False) -> Index:
            options = {} if rebuild else (table / name).get_json(b"state", {}).get("options", {})
            index = ExactIndex(dim, metric) if exact else make_index(backend, dim, metric, **options)
            self._by_name[name] = index.restore(table / name, folder, rebuild)
            return index

        heads, dim = range(len(manifest.profile.key_heads)), manifest.model.head_dim
        self.public = [opened(f"index-{number}", dim, "ip") for number in heads]
        self.private = [opened(f"private-{number}", dim, "ip", exact=True) for number in heads]
        self.hidden = opened("hidden", manifest.key_dim, "l2") if manifest.key_dim else None
        self.successors = Successors(table / "successors", folder)

    def tune(self, samples: Sequence[NDArray[Any]]) -> None:
        for index, sample in zip(self.public, samples, strict=True):
            index.tune(sample, NEIGHBORS, _RECALL)

    def samples(self) -> list[NDArray[Any]]:
        """What `tune` was given."""
        return [index.target.queries for index in self.public if index.target]

    def add(self, record: Record, draft: Draft, tokens: NDArray[Any]) -> None:
        for part in parts_of(record.tokens):
            keys, start = draft.keys(part), record.address + part * PART_TOKENS
            for index, columns, stop in self._holders(record):
                count = min(len(keys), stop - start)
                index.extend([(keys[:count, columns], np.arange(start, start + count))])
        if self.hidden is not None and record.role is None:
            self.successors.add(record.address, tokens)

    def keys(self, record: Record, span: range) -> NDArray[np.float32]:
        """As in a `Shard`, for some of a record's addresses."""
        keys = np.zeros((len(span), sum(index.dim for index in (*self.public, self.hidden) if index is not None)), "f4")
        for index, columns, stop in self._holders(record):
            keys[: stop - span.start, columns] = index.get(range(span.start, min(span.stop, stop)))
        return keys

    def _holders(self, record: Record) -> Iterator[tuple[Index, slice, int]]:
        """Each index that has keys of a record, with their columns in a shard and the address at which they stop."""
        heads, stop = self.private if record.private else self.public, record.addresses.stop
        for number, index in enumerate(heads):
            yield index, slice(number * index.dim, (number + 1) * index.dim), stop
        if self.hidden is not None and record.role is None:
            yield self.hidden, slice(-self.hidden.dim, None), stop - 1  # nothing follows the last token

    def remove(self, table: Table, records: Sequence[Record]) -> None:
        for index in self._by_name.values():
            index.discard(addresses(records))
        for record in records:
            if self.hidden is not None and record.role is None:
                self.successors.remove(table / "successors", record.address, record.tokens)

    def commit(self, table: Table, contents: Contents, afresh: bool) -> None:
        for name, index in self._by_name.items():
            if afresh:  # or what an earlier tree made of forgotten keys could stay
                (table / name).clear()
            index.commit(table / name, self._folder)
        if self.hidden is not None and (afresh or len(self.successors) > 2 * len(self.hidden) + PART_TOKENS):
            self.successors.keep_only(table / "successors", (r.addresses for r in contents.records() if not r.role))
        self.successors.commit(table / "successors")

    def require_intact(self) -> None:
        for index in self._by_name.values():
            index.require_intact()
        if not self.successors.is_intact():
            raise damaged(f"A file of runs in {self._folder.path}")

    def settle(self) -> None:
        for index in self._by_name.values():
            index.settle()

    @staticmethod
    def sweep(table: Table, folder: ArrayFolder, manifest: Manifest) -> None:
        """Frees what the latest commit does not name. The caller must keep writers out."""
        heads = range(len(manifest.profile.key_heads))
        names = ["hidden", "successors", *(f"{kind}-{number}" for kind in ("index", "private") for number in heads)]
        folder.sweep((table / name).get(b"state") for name in names)
        Successors.sweep(table / "successors", folder)
