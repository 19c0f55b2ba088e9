"""From predictions and losses to the figures of a report."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from retro_mem.evaluation.metrics import interval
from retro_mem.evaluation.questions import digest_of

_SCORES = "f1", "exact_match", "rouge_l"
_STAGES = "retrieve_ms", "prompt_ms", "decode_ms"

Figures = dict[str, Any]


def grouped(predictions: Iterable[Figures], field: str) -> dict[Any, list[Figures]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[prediction[field]].append(prediction)
    return dict(groups)


def summarize(predictions: Sequence[Figures], methods: Sequence[str]) -> Figures:
    """Over all questions, and for each task and length."""
    groups = [
        {"task": task, "length": length, "methods": _by_method(some, methods)}
        for task, of_task in grouped(predictions, "task").items()
        for length, some in sorted(grouped(of_task, "length").items())
    ]
    return {"methods": _by_method(predictions, methods), "groups": groups, "predictions": list(predictions)}


def _by_method(predictions: Sequence[Figures], methods: Sequence[str]) -> dict[str, Figures]:
    found = grouped(predictions, "method")
    first = {_question(p): p["f1"] for p in found.get(methods[0], ())}
    return {name: _figures(found[name], {} if name == methods[0] else first) for name in methods if name in found}


def _question(prediction: Figures) -> tuple[Any, ...]:
    return prediction["document_number"], prediction["question"], prediction["depth"], *prediction["answers"]


def _figures(predictions: list[Figures], first: dict[tuple[Any, ...], float]) -> Figures:
    """`first` is the F1 of the method that the others are set against, for each question."""

    def mean(field: str) -> float:
        return round(fmean(prediction[field] for prediction in predictions), 2)

    def bounds(values: list[float], of: list[Figures]) -> list[float]:
        return [round(bound, 2) for bound in interval(values, [digest_of((p["question"], p["answers"])) for p in of])]

    known = [p["evidence_found"] for p in predictions if p["evidence_found"] is not None]
    paired = [p for p in predictions if _question(p) in first]
    differences = [p["f1"] - first[_question(p)] for p in paired]
    # A text that grows has been read once, by its last stage.
    readings = {p["document"] if p["grows"] else p["document_number"]: p["read_s"] for p in predictions}
    return {
        "questions": len(predictions),
        **{name: mean(name) for name in _SCORES},
        "f1_interval": bounds([prediction["f1"] for prediction in predictions], predictions),
        "f1_difference": round(fmean(differences), 2) if differences else None,
        "f1_difference_interval": bounds(differences, paired) if differences else None,
        "evidence_recall": round(100 * fmean(known), 2) if known else None,
        "window_tokens": mean("window_tokens"),
        "read_s": round(sum(readings.values()), 2),
        **{name: mean(name) for name in _STAGES},
        "first_token_ms": round(mean("retrieve_ms") + mean("prompt_ms"), 2),
        **{name: max(p[name] for p in predictions) for name in predictions[0] if name.startswith("peak_")},
    }


def summarize_losses(results: dict[str, Figures], words: int) -> Figures:
    """Word-level perplexity spreads the same summed loss over `words`."""

    def perplexity(loss: float, count: int) -> float:
        return round(math.exp(min(loss / count, 700)), 4)

    methods = {}
    for name, result in results.items():
        stretches, loss = result["stretches"], sum(loss for _, _, loss in result["stretches"])
        methods[name] = {
            "perplexity": perplexity(loss, stretches[-1][1] - 1),
            "word_perplexity": perplexity(loss, max(1, words)),
            "by_position": [{"start": a, "end": b, "perplexity": perplexity(loss, b - a)} for a, b, loss in stretches],
            **{field: round(value, 2) for field, value in result.items() if field != "stretches"},
        }
    return {"methods": methods}
