"""Makes the folder of a store or of a saved index, which counts as one once its marker file is there."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from retro_mem.storage.catalog import Catalog
from retro_mem.storage.database import Database, catalog_name
from retro_mem.storage.files import PRIVATE_FILE, PRIVATE_FOLDER, remove_file, replace_file, sync
from retro_mem.storage.table import Table

_LOCK = ".retro-mem-creating"


def is_vacant(path: Path) -> bool:
    """Whether it is missing or empty, or holds only what an unfinished `create` left."""
    if not path.is_dir():
        return not path.exists()
    names = os.listdir(path)
    leftovers = (name.startswith((_LOCK, "catalog")) or name.endswith(".json.new") for name in names)
    return not names or (_LOCK in names and all(leftovers))


def create(path: Path, marker: str, fields: dict[str, Any], fill: Callable[[Table], None] = lambda _: None) -> None:
    """Does nothing if another process has been first."""
    path = path.resolve()
    changed = [folder.parent for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    with _locked(path):
        if is_vacant(path):
            path.chmod(PRIVATE_FOLDER)
            sync([*changed, path])
            _remove_catalogs(path)
            Catalog.create(path / catalog_name(0))
            with closing(Database(path)) as database, database.write() as table:
                fill(table)
            sync([path])
            replace_file(path / marker, json.dumps(fields).encode())


@contextmanager
def undoing(path: Path) -> Iterator[None]:
    """If the block leaves nothing but the catalog, and that closed, it goes too."""
    with _locked(path):
        yield
        if is_vacant(path):
            _remove_catalogs(path)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock's file stays after a failure, to mark what is left as leftovers."""
    with FileLock(path / _LOCK, mode=PRIVATE_FILE):
        yield
    remove_file(path / _LOCK)


def _remove_catalogs(path: Path) -> None:
    for file in path.glob("catalog*"):
        file.unlink()
