"""Lays a report out as one HTML page. The template escapes all that it is given."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from retro_mem.evaluation.needles import DEPTHS
from retro_mem.evaluation.summary import Figures, grouped
from retro_mem.evaluation.tables import tables_of
from retro_mem.units import format_tokens

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 440, 12, 212  # of a chart's plot
_MOST_FAILURES = 200
_FAILING_F1 = 50

Points = Sequence[tuple[float, float]]


def page(report: Mapping[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("retro_mem.evaluation", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    parts = {"ppl": _perplexity, "mqar": _recall}.get(report["kind"], _answers)(report)
    return environment.get_template("page.jinja").render(
        report=report, tables=tables_of(report), left=_LEFT, right=_RIGHT, bottom=_BOTTOM, **parts
    )


def _recall(report: Mapping[str, Any]) -> Figures:
    lines = {name: [(p["length"], p["accuracy"]) for p in m["by_length"]] for name, m in report["methods"].items()}
    chart = _chart("Accuracy (%) by length", lines, list(lines), report["settings"]["lengths"], math.log2, (0, 100))
    return {"sections": [{"title": "By length", "chart": chart, "maps": []}], "failures": None}


def _perplexity(report: Mapping[str, Any]) -> Figures:
    methods = report["methods"]
    lines = {name: [(part["end"], part["perplexity"]) for part in m["by_position"]] for name, m in methods.items()}
    ends = [end for points in list(lines.values())[:1] for end, _ in points]
    values = [value for points in lines.values() for _, value in points] or [1]
    chart = _chart("Perplexity by position", lines, list(lines), ends[::-4], float, (0.9 * min(values), max(values)))
    return {"sections": [{"title": "By position", "chart": chart, "maps": []}], "failures": None}


def _answers(report: Mapping[str, Any]) -> Figures:
    methods, measure = list(report["methods"]), "F1" if report["kind"] == "qa" else "Right answers"
    sections = []
    for task, predictions in grouped(report["predictions"], "task").items():
        by_method, lengths = grouped(predictions, "method"), sorted(grouped(predictions, "length"))
        lines = {
            name: [(length, fmean(p["f1"] for p in some)) for length, some in sorted(grouped(own, "length").items())]
            for name, own in by_method.items()
        }
        top = min(100, 20 * math.ceil(max(1, *(value for points in lines.values() for _, value in points)) / 20))
        chart = _chart(f"{measure} (%) by length", lines, methods, lengths, math.log2, (0, top))
        maps = [_heat_map(name, own, lengths) for name, own in by_method.items() if name not in ("none", "gold")]
        sections.append({"title": task, "chart": chart, "maps": [found for found in maps if found]})
    own = [p for p in report["predictions"] if p["method"] == methods[0]]
    # Those where the evidence was missed come first, as they are the retriever's.
    failed = sorted(
        (p for p in own if p["f1"] < _FAILING_F1), key=lambda p: (p["evidence_found"] is not False, p["f1"])
    )
    failures = {"method": methods[0] if methods else "", "count": len(failed), "of": len(own)}
    return {"sections": sections, "measure": measure, "failures": failures | {"shown": failed[:_MOST_FAILURES]}}


def _chart(
    title: str,
    lines: Mapping[str, Points],
    methods: list[str],
    ticks: Sequence[int],
    scale: Callable[[float], float],
    heights: tuple[float, float],
) -> Figures:
    """A method has the same colour in every chart."""
    places = [scale(x) for points in lines.values() for x, _ in points] or [0]
    first, last, (low, high) = min(places), max(places), heights

    def x_of(x: float) -> float:
        return round(
            _LEFT + 12 + (_RIGHT - _LEFT - 24) * ((scale(x) - first) / (last - first) if last > first else 0.5), 1
        )

    def y_of(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - low) / (high - low), 1)

    return {
        "title": title,
        "x_ticks": [(x_of(tick), format_tokens(tick)) for tick in ticks],
        "y_ticks": [(y_of(y), f"{y:.3g}") for y in (low + (high - low) * step / 4 for step in range(5))],
        "lines": [
            {"name": name, "colour": methods.index(name) % 10, "points": [(x_of(x), y_of(y), y) for x, y in points]}
            for name, points in lines.items()
        ],
    }


def _heat_map(method: str, predictions: list[Figures], lengths: list[int]) -> Figures | None:
    cells: dict[tuple[int, int], list[float]] = {}
    for p in predictions:
        if p["depth"] is not None:
            cells.setdefault((min(DEPTHS - 1, int(p["depth"] * DEPTHS)), p["length"]), []).append(p["f1"])
    rows = [
        (
            f"{100 * depth // DEPTHS} to {100 * (depth + 1) // DEPTHS}%",
            [(fmean(found), len(found)) if (found := cells.get((depth, length))) else None for length in lengths],
        )
        for depth in range(DEPTHS)
    ]
    return {"method": method, "lengths": list(map(format_tokens, lengths)), "rows": rows} if cells else None
