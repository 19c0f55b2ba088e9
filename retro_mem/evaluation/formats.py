"""Reads question-answering sets: SQuAD, FairytaleQA, LongBench, L-Eval, and tables of the user's own."""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from retro_mem.corpus.rows import Row, read_rows
from retro_mem.errors import InvalidInput
from retro_mem.evaluation.questions import Context, Question, Range
from retro_mem.text import require_text

_STORY, _QUESTIONS = "-story.csv", "-questions.csv"
_FIRST_LINE_SETS = ("triviaqa",)  # LongBench scores only the first line of these
_OTHER_SETS = re.compile(  # LongBench's that are not question answering
    r"trec|lsht|samsum|gov_report|qmsum|multi_news|vcsum|passage_(count|retrieval_..)|lcc|repobench-p"
)
_FILE_NAME = re.compile(r"[^\n]{1,200}\.(txt|md|pdf|html?|docx?)", re.IGNORECASE)
_MOST_MENTIONS = 64


def read_contexts(path: Path, encoding: str, document: str | None) -> list[Context]:
    """`document` is the text for rows that have none."""
    if path.is_dir():
        if not (tables := sorted(path.rglob(f"*{_QUESTIONS}"))):
            raise InvalidInput(f"{path} is a folder, and holds no FairytaleQA files. Name the file of questions.")
        return [_fairytale(table, encoding) for table in tables]
    if path.name.endswith(_STORY):
        return [_fairytale(_partner(path, _STORY, _QUESTIONS), encoding)]
    rows = list(read_rows(path, encoding))
    if rows and "cor_section" in rows[0].cells and path.name.endswith(_QUESTIONS):
        return [_fairytale(path, encoding)]
    return contexts_of(rows, str(path), document)


def contexts_of(rows: Iterable[Row], name: str, document: str | None) -> list[Context]:
    """Rows with the same text become one context, so that it is read once."""
    contexts: dict[str, Context] = {}
    for row in rows:
        try:
            for title, text, question in _questions(row, document):
                if text not in contexts:
                    require_text(text, f"The document in {row.place}")
                    label = str(title or f"{Path(name).name} {len(contexts) + 1}")
                    contexts[text] = Context(label, text, [], label)
                for part in question.text, *filter(None, question.answers):
                    require_text(part, f"A question or answer in {row.place}")
                contexts[text].questions.append(question)
        except InvalidInput:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InvalidInput(f"In {row.place}, a field is missing or has the wrong shape: {error!r}.") from error
    if not contexts:
        raise InvalidInput(f"{name} has no questions.")
    return list(contexts.values())


def _questions(row: Row, document: str | None) -> Iterator[tuple[Any, str, Question]]:
    own = "question" in row.cells
    if not own and ("data" in row.cells or "paragraphs" in row.cells):
        for article in row.cells.get("data", [row.cells]):
            for paragraph in article["paragraphs"]:
                for qa in paragraph["qas"]:
                    answers = [(answer["text"], answer["answer_start"]) for answer in qa["answers"]]
                    yield article.get("title"), paragraph["context"], _squad(paragraph["context"], qa, answers)
    elif not own and "instructions" in row.cells:
        text = row.text("input")
        scoring: Literal["words", "choice"] = "choice" if row.get("evaluation") == "exam" else "words"
        for asked, answer in zip(_strings(row.cells["instructions"]), _strings(row.cells["outputs"]), strict=True):
            yield None, text, Question(asked, (answer,), scoring=scoring, task=row.get("source") or "qa")
    else:
        columns = "document", "context"
        text = document if document is not None and row.get(*columns) is None else row.text(*columns)
        if _FILE_NAME.fullmatch(text):
            raise InvalidInput(
                f"In {row.place}, the document {text!r} looks like a file's name. Put the text itself there, or drop "
                "the column and give --document."
            )
        yield row.get("title"), text, _plain(row, text)


def _squad(text: str, qa: dict[str, Any], answers: list[tuple[str, int]]) -> Question:
    """Composing accents moves offsets a little, so each answer is taken where it stands nearest to its own."""
    nearest = (sorted(_mentions(text, answer), key=lambda at: abs(at[0] - start))[:1] for answer, start in answers)
    evidence = tuple(dict.fromkeys(place for found in nearest for place in found))
    return Question(qa["question"], tuple(answer for answer, _ in answers) or ("",), evidence, ((0, len(text)),))


def _plain(row: Row, text: str) -> Question:
    task = str(row.get("dataset") or "qa")
    if "input" in row.cells and _OTHER_SETS.fullmatch(task.removesuffix("_e")):
        raise InvalidInput(f"In {row.place}, LongBench's {task} is not scored by F1. Use its question-answering sets.")
    asked, given = row.text("question", "input"), row.get("answers", "answer")
    if isinstance(given, dict):  # SQuAD, as the hub has it
        return _squad(text, {"question": asked}, list(zip(given["text"], given["answer_start"], strict=True)))
    if not (answers := _strings(given or row.text("answers", "answer"))):
        raise ValueError("the list of answers is empty")
    scoring: Literal["words", "first line"] = "first line" if task.removesuffix("_e") in _FIRST_LINE_SETS else "words"
    quotes = _strings(row.get("evidence") or [])
    if not quotes:
        mentions = [place for answer in answers for place in _mentions(text, answer, whole_words=True)]
        evidence = tuple(mentions) if len(mentions) <= _MOST_MENTIONS else ()
        return Question(asked, answers, evidence, scoring=scoring, task=task)
    for quote in quotes:
        if not _mentions(text, quote):
            raise InvalidInput(f"In {row.place}, the evidence {quote[:60]!r} is not in the document.")
    evidence = tuple(_mentions(text, quote)[0] for quote in quotes)
    gold = tuple(sorted({_paragraph_around(text, *place) for place in evidence}))
    return Question(asked, answers, evidence, gold, "all", scoring, task=task)


def _strings(value: Any) -> tuple[str, ...]:
    """A list, a cell that spells one as JSON or Python would, or one value."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            value = json.loads(value) if value.lstrip("[ ").startswith('"') else ast.literal_eval(value.strip())
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in values):
        raise TypeError("a text or a list of texts is needed")
    return tuple(map(str, values))


def _mentions(text: str, quote: str, whole_words: bool = False) -> list[Range]:
    """However its lines are wrapped."""
    pattern = r"\s+".join(map(re.escape, quote.split()))
    found = [match.span() for match in re.finditer(pattern, text)] if pattern else []
    inside_word = re.compile(r"(?<=\w)\w", re.ASCII).match
    return [(a, b) for a, b in found if not (whole_words and (inside_word(text, a) or inside_word(text, b)))]


def _paragraph_around(text: str, start: int, end: int, most_characters: int = 500) -> Range:
    first, last = max(0, start - most_characters), min(len(text), end + most_characters)
    before, after = text.rfind("\n\n", first, start), text.find("\n\n", end, last)
    return first if before < 0 else before + 2, last if after < 0 else after


def _fairytale(table: Path, encoding: str) -> Context:
    text, sections, questions = "", {}, []
    for row in read_rows(_partner(table, _QUESTIONS, _STORY), encoding):
        text += "\n\n" * bool(text)
        sections[row.text("section").strip()] = len(text), len(text := text + row.text("text"))
    for row in read_rows(table, encoding):
        numbers = re.findall(r"\d+", row.text("cor_section"))
        if not numbers or not sections.keys() >= set(numbers):
            raise InvalidInput(f"In {row.place}, 'cor_section' names a section that the story lacks.")
        evidence = tuple(sections[number] for number in numbers)
        answers = tuple(filter(None, [row.text("answer1"), row.get("answer4")]))
        questions.append(Question(row.text("question"), answers, evidence, evidence, "half"))
    name = table.name.removesuffix(_QUESTIONS)
    return Context(name, text, questions, name)


def _partner(path: Path, ending: str, other: str) -> Path:
    """A story's questions, or their story: beside the file, or in a folder beside its own."""
    name, folder = path.name.removesuffix(ending) + other, path.resolve().parent
    twin = Path(str(folder).replace("questions", "section-stories"))  # as the FairytaleQA repository has them
    for found in folder / name, twin / name, *sorted(folder.parent.glob("*/*" + other)):
        if found.name == name and found.is_file():
            return found
    raise InvalidInput(f"{path} needs {name}, in its folder or in one beside that.")
