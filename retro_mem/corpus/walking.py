"""The files in a folder that its owner would count as its documents."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from retro_mem.storage.manifest import is_store

_Rules = list[tuple[Path, GitIgnoreSpec]]
"""Each with the folder that its patterns start from. Later ones overrule earlier ones."""

_WINDOWS_HIDDEN = 2


def files_in(folder: Path, on_error: Callable[[Path, OSError], None]) -> Iterator[Path]:
    """In order of name. Hidden and git-ignored files, links, devices and stores are left out."""
    above = _rules_above(folder)
    waiting = [(folder, [] if _ignores(above, folder, is_folder=True) else above)]  # one that is named is wanted
    while waiting:
        here, rules = waiting.pop()
        try:
            rules = rules + _rules_in(here)
            with os.scandir(here) as listing:
                entries = sorted((entry for entry in listing if not _is_hidden(entry)), key=lambda entry: entry.name)
            files = [Path(entry) for entry in entries if entry.is_file(follow_symlinks=False)]
            folders = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError as error:
            on_error(here, error)
            continue
        if not is_store(here):
            yield from (file for file in files if not _ignores(rules, file, is_folder=False))
            waiting += [(inner, rules) for inner in folders[::-1] if not _ignores(rules, inner, is_folder=True)]


def wanted_files(paths: list[Path], root: Path) -> Iterator[Path]:
    """Those of a pattern's matches, all under `root`, that `files_in` would not leave out."""
    above = _rules_above(root)
    known = {root: None if is_store(root) else ([] if _ignores(above, root, True) else above) + _rules_in(root)}

    def rules_of(folder: Path) -> _Rules | None:
        if folder not in known:
            rules = rules_of(folder.parent) if folder != folder.parent else []
            left_out = rules is None or folder.is_symlink() or is_store(folder) or _ignores(rules, folder, True)
            known[folder] = None if left_out else (rules or []) + _rules_in(folder)
        return known[folder]

    for path in paths:
        rules = rules_of(path.parent)
        if rules is not None and path.is_file() and not path.is_symlink() and not _ignores(rules, path, False):
            yield path


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    attributes = getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0) if os.name == "nt" else 0
    return entry.name.startswith(".") or bool(attributes & _WINDOWS_HIDDEN)


def _rules_above(folder: Path) -> _Rules:
    """Those of the repository that holds a folder, down to its parent."""
    for depth, parent in enumerate(folder.parents):
        if (parent / ".git").exists():
            return [rule for above in list(folder.parents)[depth::-1] for rule in _rules_in(above)]
    return []


def _rules_in(folder: Path) -> _Rules:
    """A file of rules that cannot be read is an error, since it may keep secrets out."""
    files, rules = [folder / ".gitignore"], []
    if (folder / ".git").exists():
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        files = [settings / "git" / "ignore", folder / ".git" / "info" / "exclude", *files]
    for file in filter(Path.is_file, files):
        spec = GitIgnoreSpec([])
        for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
            with suppress(ValueError):  # git passes over a malformed pattern too
                spec += GitIgnoreSpec.from_lines([line])
        rules.append((folder, spec))
    return rules


def _ignores(rules: _Rules, path: Path, is_folder: bool) -> bool:
    for base, spec in reversed(rules):
        if (ignored := spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include) is not None:
            return ignored
    return False
