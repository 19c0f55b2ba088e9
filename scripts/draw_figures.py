"""Redraws the docs' figures from docs/results."""

import json
import re

import matplotlib.pyplot as plt
from common import RESULTS
from matplotlib.ticker import NullFormatter, StrMethodFormatter

OURS, OTHERS = "#d1495b", ["#00798c", "#edae49", "#30638e", "#8d96a3", "#66a182", "#6d597a"]
KINDS = {"head": "Retrieval-head keys", "hidden": "Hidden states"}


def recall():
    results = json.loads((RESULTS / "recall.json").read_text())
    figure, axes = plt.subplots(1, 2, figsize=(8, 2.3), sharey=True, layout="constrained")
    for ax, (name, title) in zip(axes, {"xquad": "XQuAD", "fairytaleqa": "FairytaleQA"}.items(), strict=True):
        rates = {method: 100 * found["top_1"] for method, found in results[name].items() if isinstance(found, dict)}
        ax.bar_label(ax.barh(list(rates), list(rates.values()), color=[OURS] + [OTHERS[3]] * 3), fmt="%.1f", padding=3)
        ax.set(title=f"{title}, {results[name]['tokens']:,} tokens", xlim=(0, 105))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.supxlabel("Questions whose answer is in the first passage (%)", fontsize=10)
    figure.savefig(RESULTS.parent / "recall.png", dpi=110)


def index():
    paths = sorted(RESULTS.glob("index-*.json"), key=lambda path: ("hidden" in path.stem, "1M" in path.stem))
    figure, axes = plt.subplots(-(-len(paths) // 2), 2, figsize=(11, 4 * -(-len(paths) // 2)), layout="constrained")
    for ax, path in zip(axes.flat, paths, strict=False):
        results = json.loads(path.read_text())
        sides = {name: side for name, side in results["sides"].items() if "curve" in side}
        # Of the peers that differ in their number of lists alone, the fastest is drawn.
        by_speed = sorted(sides, key=lambda name, sides=sides: sides[name]["queries_per_s"]["batch 4000, 1 threads"])
        fastest = {re.sub(r"IVF\d+", "", name): name for name in by_speed}.values()
        for name, color in zip([name for name in sides if name in fastest], [OURS, *OTHERS], strict=False):
            ax.plot(*zip(*sides[name]["curve"], strict=True), "o-", color=color, label=name, markersize=3)
        count, dim = results["keys"]
        ax.axvline(0.9, color="black", linewidth=0.5)
        ax.set(title=f"{KINDS[path.stem.split('-')[1]]}: {count:,} of {dim} dimensions", yscale="log", xlim=(0.7, 1))
        ax.set(xlabel="Recall@32", ylabel="Queries a second, one thread")
        ax.yaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
        ax.legend(fontsize=7, loc="lower left")
    for ax in axes.flat[len(paths) :]:
        ax.remove()
    figure.savefig(RESULTS.parent / "index.png", dpi=100)


def training():
    capacity, lengths, lookup, facts = (
        json.loads((RESULTS / f"nn-{name}.json").read_text()) for name in ("capacity", "lengths", "lookup", "facts")
    )
    figure, axes = plt.subplots(2, 3, figsize=(13, 7.5), layout="constrained")
    recalled, error, far, lone, batch, load = axes.flat
    for ax, name, label in (recalled, "recall", "Share recalled"), (error, "error", "Error: 1 - cosine"):
        for rule, found in capacity["rules"].items():
            ax.plot(
                [pairs / capacity["dim"] for pairs in capacity["pairs"]], found[name], "o-", label=rule, markersize=3
            )
        ax.set(title=f"Rules: {name}", xlabel="Pairs over dimensions", ylabel=label, xscale="log")
        ax.set_xticks([0.25, 1, 4], ["1/4", "1", "4"])
        ax.xaxis.set_minor_formatter(NullFormatter())
    for store, found in lengths["stores"].items():
        for name, by_length in found.items():
            if name != "train_s":
                points = zip(*((one["length"], one["accuracy"]) for one in by_length), strict=True)
                label = {"none": "no store"}.get(store, store) + ("" if name == "model" else f", {name}")
                far.plot(*points, "o-" if name == "model" else "x:", label=label)
    far.set(title="Trained on up to 128 tokens", xlabel="Tokens", ylabel="Accuracy (%)", xscale="log")
    for ax, tokens in (lone, "1"), (batch, "1024"):
        for layer, color in ("tree", OURS), ("product", OTHERS[0]):
            times = {int(slots): found[tokens][layer] for slots, found in lookup["microseconds"].items()}
            ax.plot(list(times), list(times.values()), "o-", color=color, label=layer)
        ax.set(title=f"Lookup in batches of {int(tokens):,}", xlabel="Slots", ylabel="µs", xscale="log", ylim=0)
    for layer, found in facts["layers"].items():
        load.plot(found["load_over_mean_by_percentile"], label=layer)
    load.set(title="Load on the slots", xlabel="Percentile, busiest first", ylabel="Over the mean")
    for ax in (recalled, far, lone, load):
        ax.legend(fontsize=8)
    figure.savefig(RESULTS.parent / "training.png", dpi=90)


if __name__ == "__main__":
    recall()
    index()
    training()
