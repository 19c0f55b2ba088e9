"""The front door: a model and its store."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from retro_mem.corpus.documents import Document, require_text
from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count
from retro_mem.lm.adding import Added, add_texts, already_stored
from retro_mem.lm.answering import Answer, close_to_best, usual_passages, write_answer
from retro_mem.lm.calibration import profile_for
from retro_mem.lm.engine import Engine
from retro_mem.lm.loading import DEFAULT_MODEL, canonical_name, load
from retro_mem.lm.passages import Passage
from retro_mem.lm.recall import MOST_PASSAGES, place, recall, rounded_off
from retro_mem.storage.contents import PASSAGE_TOKENS
from retro_mem.storage.database import is_vacant
from retro_mem.storage.manifest import Manifest
from retro_mem.store import DocumentInfo, Store

MAX_RESULTS = 200
MAX_ANSWER_TOKENS = 8192


class Memory:
    """Opens the store at `path`, or makes it there.

    `model` is a hub name, a folder or a loaded model; a store remembers its own, and refuses another. `device`,
    `dtype` and `window` are chosen if not given. `cache_bytes` is the disk that the store may spend on keys and values
    (4 GB at first), and `index` its back end ("tree" at first); both take effect with the next `add`, and the store
    remembers them. `progress` shows bars on a terminal.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Any = None,
        *,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        window: int | None = None,
        cache_bytes: int | None = None,
        index: str | None = None,
        progress: bool = True,
    ) -> None:
        if cache_bytes is not None and not (isinstance(cache_bytes, int) and cache_bytes >= 0):
            raise InvalidInput(f"cache_bytes must be a whole number of bytes, not {cache_bytes!r}.")
        path = Path(path).expanduser()
        self._cache_bytes, self._index, self._progress = cache_bytes, index, progress
        self._load = lambda model, revision: Engine(load(model, tokenizer, revision, device, dtype), window)
        self._is_new, self._made_folder = is_vacant(path), not path.exists()
        if self._is_new:
            self._engine = self._load(DEFAULT_MODEL if model is None else model, None)
            Store.create(path, Manifest(self._engine.record, profile_for(self._engine, progress)))
            self._engine.require_same(Manifest.read(path).model, path)  # another process may have been first
        elif model is not None:
            self._engine = self._load_for(path, model)
        self._store = Store(path)

    @cached_property
    def _engine(self) -> Engine:
        """The store's own model, loaded when it is first needed."""
        return self._load_for(self._store.path, self._store.manifest.model.name)

    def _load_for(self, path: Path, model: Any) -> Engine:
        built_with = Manifest.read(path).model
        same_name = isinstance(model, str | os.PathLike) and canonical_name(model) == built_with.name
        engine = self._load(model, built_with.revision if same_name else None)
        engine.require_same(built_with, path)
        return engine

    def add(self, text: str, id: str | None = None) -> Added:
        """Stores a text, in place of any other with that id. It is durable and searchable on return."""
        return self.add_all([Document(text, id)])[0]

    def add_all(self, documents: Iterable[Document], on_added: Callable[[Added], object] | None = None) -> list[Added]:
        """Checks that all the documents fit, then commits them one by one, calling `on_added` after each."""
        texts: dict[str, str] = {}
        for document in documents:
            if not isinstance(document, Document):
                raise InvalidInput(f"add_all takes Document(text, id) objects, not {type(document).__name__}.")
            if texts.setdefault(document.id, document.text) != document.text:
                raise InvalidInput(f"Two different texts have the id {document.id!r}. Give each its own.")
        if self._index not in (None, self._store.backend()):
            self._store.rebuild(self._index)
        done = {id: added for id, text in texts.items() if (added := already_stored(self._store, id, text))}
        report = on_added or (lambda _: None)
        for added in done.values():
            report(added)
        if changed := {id: text for id, text in texts.items() if id not in done}:
            for added in add_texts(self._engine, self._store, changed, self._cache_bytes, self._progress):
                done[added.id] = added
                report(added)
        elif self._cache_bytes is not None:
            self._store.set_cache_budget(self._cache_bytes)
        return [done[id] for id in texts]

    def search(self, query: str, k: int = 5, *, documents: Iterable[str] | None = None) -> list[Passage]:
        """Up to k passages, best first, none overlapping. They come from the ids in `documents`, if given."""
        require_text(query, "The query")
        k, engine = as_count(k, "k", MAX_RESULTS), self._engine
        spans = recall(engine, self._store, query, engine.question_ids(query), k, _ids(documents))
        return [span.passage() for span in spans]

    def ask(
        self,
        question: str,
        *,
        k: int | None = None,
        documents: Iterable[str] | None = None,
        max_new_tokens: int = 64,
        on_text: Callable[[str], object] | None = None,
    ) -> Answer:
        """Answers from the best k passages, or as many as suit the model. `on_text` gets each new piece of text."""
        require_text(question, "The question")
        max_new_tokens = as_count(max_new_tokens, "max_new_tokens", MAX_ANSWER_TOKENS)
        engine = self._engine
        ids = engine.question_ids(question)
        fitting = max(1, min(MOST_PASSAGES, engine.room_for_passages(ids) // (PASSAGE_TOKENS + 2)))
        most = min(fitting, usual_passages(engine)) if k is None else as_count(k, "k, in this window,", fitting)
        spans = recall(engine, self._store, question, ids, most, _ids(documents))
        spans = rounded_off(close_to_best(spans) if k is None else spans, engine.room_for_passages(ids))
        text = write_answer(engine, place(engine, spans), engine.question_lead + ids, max_new_tokens, on_text)
        return Answer(text, [span.passage() for span in spans])

    def forget(self, *ids: str) -> None:
        """Removes all of the documents, or none if one is unknown."""
        self._store.forget(_ids(ids) or ())

    def rebuild(self, index: str | None = None) -> None:
        """Builds the key indexes afresh, as the back end `index` if given. The model is not run."""
        self._index = None
        self._store.rebuild(index)

    def documents(self) -> list[DocumentInfo]:
        """Oldest first."""
        return self._store.documents()

    def text(self, id: str) -> str:
        """A document's stored text, which a passage's `start` and `end` count in."""
        return self._store.text(id)

    def info(self) -> dict[str, Any]:
        return self._store.info()

    def close(self) -> None:
        self._is_new = False
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        """A first job that fails leaves no empty store behind, tied to a model that may have been the mistake."""
        try:
            if kind is not None and self._is_new:
                self._store.discard_if_unused(self._made_folder)
        finally:
            self.close()


def _ids(documents: Iterable[str] | None) -> list[str] | None:
    ids = None if documents is None else [documents] if isinstance(documents, str) else list(documents)
    for id in ids or ():
        require_text(id, "An id")
    return ids
