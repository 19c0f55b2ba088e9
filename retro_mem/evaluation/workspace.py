"""The folder of an evaluation: its stores, and the results so far, from which an interrupted run goes on."""

import json
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from retro_mem import __version__
from retro_mem.errors import InvalidInput
from retro_mem.evaluation.questions import Subject, digest_of
from retro_mem.lm.adding import add_entries, entry_of
from retro_mem.lm.creating import create_store
from retro_mem.lm.engine import Engine
from retro_mem.storage.creating import is_vacant
from retro_mem.storage.files import PRIVATE_FOLDER, private
from retro_mem.storage.manifest import Manifest
from retro_mem.storage.scratch import cache_folder
from retro_mem.store import Store, digest

_log = logging.getLogger("retro_mem")


class Journal:
    """JSON values by key, in a file that is only appended to. A line that an interrupt cut short is passed over."""

    def __init__(self, path: Path) -> None:
        self._path, self._values = path, dict[str, Any]()
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, TypeError):
                key, self._values[key] = json.loads(line)

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def put(self, key: str, value: Any) -> None:
        with open(self._path, "a", encoding="ascii", opener=private) as file:
            file.write("\n" + json.dumps([key, value]))
        self._values[key] = value


class Workspace:
    """What it keeps is for one model in one dtype. Results are also for one release, prompt and device."""

    def __init__(self, path: Path, engine: Engine, keeps_stores: bool, progress: bool) -> None:
        self.engine, self.progress, self._keeps_stores = engine, progress, keeps_stores
        self.path = path / digest_of((engine.record.fingerprint.signs, str(engine.model.dtype)))
        self.path.mkdir(PRIVATE_FOLDER, exist_ok=True)
        machine = str(engine.bridge.device), torch.get_num_threads()
        prompt = engine.bridge.window, engine.record.fingerprint.tokenizer, engine.template.prefix, engine.reply_lead
        self._conditions = digest_of((__version__, machine, prompt))[:8]
        self._journals: dict[str, Journal] = {}

    def journal(self, name: str) -> Journal:
        if name not in self._journals:
            self._journals[name] = Journal(self.path / f"{name}-{self._conditions}.jsonl")
        return self._journals[name]

    @contextmanager
    def store(self, subject: Subject) -> Iterator[tuple[Store, float]]:
        """One with the subject's parts, under their numbers, and the seconds that reading them took in any run."""
        path, seconds = self._store_path(subject), Journal(self.path / "reading.jsonl")
        with closing(self._opened(path)) as store:
            parts = {str(number): part for number, part in enumerate(subject.parts)}
            start = time.perf_counter()
            unread = [
                entry_of(self.engine, id, part)
                for id, part in parts.items()
                if not ((record := store.record(id)) and record.digest == digest(part))
            ]
            for added, _ in add_entries(self.engine, store, unread, progress=self.progress):
                seconds.put(f"{path.name}/{added.id}", -start + (start := time.perf_counter()))
            yield store, sum(seconds.get(f"{path.name}/{id}") or 0 for id in parts)

    def empty_store(self) -> Store:
        return self._opened(self.path / "empty.mem")

    def done_with(self, subject: Subject) -> None:
        if not self._keeps_stores:
            shutil.rmtree(self._store_path(subject), ignore_errors=True)

    def _opened(self, path: Path) -> Store:
        if is_vacant(path):
            create_store(self.engine, path, knn_lm=True, progress=self.progress)
        self.engine.require_same(Manifest.read(path).model, path)
        return Store(path)

    def _store_path(self, subject: Subject) -> Path:
        return self.path / f"{subject.store or subject.digest}.mem"


@contextmanager
def workspace(folder: Path | None, job: object, engine: Engine, progress: bool) -> Iterator[Workspace]:
    """With no `folder`, one in the user's cache is named after the job, and stays only if the job is interrupted."""
    path = folder or cache_folder() / "evaluations" / digest_of((job, engine.record.fingerprint.signs))
    path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    try:
        lock = FileLock(path / "evaluation.lock").acquire(blocking=False)
    except Timeout:
        raise InvalidInput(f"Another evaluation is at work in {path}. Wait for it, or give another folder.") from None
    finished = False
    try:
        with lock:
            yield Workspace(path, engine, folder is not None, progress)
        finished = True
    finally:
        if not finished and any(path.glob("*/*")):
            _log.info("The work so far is in %s. The same command goes on from there.", path)
        elif folder is None:
            shutil.rmtree(path, ignore_errors=True)
