"""The front door: a model and its store."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from retro_mem.corpus.documents import Document
from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count
from retro_mem.lm.adding import Added, add_texts, already_stored
from retro_mem.lm.answering import MAX_ANSWER_TOKENS, Answer, answer
from retro_mem.lm.creating import create_store, engine_for
from retro_mem.lm.engine import Engine
from retro_mem.lm.live.attach import attached
from retro_mem.lm.live.chat import Chat
from retro_mem.lm.live.generating import Generation, generate
from retro_mem.lm.live.scoring import perplexity
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.loading import DEFAULT_MODEL, load
from retro_mem.lm.passages import Passage
from retro_mem.lm.recall import recall
from retro_mem.lm.scope import Scope
from retro_mem.lm.writing import OnText, Sampling
from retro_mem.storage.database import is_vacant
from retro_mem.store import DocumentInfo, Store
from retro_mem.text import require_text

MAX_RESULTS = 200


class Memory:
    """Opens the store at `path`, or makes it there.

    `model` is a hub name, a folder or a loaded model; a store remembers its own, and refuses another. `device`,
    `dtype` and `window` are chosen if not given. `cache_bytes` is the disk that the store may spend on keys and values
    (4 GB at first), and `index` its back end ("tree" at first); both take effect with the next `add`, and the store
    remembers them. A new store keeps kNN-LM keys unless `knn_lm` is False. `progress` shows bars on a terminal.

    `tiers`, where a method takes them, are the fields of `Tiers`.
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
        knn_lm: bool = True,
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
            create_store(self._engine, path, knn_lm, progress)
        elif model is not None:
            self._engine = engine_for(path, model, self._load)
        self._store = Store(path)

    @cached_property
    def _engine(self) -> Engine:
        """The store's own model, loaded when it is first needed."""
        return engine_for(self._store.path, None, self._load)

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
        done = {id: added for id, text in texts.items() if (added := already_stored(self._store, id, text))}
        report = on_added or (lambda _: None)
        for added in done.values():
            report(added)
        if changed := {id: text for id, text in texts.items() if id not in done}:
            for added in add_texts(
                self._engine, self._store, changed, self._cache_bytes, self._progress, self._use_index
            ):
                done[added.id] = added
                report(added)
        else:
            self._use_index()
            if self._cache_bytes is not None:
                self._store.set_cache_budget(self._cache_bytes)
        return [done[id] for id in texts]

    def _use_index(self) -> None:
        if self._index not in (None, self._store.backend()):
            self._store.rebuild(self._index)

    def search(self, query: str, k: int = 5, *, documents: Iterable[str] | None = None) -> list[Passage]:
        """Up to k passages, best first, none overlapping. They come from the ids in `documents`, if given."""
        require_text(query, "The query")
        k, engine = as_count(k, "k", MAX_RESULTS), self._engine
        spans = recall(engine, self._scope(documents), query, engine.question_ids(query), k)
        return [span.passage() for span in spans]

    def ask(
        self,
        question: str,
        *,
        k: int | None = None,
        documents: Iterable[str] | None = None,
        max_new_tokens: int = 64,
        on_text: OnText = None,
    ) -> Answer:
        """Answers from the best k passages, or as many as suit the model. `on_text` gets each new piece of text."""
        require_text(question, "The question")
        max_new_tokens = as_count(max_new_tokens, "max_new_tokens", MAX_ANSWER_TOKENS)
        return answer(self._engine, self._scope(documents), question, k, max_new_tokens, on_text)

    def generate(
        self,
        prompt: str,
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        documents: Iterable[str] | None = None,
        on_text: OnText = None,
        **tiers: Any,
    ) -> Generation:
        """Continues a text of any length, with no chat template. It is greedy unless given a temperature."""
        require_text(prompt, "The prompt")
        sampling, chosen = Sampling(max_new_tokens, temperature, top_k, top_p, seed), Tiers.named(tiers)
        return generate(self._engine, self._scope(documents), prompt, chosen, sampling, on_text, self._progress)

    def perplexity(self, text: str, *, documents: Iterable[str] | None = None, **tiers: Any) -> float:
        """Of each token but the first. It warns if the store already has the text."""
        require_text(text, "The text")
        return perplexity(self._engine, self._scope(documents), text, Tiers.named(tiers), self._progress)

    def attach(self, *, documents: Iterable[str] | None = None, **tiers: Any) -> AbstractContextManager[Any]:
        """Within the block, the stock model that it yields reads through the memory. Nothing is stored."""
        engine, scope, chosen = self._engine, self._scope(documents), Tiers.named(tiers)
        return attached(engine.bridge, lambda: LiveStream(engine, scope, chosen, self._progress))

    def chat(
        self,
        conversation: str = "chat",
        *,
        system: str | None = None,
        share: bool = False,
        documents: Iterable[str] | None = None,
        **tiers: Any,
    ) -> Chat:
        """Resumes a conversation, or starts it. With `share`, the user's turns from now on can be recalled anywhere."""
        require_text(conversation, "The conversation's name")
        if system is not None:
            require_text(system, "The system prompt")
        scope, chosen = self._scope(documents, conversation), Tiers.named(tiers)
        return Chat(self._engine, scope, system, share, chosen, self._progress)

    def _scope(self, documents: Iterable[str] | None, conversation: str | None = None) -> Scope:
        ids = _ids(documents)
        self._store.require_known(ids or ())
        return Scope(self._store, ids, conversation)

    def forget(self, *ids: str) -> list[str]:
        """Removes all of the documents or conversations, or none if one is unknown.

        Returns the conversations whose replies drew on them, and may still show their text.
        """
        return self._store.forget(_ids(ids) or ())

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
