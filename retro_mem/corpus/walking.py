"""The files in a folder that its owner would count as its documents."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from retro_mem.corpus.ignoring import Rules
from retro_mem.storage.manifest import is_store

_WINDOWS_HIDDEN = 2


def files_in(folder: Path, on_error: Callable[[Path, OSError], None]) -> Iterator[Path]:
    """In order of name. Hidden and git-ignored files, links, devices and stores are left out."""
    waiting = [(folder, Rules())]
    while waiting:
        here, rules = waiting.pop()
        try:
            rules = Rules.at(here) if here == folder else rules.inside(here)
            with os.scandir(here) as listing:
                entries = sorted((entry for entry in listing if not _is_hidden(entry)), key=lambda entry: entry.name)
            files = [Path(entry) for entry in entries if entry.is_file(follow_symlinks=False)]
            folders = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError as error:
            on_error(here, error)
            continue
        if not is_store(here):
            yield from (file for file in files if not rules.ignore(file, is_folder=False))
            waiting += [(inner, rules) for inner in folders[::-1] if not rules.ignore(inner, is_folder=True)]


def wanted_files(paths: list[Path], root: Path) -> Iterator[Path]:
    """Those of a pattern's matches under `root` that `files_in` would not leave out."""

    @cache
    def rules_of(folder: Path) -> Rules | None:
        if is_store(folder) or folder == root:
            return None if is_store(folder) else Rules.at(root)
        above = rules_of(folder.parent)
        return None if above is None or folder.is_symlink() or above.ignore(folder, True) else above.inside(folder)

    for path in paths:
        rules = rules_of(path.parent) if root in path.parents else None
        if rules is not None and path.is_file() and not path.is_symlink() and not rules.ignore(path, False):
            yield path


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    attributes = getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0) if os.name == "nt" else 0
    return entry.name.startswith(".") or bool(attributes & _WINDOWS_HIDDEN)
