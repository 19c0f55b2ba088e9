"""Checks every file of a store against its checksum."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from retro_mem.errors import StoreError
from retro_mem.storage.documents import DATA, Record, folder_name
from retro_mem.storage.manifest import read_marker
from retro_mem.store.snapshot import Snapshot
from retro_mem.store.store import Store

_RESTORE = "Restore the store from a copy. `retro-mem export` may still save its texts."
_FORGET = "Forget that document, and add it again."
_REREAD = "`retro-mem rebuild STORE -m MODEL` reads the stored text again."
_RECACHE = "`retro-mem add STORE --cache-size 0` empties the cache."
_ADVICE = " `retro-mem verify` says"


@dataclass(frozen=True)
class Damage:
    """`document` is the id that it affects, if it is only one."""

    problem: str
    remedy: str
    document: str | None = None


def damage_at(path: Path) -> list[Damage]:
    """Also of a store that is too damaged to open."""
    read_marker(path)
    try:
        with closing(Store(path)) as store:
            return store.read(damage_in)
    except StoreError as error:
        return [Damage(_problem(error), "Restore the store from a copy.")]


def damage_in(store: Snapshot) -> list[Damage]:
    if not store.table.is_intact():  # nothing that it says can be trusted then
        return [Damage(f"The catalog of {store.path} does not match its checksum.", _RESTORE)]
    records = store.contents.records()
    found = [damage for record in records for damage in _of_document(store, record)]
    try:
        store.indexes.require_intact()
        hurt = {damage.document for damage in found}
        for record in records:
            if store.indexes.hidden is not None and record.role is None and record.id not in hurt:
                successors = store.indexes.successors[np.arange(record.address, record.addresses.stop - 1)]
                if not np.array_equal(successors, store.open(record).tokens[1:]):
                    raise StoreError(f"The successors in {store.path / 'indexes'} differ from the stored tokens.")
    except StoreError as error:
        found.append(Damage(_problem(error), _REREAD))
    return found


def _of_document(store: Snapshot, record: Record) -> Iterator[Damage]:
    for name in sorted(store.contents.files_in_use(folder_name(record.folder))):
        remedy = _FORGET if name == DATA else _RECACHE if name.startswith("cache") else "The next turn does without it."
        try:
            if not store.is_intact(record, name):
                how = "does not match its checksum" if store.file(record, name).exists() else "is missing"
                yield Damage(f"{store.file(record, name)} {how}.", remedy, record.id)
            elif name == DATA:
                store.whole_text(record)
        except (StoreError, OSError) as error:
            yield Damage(_problem(error), remedy, record.id)


def _problem(error: Exception) -> str:
    return str(error).partition(_ADVICE)[0]
