"""The documents that some paths stand for, and the stored ones that they no longer have."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from retro_mem.corpus.documents import Document, file_id
from retro_mem.corpus.files import kind_of, text_of
from retro_mem.corpus.rows import TABLE_SUFFIXES, read_rows
from retro_mem.corpus.tables import TEXT_COLUMNS, documents_of
from retro_mem.corpus.walking import files_in, wanted_files
from retro_mem.errors import InvalidInput
from retro_mem.storage.documents import Origin, Record
from retro_mem.store import Failed
from retro_mem.text import require_text

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_ROWS = re.compile(r"\s*(\[\s*\{|\{.*\}[ \t]*\n\s*\{)")  # a list of objects, or one on each line

_log = logging.getLogger("retro_mem")


class _File(NamedTuple):
    path: Path
    named: bool = False
    root: str = ""


class Sources:
    """Files, folders and glob patterns. A named file that cannot be read is an error, and any other is in `failed`."""

    def __init__(self, paths: Paths, encoding: str = "utf-8", column: str | None = None) -> None:
        self._encoding, self._column = encoding, column
        self._files: dict[str, _File] = {}  # by id
        self._folders: list[str] = []
        self._unlisted: tuple[str, ...] = ()  # folders within those that could not be read
        self._read: dict[str, set[str]] = {}  # the ids in each file that was read to its end
        self.failed: list[Failed] = []
        try:
            "a".encode(encoding)
        except LookupError as error:
            raise InvalidInput(f"Unknown encoding {encoding!r}.") from error
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            self._find(os.path.expanduser(path))

    def __iter__(self) -> Iterator[Document]:
        for id, (path, named, root) in self._files.items():
            ids = set()
            try:
                for document in self._documents(path, Origin(id, root)):
                    ids.add(document.id)
                    yield document
                if named and not ids:
                    raise InvalidInput(f"{path} is empty.")
            except InvalidInput as error:
                if named:
                    raise
                self._fail(id, str(error))
            else:
                self._read[id] = ids

    @property
    def can_lose(self) -> bool:
        """Whether a stored document may turn out to have gone, which only a look at all of them can tell."""
        return bool(self._folders) or any(kind_of(one.path) in TABLE_SUFFIXES for one in self._files.values())

    def lacks_file(self, record: Record) -> bool:
        """Whether a document's file was in one of the folders, and is certainly not among its documents any more."""
        file = record.file
        if record.role is not None or file in self._files or not file.startswith(tuple(self._folders)):
            return False
        if record.root in self._folders:  # it may still be there, but ignored now
            return not file.startswith(self._unlisted)
        try:
            # A file system that ignores case still finds a file whose name has changed in that alone.
            return Path(file).is_dir() or os.path.samefile(file, self._by_folded.get(file.casefold(), os.devnull))
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    @cached_property
    def _by_folded(self) -> dict[str, Path]:
        return {id.casefold(): one.path for id, one in self._files.items()}

    def lacks_text(self, record: Record) -> bool:
        """Whether its file has been read to its end without it."""
        return record.role is None and record.id not in self._read.get(record.file, {record.id})

    def _find(self, name: str) -> None:
        if not name:
            raise InvalidInput("A path is empty.")
        if os.path.isdir(name):
            self._find_in(Path(name))
        elif not os.path.lexists(name) and glob.escape(name) != name:
            parts = Path(name).parts
            fixed = list(takewhile(lambda part: glob.escape(part) == part, parts))
            root = Path(*fixed).resolve()
            matches = sorted(glob.glob(str(Path(*parts[len(fixed) :])), root_dir=root, recursive=True))
            if not (files := list(wanted_files([Path(os.path.normpath(root / match)) for match in matches], root))):
                raise InvalidInput(f"No file matches {name}, apart from any that are hidden or git-ignored.")
            for file in files:
                self._files.setdefault(file_id(file), _File(file))
        else:
            self._files[file_id(name)] = _File(Path(name), named=True)

    def _find_in(self, folder: Path) -> None:
        def on_error(path: Path, error: OSError) -> None:
            reason = f"Cannot read {error.filename or path}: {error.strerror}."
            if path == folder.resolve():
                raise InvalidInput(reason)
            self._fail(file_id(path), reason)
            self._unlisted += (f"{file_id(path)}/",)

        files, root = list(files_in(folder.resolve(), on_error)), file_id(folder).removesuffix("/") + "/"
        for file in files:
            self._files.setdefault(file_id(file), _File(file, root=root))
        if files or os.listdir(folder):
            self._folders.append(root)
        else:  # as a drive that is not mounted would be
            _log.warning("%s is empty, so nothing that came from it is forgotten.", folder)

    def _fail(self, id: str, reason: str) -> None:
        self.failed.append(Failed(id, 0, "failed", reason))
        _log.warning("%s", reason)

    def _documents(self, path: Path, origin: Origin) -> Iterator[Document]:
        kind = kind_of(path)
        text = None if kind in TABLE_SUFFIXES and kind != ".json" else text_of(path, self._encoding)
        if text is None or (kind == ".json" and _ROWS.match(text) and self._has_texts(path)):
            yield from documents_of(read_rows(path, self._encoding), origin.file, self._column, origin)
        elif text.strip():
            require_text(text, str(path))
            yield Document(text, origin.file, origin=origin)

    def _has_texts(self, path: Path) -> bool:
        return bool(self._column) or any(row.cells.keys() & TEXT_COLUMNS for row in read_rows(path, self._encoding))
