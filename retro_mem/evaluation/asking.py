"""Puts every question to every method, and keeps each answer as it comes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

from retro_mem.evaluation.methods import Finder, Limits, Readers, lazy_embedder
from retro_mem.evaluation.metrics import score
from retro_mem.evaluation.peak import Peak
from retro_mem.evaluation.questions import Question, Range, Subject, digest_of
from retro_mem.evaluation.workspace import Workspace
from retro_mem.lm.answering import Opened, write_answers
from retro_mem.lm.engine import Engine
from retro_mem.progress import progress_bar

# Decoding waits on the weights, so answers are written side by side, as far as their windows fit this many tokens.
_BATCH_ANSWERS, _BATCH_TOKENS = 24, 16_384
_QUOTED_CHARACTERS = 2000

Prediction = dict[str, Any]


def ask_all(work: Workspace, subjects: Sequence[Subject], methods: Sequence[str], limits: Limits) -> list[Prediction]:
    embedder, predictions = lazy_embedder(work.engine, limits), []
    for subject in subjects:
        Readers(work, subject, limits, embedder).check(methods)
    for number, subject in enumerate(subjects, 1):
        readers = Readers(work, subject, limits, embedder)
        for method in methods:
            title = f"{method}, text {number} of {len(subjects)}"
            for question, answer in _answers(work, readers, subject, method, limits, title):
                predictions.append(_prediction(subject, number, method, question, answer))
        if subject.store is None or all(later.store != subject.store for later in subjects[number:]):
            work.done_with(subject)
    return predictions


def _answers(
    work: Workspace, readers: Readers, subject: Subject, method: str, limits: Limits, title: str
) -> list[tuple[Question, dict[str, Any]]]:
    def key(question: Question) -> str:
        return digest_of((subject.digest, question.text, question.gold, astuple(limits)))

    journal, questions = work.journal(method), readers.questions(method)
    if unanswered := list({key(q): q for q in questions if journal.get(key(q)) is None}.values()):
        with (
            Peak(work.engine.bridge.device) as peak,
            readers.read(method) as (finder, read_s),
            progress_bar(title, len(unanswered), work.progress, "questions") as advance,
        ):
            finder(unanswered[0])  # so that no question pays for loading kernels and opening indexes
            for question, answer in _in_batches(work.engine, finder, unanswered, limits.max_new_tokens):
                journal.put(key(question), {**answer, "read_s": round(read_s, 3), **peak.so_far()})
                advance(1)
    return [(question, journal.get(key(question))) for question in questions]


def _in_batches(
    engine: Engine, finder: Finder, questions: list[Question], max_new_tokens: int
) -> Iterator[tuple[Question, dict[str, Any]]]:
    """Each question is timed alone up to its first token."""
    batch: list[tuple[Question, Opened, dict[str, Any]]] = []
    for number, question in enumerate(questions, 1):
        start = time.perf_counter()
        found, middle = finder(question), time.perf_counter()
        opened = found.open()
        opened.logits.argmax().item()  # waits for a GPU
        timing = {"retrieve_ms": _ms(middle - start), "prompt_ms": _ms(time.perf_counter() - middle)}
        batch.append(
            (question, opened, {"sources": found.sources, "window_tokens": len(opened.stream.window), **timing})
        )
        held = sum(answer["window_tokens"] for _, _, answer in batch) + len(opened.stream.window)
        if number == len(questions) or len(batch) == _BATCH_ANSWERS or held > _BATCH_TOKENS:
            start = time.perf_counter()
            texts = write_answers(engine, [opened for _, opened, _ in batch], max_new_tokens)
            decode_ms = _ms((time.perf_counter() - start) / len(batch))
            for (asked, _, answer), text in zip(batch, texts, strict=True):
                yield asked, {"prediction": text, **answer, "decode_ms": decode_ms}
            batch = []


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 1)


def _prediction(subject: Subject, number: int, method: str, question: Question, answer: dict[str, Any]) -> Prediction:
    def quoted(ranges: Sequence[Range]) -> list[dict[str, Any]]:
        return [
            {"start": start, "end": end, "text": subject.text[start:end] if end - start <= _QUOTED_CHARACTERS else None}
            for start, end in ranges
        ]

    place = (max if question.needs == "all" else min)(question.evidence, default=None)
    return {
        "method": method,
        "task": question.task,
        "document": subject.name,
        "document_number": number,
        "grows": subject.store is not None,
        "length": subject.length,
        "depth": None if place is None else round(place[0] / len(subject.text), 4),
        "question": question.text,
        "answers": list(question.answers),
        **answer,
        **{name: round(100 * value, 2) for name, value in score(answer["prediction"], question).items()},
        "evidence_found": question.is_covered(answer["sources"]),
        "sources": quoted(answer["sources"]),
        "evidence": quoted(question.evidence[:4]),
    }
