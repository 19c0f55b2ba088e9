"""Every vector index of a store, opened and committed together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retro_mem.indexers import ExactIndex, Index
from retro_mem.indexers.backends import make_index
from retro_mem.storage.arrays import ArrayFolder
from retro_mem.storage.catalog import Table
from retro_mem.storage.documents import Record, addresses
from retro_mem.storage.draft import HIDDEN, Draft
from retro_mem.storage.manifest import Manifest
from retro_mem.storage.successors import Successors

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
        self.hidden = opened(HIDDEN, manifest.key_dim, "l2") if manifest.key_dim else None
        self.successors = Successors(table / "successors", folder)

    def tune(self, samples: Sequence[NDArray[Any]]) -> None:
        for index, sample in zip(self.public, samples, strict=True):
            index.tune(sample, NEIGHBORS, _RECALL)

    def add(self, record: Record, draft: Draft, tokens: NDArray[Any]) -> None:
        def extend(index: Index, name: int | str, count: int) -> None:
            batches = draft.keys(name, index.dim, count)
            index.extend((keys, record.address + start + np.arange(len(keys))) for start, keys in batches)

        for number, index in enumerate(self.private if record.private else self.public):
            extend(index, number, record.tokens)
        if self.hidden is not None and record.role is None:
            extend(self.hidden, HIDDEN, record.tokens - 1)  # nothing follows the last token
            self.successors.add(record.address, tokens)

    def remove(self, table: Table, records: Sequence[Record]) -> None:
        for index in self._by_name.values():
            index.discard(addresses(records))
        for record in records:
            if self.hidden is not None and record.role is None:
                Successors.remove(table / "successors", record.address, record.tokens)

    def commit(self, table: Table) -> None:
        for name, index in self._by_name.items():
            index.commit(table / name, self._folder)
        self.successors.commit(table / "successors")

    def settle(self) -> None:
        for index in self._by_name.values():
            index.settle()

    @staticmethod
    def sweep(table: Table, folder: ArrayFolder, manifest: Manifest) -> None:
        """Frees what the latest commit does not name. The caller must keep writers out."""
        heads = range(len(manifest.profile.key_heads))
        names = [HIDDEN, "successors", *(f"{kind}-{number}" for kind in ("index", "private") for number in heads)]
        folder.sweep((table / name).get(b"state") for name in names)
        Successors.sweep(table / "successors", folder)
