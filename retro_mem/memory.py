"""The front door: a model and its store."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from retro_mem.corpus.changes import Changes
from retro_mem.corpus.cluster import cluster_reader
from retro_mem.corpus.documents import Document
from retro_mem.corpus.intake import Intake
from retro_mem.corpus.sources import Paths, Sources
from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count
from retro_mem.indexers.tree.index import load_kernels
from retro_mem.lm.answering import MAX_ANSWER_TOKENS, Answer, answer
from retro_mem.lm.copying import merge, reread
from retro_mem.lm.creating import create_store, engine_for
from retro_mem.lm.engine import Engine
from retro_mem.lm.live.attach import attached
from retro_mem.lm.live.chat import Chat
from retro_mem.lm.live.generating import Generation, generate
from retro_mem.lm.live.knn_fit import gate_fit
from retro_mem.lm.live.replying import Messages, reply
from retro_mem.lm.live.scoring import perplexity
from retro_mem.lm.live.state_fit import state_fit
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.loading import DEFAULT_MODEL, load
from retro_mem.lm.passages import Passage
from retro_mem.lm.reading import read_here
from retro_mem.lm.recall import recall
from retro_mem.lm.scope import Scope
from retro_mem.lm.writing import OnText, Sampling
from retro_mem.storage.creating import is_vacant
from retro_mem.store import Added, DocumentInfo, Store
from retro_mem.store.exporting import export
from retro_mem.store.verifying import Damage, damage_in
from retro_mem.text import require_text

MAX_RESULTS = 200

OnAdded = Callable[[Added], object] | None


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
        self._tokenizer, self._device, self._dtype, self._window = tokenizer, device, dtype, window
        self._is_new, self._made_folder = is_vacant(path), not path.exists()
        if self._is_new:
            self._engine = self._load_own(DEFAULT_MODEL if model is None else model, None)
            create_store(self._engine, path, knn_lm, progress)
        elif model is not None:
            self._engine = engine_for(path, model, self._load_own)
        self._store = Store(path)

    @cached_property
    def _engine(self) -> Engine:
        """The store's own model, loaded when it is first needed."""
        return engine_for(self._store.path, None, self._load_own)

    def _load_own(self, model: Any, revision: str | None) -> Engine:
        return self._load(model, revision, self._tokenizer)

    def _load(self, model: Any, revision: str | None, tokenizer: Any) -> Engine:
        return Engine(load(model, tokenizer, revision, self._device, self._dtype), self._window)

    def add(self, text: str, id: str | None = None) -> Added:
        """Stores a text, in place of any other with that id. It is durable and searchable on return."""
        return self.add_all([Document(text, id)])[0]

    def add_all(
        self, documents: Iterable[Document], on_added: OnAdded = None, *, ray: str | None = None
    ) -> list[Added]:
        """Checks that the documents fit, then commits them in order, calling `on_added` as each is durable.

        `ray` is the address of a Ray cluster whose workers are to run the model.
        """
        return self._take(Changes(self._store, documents, None), on_added, ray)

    def add_paths(
        self,
        paths: Paths,
        on_added: OnAdded = None,
        *,
        encoding: str = "utf-8",
        column: str | None = None,
        dry_run: bool = False,
        ray: str | None = None,
    ) -> list[Added]:
        """The same for files, folders and glob patterns. What has gone from a folder or a table is forgotten."""
        sources = Sources(paths, encoding, column)
        changes = Changes(self._store, sources, sources)
        return changes.foreseen() if dry_run else self._take(changes, on_added, ray)

    def _take(self, changes: Changes, on_added: OnAdded, ray: str | None) -> list[Added]:
        with nullcontext(read_here) if ray is None else cluster_reader(ray, self._dtype, self._window) as read:
            intake = Intake(self._store, lambda: self._engine, read, self._index, self._cache_bytes, self._progress)
            return intake.run(changes, on_added)

    def merge(self, *stores: str | os.PathLike[str]) -> list[Added]:
        """Copies what other stores hold. The model reads only what was made with another."""
        with ExitStack() as stack:
            sources = [stack.enter_context(closing(Store(Path(path).expanduser()))) for path in stores]
            return list(merge(self._store, sources, lambda: self._engine, self._progress))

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
        stop: str | Sequence[str] = (),
        documents: Iterable[str] | None = None,
        on_text: OnText = None,
        **tiers: Any,
    ) -> Generation:
        """Continues a text of any length, with no chat template. It is greedy unless given a temperature."""
        require_text(prompt, "The prompt")
        sampling, chosen = Sampling(max_new_tokens, temperature, top_k, top_p, seed, stop), Tiers.named(tiers)
        return generate(self._engine, self._scope(documents), prompt, chosen, sampling, on_text, self._progress)

    def reply(
        self,
        messages: Messages,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        documents: Iterable[str] | None = None,
        on_text: OnText = None,
        **tiers: Any,
    ) -> Answer:
        """The next reply to [{"role": ..., "content": ...}, ...], of any length. Nothing is stored."""
        sampling, chosen = Sampling(max_new_tokens, temperature, top_k, top_p, seed, stop), Tiers.named(tiers)
        return reply(self._engine, self._scope(documents), messages, chosen, sampling, on_text, self._progress)

    def warm_up(self) -> None:
        """Loads the model and does the calibration and compiling that the first requests would wait for."""
        if self._engine.bridge.splices:
            state_fit(self._engine, self._progress)
        gate_fit(self._engine, self._progress)
        load_kernels()
        self.reply([{"role": "user", "content": "Hello"}], max_new_tokens=2)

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
        self._store.read(lambda snapshot: [snapshot.known(id) for id in ids or ()])
        return Scope(self._store, ids, conversation)

    def forget(self, *ids: str) -> list[str]:
        """Removes all of the documents or conversations, or none if one is unknown.

        Returns the conversations whose replies drew on them, and may still show their text.
        """
        return self._store.forget(_ids(ids) or ())

    def rebuild(self, index: str | None = None, *, model: Any = None, tokenizer: Any = None) -> None:
        """Builds the key indexes afresh, as the back end `index` if given.

        With a `model`, that reads the stored texts, and the store is its from then on. The old one is not needed.
        """
        self._index = None
        if model is None:
            self._store.rebuild(index)
            return
        vars(self).pop("_engine", None)  # a GPU may not hold both
        engine = self._load(model, None, tokenizer)
        reread(self._store, engine, index, self._progress)
        self._store, self._engine = Store(self._store.path), engine
        self._store.sweep()

    def compact(self) -> None:
        """Rewrites the indexes and the catalog, so that the folder holds nothing of what was forgotten."""
        self._store.compact()

    def verify(self) -> list[Damage]:
        """What fails its checksum. It is empty for a sound store."""
        return damage_in(self._store)

    def export(self, path: str | os.PathLike[str]) -> int:
        """Writes the texts to a new JSON Lines file, and returns how many there are."""
        return export(self._store, Path(path).expanduser())

    def documents(self) -> list[DocumentInfo]:
        """Oldest first."""
        return self._store.documents()

    def text(self, id: str) -> str:
        """A document's stored text, which a passage's `start` and `end` count in."""
        return self._store.read(lambda snapshot: snapshot.text(id))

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
