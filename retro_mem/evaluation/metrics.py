"""Scores an answer as its benchmark does, and says how far a mean can be trusted."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex

from retro_mem.evaluation.questions import Question

_HAN = regex.compile(r"\p{Han}")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_RESAMPLES = 2000


def score(prediction: str, question: Question) -> dict[str, float]:
    """Exact match, F1 and ROUGE-L from 0 to 1, each against the answer that suits it best."""
    if question.scoring in ("choice", "value"):
        right = float(_is_right(prediction, question))
        return {"exact_match": right, "f1": right, "rouge_l": right}
    if question.scoring == "first line":
        prediction = prediction.lstrip("\n").partition("\n")[0]
    chinese = any(map(_HAN.search, [question.text, *question.answers]))
    said, wanted = _words(prediction, chinese), [_words(answer, chinese) for answer in question.answers]
    return {
        "exact_match": float(said in wanted),
        "f1": max(_harmonic((Counter(said) & Counter(words)).total(), said, words) for words in wanted),
        "rouge_l": max(_harmonic(_longest_common(said, words), said, words) for words in wanted),
    }


def _is_right(prediction: str, question: Question) -> bool:
    """To offer a second value beside the right one is wrong. To repeat one from the question is not."""
    if question.scoring == "choice":
        return any(_options(prediction) == _options(answer) for answer in question.answers)
    offered, asked = (set(re.findall(question.values, text.lower())) for text in (prediction, question.text))
    answers = {answer.lower() for answer in question.answers}
    return bool(offered & answers) and offered <= answers | asked


def _options(text: str) -> set[str] | list[str]:
    """The letters that a text starts with, as in "B", "(B) Paris" or "A, C". Failing that, its words."""
    letters = re.match(r"\W*[A-H]+\b(?:(?:, ?| and |, and )[A-H]\b)*(?! [a-z])", text)
    return set(re.findall("[A-H]", letters[0])) if letters else _words(text, chinese=False)


def _words(text: str, chinese: bool) -> list[str]:
    """As SQuAD has them: without case, punctuation and articles. In Chinese each character is one."""
    text = text.lower().translate(_ASCII_PUNCTUATION)
    if chinese:
        return list(_HAN.sub(r" \g<0> ", regex.sub(r"\p{P}", "", text)).split())
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def _harmonic(shared: int, said: list[str], wanted: list[str]) -> float:
    return 2 * shared / (len(said) + len(wanted)) if said or wanted else 1.0


def _longest_common(first: list[str], second: list[str]) -> int:
    """The length of their longest common subsequence."""
    lengths = [0] * (len(second) + 1)
    for word in first:
        before = lengths.copy()
        for at, other in enumerate(second):
            lengths[at + 1] = before[at] + 1 if word == other else max(before[at + 1], lengths[at])
    return lengths[-1]


def interval(values: Sequence[float], questions: Sequence[str]) -> tuple[float, float]:
    """The 95% bootstrap interval of the mean. Of differences between two methods, it is the paired interval.

    A question that was asked at several lengths is drawn with all of its values.
    """
    numbers, generator = np.unique(questions, return_inverse=True)[1], np.random.default_rng(0)
    sums, counts = np.bincount(numbers, values), np.bincount(numbers)
    draws = (generator.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    means = [sums[drawn].sum() / counts[drawn].sum() for drawn in draws]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
