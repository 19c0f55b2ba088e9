"""XQuAD and FairytaleQA, each joined into one document."""

import csv
import json
import re
import string
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    text: str
    answers: list[str]
    evidence: list[tuple[int, int]]
    """Character ranges: the answer itself in XQuAD, the sections that hold it in FairytaleQA."""
    gold: str
    """The paragraph or sections that the question was written from."""
    held_out: bool
    """Recall's constants were chosen on the even-numbered articles and stories. These are the odd ones."""


@dataclass(frozen=True)
class QASet:
    name: str
    text: str
    questions: list[Question]
    share: float
    """How much of a range, or of the passage if that is shorter, the two must have in common."""

    def holds_answer(self, question, start, end):
        return any(min(end, b) - max(start, a) >= self.share * min(b - a, end - start) for a, b in question.evidence)


def xquad(data):
    text, questions = "", []
    for number, article in enumerate(json.loads((data / "xquad" / "xquad.en.json").read_bytes())["data"]):
        for paragraph in article["paragraphs"]:
            for qa in paragraph["qas"]:
                answer = qa["answers"][0]
                start = len(text) + answer["answer_start"]
                evidence = [(start, start + len(answer["text"]))]
                questions.append(
                    Question(qa["question"], [answer["text"]], evidence, paragraph["context"], number % 2 == 1)
                )
            text += paragraph["context"] + "\n\n"
    return QASet("xquad", text, questions, share=1)


def fairytaleqa(data):
    def rows(path):
        with open(path, encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    text, questions = "", []
    for number, story in enumerate(sorted((data / "fairytaleqa" / "stories").glob("*.csv"))):
        sections = {}
        for row in rows(story):
            sections[int(row["section"])] = len(text), len(text) + len(row["text"])
            text += row["text"] + "\n\n"
        for row in rows(data / "fairytaleqa" / "questions" / story.name.replace("-story.csv", "-questions.csv")):
            evidence = [sections[int(section)] for section in row["cor_section"].split(",")]
            gold = "\n\n".join(text[start:end] for start, end in evidence)
            questions.append(
                Question(row["question"], [row["answer1"], row["answer4"]], evidence, gold, number % 2 == 1)
            )
    return QASet("fairytaleqa", text, questions, share=0.5)


def f1(prediction, answers):
    """SQuAD's: the overlap in words with the closest answer, ignoring case, punctuation and articles."""

    def words(text):
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    found = words(prediction)
    return max(2 * (found & gold).total() / max(1, found.total() + gold.total()) for gold in map(words, answers))
