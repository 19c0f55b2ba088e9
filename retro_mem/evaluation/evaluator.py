"""The front door of evaluation: checks the input, then runs a job in its workspace."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retro_mem import __version__
from retro_mem.corpus.documents import read_file
from retro_mem.corpus.joined import read_joined
from retro_mem.corpus.rows import dataset_rows
from retro_mem.errors import InvalidInput
from retro_mem.evaluation import babi, needles
from retro_mem.evaluation.asking import ask_all
from retro_mem.evaluation.formats import contexts_of, read_contexts
from retro_mem.evaluation.haystack import Filler
from retro_mem.evaluation.inputs import Lengths, Paths, count_words, lengths_of, listed, names_of, paths_of
from retro_mem.evaluation.joining import pick, subjects_of
from retro_mem.evaluation.knn_lm import Protocol, score_knn_lm
from retro_mem.evaluation.methods import METHODS, Limits, parse_methods
from retro_mem.evaluation.questions import Subject
from retro_mem.evaluation.rag import DEFAULT_EMBEDDER
from retro_mem.evaluation.recall_task import score_mqar
from retro_mem.evaluation.report import Report
from retro_mem.evaluation.summary import summarize, summarize_losses
from retro_mem.evaluation.tiers import VARIANTS, parse_variants, score_variants
from retro_mem.evaluation.workspace import workspace
from retro_mem.indexers.inputs import as_count
from retro_mem.lm.bridge import evaluating
from retro_mem.lm.calibration import sample_text
from retro_mem.lm.creating import engine_for
from retro_mem.lm.engine import Engine
from retro_mem.lm.live.scoring import scorable_ids, warn_if_stored
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.loading import DEFAULT_MODEL, context_tokens, load, load_model
from retro_mem.lm.scope import Scope
from retro_mem.store import Store
from retro_mem.units import parse_tokens

_MOST = 1 << 31
_SHORTEST_HAYSTACK, _LONGEST_HAYSTACK, _MOST_LENGTHS = 1024, 16 << 20, 16


class Evaluator:
    """`model` and its options are as for `Memory`. `folder` keeps the stores and answers, for later runs to reuse."""

    def __init__(
        self,
        model: Any = None,
        *,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        window: int | None = None,
        folder: str | os.PathLike[str] | None = None,
        encoding: str = "utf-8",
        progress: bool = True,
    ) -> None:
        self._model, self._encoding, self._progress = model, encoding, progress
        self._folder = None if folder is None else Path(folder).expanduser()
        self._load = lambda model, revision: Engine(load(model, tokenizer, revision, device, dtype), window)
        self._load_bare = lambda: load_model(model, None, device, dtype)
        self._loaded: Engine | None = None

    @property
    def _engine(self) -> Engine:
        """Loaded once the input has been found good."""
        self._loaded = self._loaded or self._load(DEFAULT_MODEL if self._model is None else self._model, None)
        return self._loaded

    def qa(
        self,
        files: Paths = (),
        *,
        dataset: str | None = None,
        split: str = "test",
        document: str | os.PathLike[str] | None = None,
        join: Lengths = (),
        half: int | None = None,
        longest: int | None = None,
        questions: int | None = None,
        seed: int = 0,
        methods: str | Sequence[str] = METHODS,
        max_new_tokens: int = 64,
        truncate: int | str = "8k",
        embedder: str = DEFAULT_EMBEDDER,
    ) -> Report:
        """Questions about documents, from files or a data set."""
        paths, lengths, methods = paths_of(files), lengths_of(join), parse_methods(methods)
        limits = Limits(max_new_tokens, parse_tokens(truncate), embedder)
        for name, value, most in ("half", half, 2), ("longest", longest, _MOST), ("questions", questions, _MOST):
            as_count(1 if value is None else value, name, most)
        if not paths and dataset is None:
            raise InvalidInput("Name a file of questions, or a data set.")
        text = None if document is None else read_file(Path(document).expanduser(), encoding=self._encoding).text
        contexts = [context for path in paths for context in read_contexts(path, self._encoding, text)]
        contexts += [] if dataset is None else contexts_of(dataset_rows(dataset, split), dataset, text)
        subjects = subjects_of(pick(contexts, half, longest, questions, seed), lengths, self._count)
        settings = {"files": names_of(paths), "dataset": dataset, "split": dataset and split}
        picked = {"document": document and Path(document).name, "join": lengths, "half": half, "longest": longest}
        return self._ask("qa", subjects, methods, limits, settings | picked | {"questions": questions, "seed": seed})

    def needle(
        self,
        files: Paths = (),
        *,
        tasks: str | Sequence[str] | None = None,
        babi_folder: str | os.PathLike[str] | None = None,
        lengths: Lengths = "4k,16k,64k",
        samples: int = 4,
        seed: int = 0,
        methods: str | Sequence[str] = ("memory", "bm25", "bm25@3", "gold"),
        max_new_tokens: int = 64,
        truncate: int | str = "8k",
        embedder: str = DEFAULT_EMBEDDER,
    ) -> Report:
        """Facts buried in the text of some files, or of CPython's help topics."""
        paths, sizes, methods = paths_of(files), lengths_of(lengths), parse_methods(methods)
        limits = Limits(max_new_tokens, parse_tokens(truncate), embedder)
        as_count(samples, "samples", needles.MOST_SAMPLES)
        if not (0 < len(sizes) <= _MOST_LENGTHS and sizes[0] >= _SHORTEST_HAYSTACK and sizes[-1] <= _LONGEST_HAYSTACK):
            raise InvalidInput(f"Give up to {_MOST_LENGTHS} lengths, each from 1k to 16M tokens.")
        generated, told = _tasks(tasks, has_babi=babi_folder is not None)
        stories = [babi.read_stories(Path(babi_folder or "").expanduser(), task, self._encoding) for task in told]
        text = read_joined(paths, None, self._encoding) if paths else sample_text()
        subjects, filler = list[Subject](), Filler(text, self._engine.encoder)
        if generated:
            subjects += needles.needle_subjects(filler, self._count, generated, sizes, samples, seed)
        if told:
            subjects += babi.babi_subjects(filler, self._count, stories, sizes, samples * needles.DEPTHS, seed)
        settings = {"files": names_of(paths), "filler_tokens": filler.tokens, "tasks": generated + told}
        return self._ask(
            "needle", subjects, methods, limits, settings | {"lengths": sizes, "samples": samples, "seed": seed}
        )

    def perplexity(
        self,
        files: Paths = (),
        *,
        dataset: str | None = None,
        split: str = "test",
        tokens: int | str | None = None,
        store: str | os.PathLike[str] | None = None,
        methods: str | Sequence[str] = VARIANTS,
        k: int = Tiers.k,
        knn_weight: float | None = None,
        knn_temperature: float | None = None,
    ) -> Report:
        """Of a text through the memory's tiers, drawing on a store if one is given. The store is not changed."""
        variants, tiers = parse_variants(methods), Tiers(knn_weight=knn_weight, knn_temperature=knn_temperature, k=k)
        text, settings = self._text(files, dataset, split, tokens)
        if store is not None:
            store = Path(store).expanduser()
            self._loaded = engine_for(store, self._model, self._load)
        engine, (text, ids) = self._engine, self._first(text, tokens)
        settings |= {
            "store": store and Path(store).name,
            "k": k,
            "knn_weight": knn_weight,
            "knn_temperature": knn_temperature,
        }
        with workspace(self._folder, (ids, settings), engine, self._progress) as work:
            with closing(Store(Path(store)) if store is not None else work.empty_store()) as opened:
                warn_if_stored(Scope(opened), text)
                results = score_variants(work, Scope(opened), ids, variants, tiers)
            return self._scored(results, settings, count_words(text), ids)

    def knn_lm(
        self,
        files: Paths = (),
        *,
        datastore: Paths = (),
        dataset: str | None = None,
        split: str = "test",
        tokens: int | str | None = None,
        context: int | str | None = None,
        stride: int | str | None = None,
        keys: str = "mlp",
        metric: str = "l2",
        index: str = "tree",
        k: int = 1024,
        knn_weight: float = 0.25,
        knn_temperature: float = 1.0,
        words: int | None = None,
    ) -> Report:
        """Perplexity by the kNN-LM paper's protocol. With no `datastore`, it is the data set's train split."""
        text, settings = self._text(files, dataset, split, tokens)
        as_count(1 if words is None else words, "words", _MOST)
        if not (paths := paths_of(datastore)) and dataset is None:
            raise InvalidInput("Name the files to fill the datastore from.")
        known = read_joined(paths, None if paths or dataset is None else dataset_rows(dataset, "train"), self._encoding)
        engine = self._engine
        most = context_tokens(engine.model.config) or _MOST
        context = min(1024, most) if context is None else as_count(parse_tokens(context), "context", most)
        stride = max(1, context // 2) if stride is None else parse_tokens(stride)
        protocol = Protocol(context, stride, keys, metric, index, k, knn_weight, knn_temperature)
        (text, ids), (_, stored) = self._first(text, tokens), self._first(known, None)
        settings |= {"datastore": names_of(paths), "datastore_tokens": len(stored), **asdict(protocol)}
        with workspace(self._folder, (ids, settings), engine, self._progress) as work:
            return self._scored(
                score_knn_lm(work, np.array(stored), np.array(ids), protocol), settings, words or count_words(text), ids
            )

    def mqar(self, *, lengths: Lengths = "128,1k,8k", queries: int = 4096, seed: int = 0) -> Report:
        """Associative recall, for a model that has been trained on it. No tokenizer is needed."""
        if not (sizes := lengths_of(lengths)) or self._model is None:
            raise InvalidInput("Name a model that `retro-mem train --task mqar` has made, and one length or more.")
        model = self._load_bare()
        with evaluating(model):
            figures = score_mqar(model, sizes, as_count(queries, "queries", 1 << 24), abs(seed), self._progress)
        settings = _conditions(model, str(model.name_or_path)) | {"lengths": sizes, "queries": queries, "seed": seed}
        return Report(kind="mqar", settings=settings, **figures)

    def _count(self, text: str) -> int:
        return len(self._engine.encoder.tokens(text).ids)

    def _text(
        self, files: Paths, dataset: str | None, split: str, tokens: int | str | None
    ) -> tuple[str, dict[str, Any]]:
        if not (paths := paths_of(files)) and dataset is None:
            raise InvalidInput("Name a file to score, or a data set.")
        parse_tokens(1 if tokens is None else tokens)
        text = read_joined(paths, None if dataset is None else dataset_rows(dataset, split), self._encoding)
        return text, {"files": names_of(paths), "dataset": dataset, "split": dataset and split}

    def _first(self, text: str, tokens: int | str | None) -> tuple[str, list[int]]:
        """The start of a text that has so many tokens, and their ids."""
        if tokens is not None:
            starts = self._engine.encoder.tokens(text[: 64 * parse_tokens(tokens)]).starts
            text = text[: starts[min(parse_tokens(tokens), len(starts) - 1)]]
        return text, scorable_ids(self._engine, text)

    def _ask(
        self, kind: str, subjects: list[Subject], methods: list[str], limits: Limits, settings: dict[str, Any]
    ) -> Report:
        with workspace(self._folder, [subject.digest for subject in subjects], self._engine, self._progress) as work:
            predictions = ask_all(work, subjects, methods, limits)
            return self._report(
                kind, settings | {"methods": methods, **asdict(limits)}, summarize(predictions, methods)
            )

    def _scored(self, results: dict[str, Any], settings: dict[str, Any], words: int, ids: list[int]) -> Report:
        return self._report("ppl", settings | {"tokens": len(ids), "words": words}, summarize_losses(results, words))

    def _report(self, kind: str, settings: dict[str, Any], figures: dict[str, Any]) -> Report:
        engine = self._engine
        conditions = _conditions(engine.model, engine.record.name)
        conditions |= {"revision": engine.record.revision, "window": engine.bridge.window}
        return Report(kind=kind, settings=conditions | settings, **figures)


def _conditions(model: Any, name: str) -> dict[str, Any]:
    return {
        "model": Path(name).name if os.path.isabs(name) else name,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
        "threads": torch.get_num_threads(),
        "versions": {"retro-mem": __version__, **{name: version(name) for name in ("torch", "transformers")}},
    }


def _tasks(tasks: str | Sequence[str] | None, has_babi: bool) -> tuple[list[str], list[str]]:
    """Those that are generated, and bAbI's."""
    known = [*needles.TASKS, *babi.BABI_TASKS]
    if tasks is None:
        tasks = known if has_babi else list(needles.TASKS)
    for name in (names := listed(tasks)):
        if name not in known:
            raise InvalidInput(f"There is no task {name!r}. Use {', '.join(known)}.")
        if name in babi.BABI_TASKS and not has_babi:
            raise InvalidInput(f"{name} needs the folder of bAbI's files: --babi, or babi_folder= in Python.")
    return [name for name in needles.TASKS if name in names], [name for name in babi.BABI_TASKS if name in names]
