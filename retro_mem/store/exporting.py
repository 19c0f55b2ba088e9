"""A store's texts as JSON Lines."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from retro_mem.errors import InvalidInput, StoreError, UnknownDocument
from retro_mem.storage.files import private, sync
from retro_mem.store.snapshot import Snapshot
from retro_mem.store.store import Store


def _ids_in_order(store: Store) -> list[str]:
    """Documents, oldest first, and then the conversations."""
    return list(dict.fromkeys(record.id for record in sorted(store.records(), key=lambda r: r.role is not None)))


def lines_of(store: Store) -> Iterator[bytes]:
    """A damaged text is left out, and raised once all the others have been given."""
    damage: list[StoreError] = []
    for id in _ids_in_order(store):
        try:
            with suppress(UnknownDocument):  # it has been forgotten since
                yield store.read(lambda snapshot: _line(snapshot, id))  # noqa: B023
        except StoreError as error:
            damage.append(error)
    if damage:
        raise StoreError(f"{len(damage):,} could not be exported, and the rest were. {damage[0]}")


def export(store: Store, path: Path) -> int:
    """To a new file that only its owner can read. Returns the number of lines."""
    count = 0
    try:
        with open(path, "xb", opener=private) as file:
            for line in lines_of(store):
                count += bool(file.write(line))
    except FileExistsError as error:
        raise InvalidInput(f"{path} exists. Name a new file.") from error
    except (OSError, KeyboardInterrupt):
        with suppress(OSError):
            os.unlink(path)
        raise
    sync([path, path.absolute().parent])
    return count


def _line(store: Snapshot, id: str) -> bytes:
    records = store.known(id)
    if records[0].role is None:
        return _encoded({"id": id, "text": store.whole_text(records[0])})
    return _encoded({"id": id, "turns": [{"role": turn.role, "content": store.whole_text(turn)} for turn in records]})


def _encoded(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"
