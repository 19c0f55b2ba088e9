"""A report's figures as tables, for the terminal and the page alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from retro_mem.evaluation.summary import Figures, grouped
from retro_mem.units import format_size, format_tokens

Column = tuple[str, Callable[[Figures], str]]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def as_text(table: Table) -> str:
    lines = [table.header, *table.rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        [table.title, *("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in lines)]
    )


def tables_of(report: Mapping[str, Any]) -> list[Table]:
    methods = report["methods"]
    if report["kind"] == "mqar":
        return [_by_pairs(methods)]
    if report["kind"] == "ppl":
        return [_by_method("Perplexity", methods, _PERPLEXITY), _by_position(methods)]
    needles, first = report["kind"] == "needle", report["settings"]["methods"][0]
    scores = [
        ("questions", _shown("questions", ",")),
        ("right" if needles else "F1", _bounded("f1", ".1f")),
        (f"against {first}", _bounded("f1_difference", "+.1f")),
        *([] if needles else [("exact", _shown("exact_match", ".1f")), ("ROUGE-L", _shown("rouge_l", ".1f"))]),
        ("evidence", _shown("evidence_recall", ".1f")),
    ]
    tables = [_by_method("Scores in %, with 95% intervals", methods, scores), _by_method("Costs", methods, _COSTS)]
    if len(report["groups"]) > 1:
        tables += [_by_length(task, groups, needles) for task, groups in grouped(report["groups"], "task").items()]
    return tables


def _shown(field: str, form: str) -> Callable[[Figures], str]:
    return lambda figures: "-" if figures.get(field) is None else format(figures[field], form)


def _bounded(field: str, form: str) -> Callable[[Figures], str]:
    pattern = "{:F} ({:F} to {:F})".replace("F", form)
    return lambda figures: (
        "-" if figures[field] is None else pattern.format(figures[field], *figures[f"{field}_interval"])
    )


def _peak(figures: Figures) -> str:
    gpu = f" + {format_size(figures['peak_gpu_bytes'])} GPU" if "peak_gpu_bytes" in figures else ""
    return format_size(figures["peak_ram_bytes"]) + gpu


_COSTS: list[Column] = [
    ("tokens seen", _shown("window_tokens", ",.0f")),
    ("read s", _shown("read_s", ",.1f")),
    ("retrieve ms", _shown("retrieve_ms", ",.0f")),
    ("prompt ms", _shown("prompt_ms", ",.0f")),
    ("first token ms", _shown("first_token_ms", ",.0f")),
    ("decode ms", _shown("decode_ms", ",.0f")),
    ("peak memory", _peak),
]
_PERPLEXITY: list[Column] = [
    ("a token", _shown("perplexity", ",.2f")),
    ("a word", _shown("word_perplexity", ",.6g")),
    ("seconds", _shown("seconds", ",.1f")),
    ("peak memory", _peak),
]


def _by_method(title: str, methods: Mapping[str, Figures], columns: list[Column]) -> Table:
    rows = [[name, *(show(figures) for _, show in columns)] for name, figures in methods.items()]
    return Table(title, ["method", *(heading for heading, _ in columns)], rows)


def _by_length(task: str, groups: list[Figures], needles: bool) -> Table:
    def cell(figures: Figures) -> str:
        return f"{_shown('f1', '.1f')(figures)} / {_shown('evidence_recall', '.1f')(figures)}"

    names = dict.fromkeys(name for group in groups for name in group["methods"])
    rows = [[name, *(cell(group["methods"].get(name, {})) for group in groups)] for name in names]
    counts = ["questions", *(f"{max(m['questions'] for m in group['methods'].values()):,}" for group in groups)]
    title = f"{task}: {'right' if needles else 'F1'} / evidence found, by length"
    return Table(title, ["method", *(format_tokens(group["length"]) for group in groups)], [*rows, counts])


def _by_pairs(methods: Mapping[str, Figures]) -> Table:
    rows = [
        [*(f"{parts[0][name]:,}" for name in ("length", "pairs", "queries")), *(f"{p['accuracy']:.2f}" for p in parts)]
        for parts in zip(*(figures["by_length"] for figures in methods.values()), strict=True)
    ]
    return Table("Accuracy in %", ["tokens", "pairs", "queries", *methods], rows)


def _by_position(methods: Mapping[str, Figures]) -> Table:
    rows = [
        [f"{parts[0]['start']:,} to {parts[0]['end']:,}", *(f"{part['perplexity']:,.2f}" for part in parts)]
        for parts in zip(*(figures["by_position"] for figures in methods.values()), strict=True)
    ]
    return Table("By position", ["tokens", *methods], rows)
