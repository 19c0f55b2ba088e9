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
            return damage_in(store)
    except StoreError as error:
        return [Damage(_problem(error), "Restore the store from a copy.")]


def damage_in(store: Store) -> list[Damage]:
    """One long pass keeps no writer waiting. Only what it suspects is checked again, against a settled commit."""

    def suspects(snapshot: Snapshot) -> tuple[list[Record], bool] | None:
        if not snapshot.table.is_intact():  # nothing that it says can be trusted then
            return None
        records = [record for record in snapshot.contents.records() if any(_of_document(snapshot, record))]
        return records, any(_of_indexes(snapshot, records))

    def confirmed(snapshot: Snapshot) -> list[Damage]:
        found = [one for record in records if snapshot.contents.holds(record) for one in _of_document(snapshot, record)]
        return found + list(_of_indexes(snapshot, records) if indexes else ())

    if (suspected := store.glance(suspects)) is None:
        return [Damage(f"The catalog of {store.path} does not match its checksum.", _RESTORE)]
    records, indexes = suspected
    return store.read(confirmed)


def _of_indexes(store: Snapshot, hurt: list[Record]) -> Iterator[Damage]:
    skipped = {record.folder for record in hurt}
    try:
        store.indexes.require_intact()
        for record in store.contents.records() if store.indexes.hidden is not None else ():
            if record.role is None and record.folder not in skipped:
                successors = store.indexes.successors[np.arange(record.address, record.addresses.stop - 1)]
                if not np.array_equal(successors, store.open(record).tokens[1:]):
                    raise StoreError(f"The successors in {store.path / 'indexes'} differ from the stored tokens.")
    except (StoreError, OSError) as error:
        yield Damage(_problem(error), _REREAD)


def _of_document(store: Snapshot, record: Record) -> Iterator[Damage]:
    for name in sorted(store.contents.files_in_use(folder_name(record.folder))):
        remedy = _FORGET if name == DATA else _RECACHE if name.startswith("cache") else "The next turn does without it."
        try:
            if not store.is_intact(record, name):
                how = "does not match its checksum" if store.file(record, name).exists() else "is missing"
                yield Damage(f"{store.file(record, name)} {how}.", remedy, record.id)
            elif name == DATA:
                store.whole_text(record)
            elif name.startswith("cache") and store.contents.checksum(record, name) is None:
                store.open(record).part(int(name.partition("-")[2]), store.channels)
        except (StoreError, OSError) as error:
            yield Damage(_problem(error), remedy, record.id)


def _problem(error: Exception) -> str:
    return str(error).partition(_ADVICE)[0]
