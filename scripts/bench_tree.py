"""The tree by itself: inserts, drift with each mechanism on and off, and growth with size.

python scripts/bench_tree.py KEYS inserts|drift|growth

KEYS is the folder that collect_keys.py wrote.
"""

import argparse
import time
from pathlib import Path

import faiss
import numpy as np
from bench_index import METRICS, TARGET, beam_for, load_keys, queries_a_second, recall, true_neighbors
from common import RESULTS, save_results
from index_peers import K, set_effort, use_threads

from retro_mem.indexers import TreeIndex
from retro_mem.indexers.tree.index import load_kernels
from retro_mem.kernels import codes

VARIANTS = [
    {},
    {"epsilon": 0.05},
    {"ema": 0.0},
    {"ema": 0.3},
    {"balance": 0.02},
    {"refile": False},
    {"merge": False},
]


def tuned(sample, metric="ip", **settings):
    index = TreeIndex(sample.shape[1], metric, **settings)
    index.tune(sample, K, TARGET)
    return index


def searcher_of(index):
    def searcher(beam, rescored):
        set_effort(index, beam, rescored)
        return lambda queries: index.search(queries, K).ids

    return searcher


def inserts(folder):
    """Keys a second in batches of 64. The tree goes from 100k to 200k keys, retuning itself; HNSW from 100k to 110k."""

    def rate(index, keys, search_every):
        start = time.perf_counter()
        for at in range(0, len(keys), 64):
            index.add(keys[at : at + 64])
            if search_every or at + 64 >= len(keys):  # a search makes the tree index whatever is waiting
                index.search(keys[:1], K)
        return round(len(keys) / (time.perf_counter() - start))

    results = {}
    for kind, metric in METRICS.items():
        keys, _, sample = load_keys(folder, kind, "200k")
        results[kind], graph = {}, faiss.index_factory(keys.shape[1], "HNSW32,SQ8", faiss.METRIC_INNER_PRODUCT)
        prepared = codes.unit_rows(keys) if metric == "cosine" else keys - keys.mean(0)
        graph.train(prepared)
        graph.add(prepared[:100_000])
        for search_every, name in enumerate(["adds alone", "a search after each add"]):
            tree = tuned(sample, metric)
            tree.add(keys[:100_000])
            ours = rate(tree, keys[100_000:], search_every)
            theirs = rate(graph, prepared[graph.ntotal :][:5000], search_every)
            results[kind][name] = {"tree": ours, "hnsw": theirs, "ratio": round(ours / theirs, 2)}
    return results


def drift(folder):
    """From empty through the last 240k keys, which span four texts. Each key added pushes half an old one out."""
    keys, queries, sample = load_keys(folder, "head", "1M")
    keys, half = keys[-240_000:], 120_000
    truth = true_neighbors(keys[half:], queries, "ip") + half
    fresh = tuned(sample)
    fresh.add(keys[half:], np.arange(half, len(keys)))
    effort = fresh._effort

    def describe(index):
        sizes, searcher = index.leaf_sizes(), searcher_of(index)
        beam = beam_for(searcher, effort.rescored, queries, truth, index._widest, effort.beam)
        return {
            "recall": round(recall(searcher(effort.beam, effort.rescored)(queries), truth), 3),
            "keys_scanned_for_target": round(beam * sizes.mean()),
            "mean_leaf": round(sizes.mean()),
            "largest_leaf_over_mean": round(float(sizes.max() / sizes.mean()), 2),
        }

    results = {"beam": effort.beam, "fresh": describe(fresh)}
    for settings in VARIANTS:
        index = tuned(sample, **settings)
        for at in range(0, len(keys), 1000):
            index.add(keys[at : at + 1000])
            index.remove(range(at // 2, at // 2 + 500))
            index.search(queries[:1], K)
        results[str(settings or "defaults")] = {**describe(index), "last_rebuilt_at_keys": index._since.built_keys}
    return {**results, "second leaf": second_leaf(fresh, queries, truth)}


def second_leaf(index, queries, truth):
    """What filing each key under its runner-up leaf too would cost, worked out from the same labels."""
    tree = index._built[0]
    leaves = tree.nodes.at_level(0)
    entries, _ = tree.nodes.read(leaves)
    labels = codes.decode(tree.nodes.entries_at(*tree._label_places(leaves)))
    nearest = faiss.knn(codes.decode(entries), labels, 2)[1]
    homes = np.empty((index._log.next_id, 2), np.int64)
    homes[index._log.ids.data[entries[:, codes.REFERENCE]]] = nearest
    order = np.argsort(-(queries @ index._built[1].queries) @ labels.T)
    ranks = np.take_along_axis(np.argsort(order), homes[truth].reshape(len(truth), -1), 1).reshape(*truth.shape, 2)

    def scanned(copies):
        needed = int(np.quantile(ranks[..., :copies].min(2), TARGET)) + 1
        return round(np.bincount(nearest[:, :copies].ravel(), minlength=len(labels))[order[:, :needed]].sum(1).mean())

    return {"keys_scanned_with_one": scanned(1), "keys_scanned_with_two": scanned(2)}


def growth(folder):
    """Microseconds a query on one thread. Smaller sets are samples of the million.

    Ten million are it ten times over with noise. Noise makes search harder, so a million are made that way too.
    """
    keys, queries, sample = load_keys(folder, "head", "1M")
    random, queries, results = np.random.default_rng(0), queries[:1000], {}
    random.shuffle(keys)
    real, noise = keys, 0.3 * keys.std(0)
    for size, copies in ((10_000, 1), (100_000, 1), (1_000_000, 1), (1_000_000, 10), (10_000_000, 10)):
        keys = real[: size // copies]
        if copies > 1:
            keys = np.concatenate(
                [keys + noise * random.standard_normal(keys.shape, np.float32) for _ in range(copies)]
            )
        use_threads(2)
        index = tuned(sample)
        start = time.perf_counter()
        index.add(keys)
        seconds, rescored = time.perf_counter() - start, index._effort.rescored
        truth = index._scan(queries, K, None)[1]
        use_threads(1)
        searcher = searcher_of(index)
        beam = beam_for(searcher, rescored, queries, truth, index._widest, index._effort.beam)
        results[f"{size} synthetic" if copies > 1 else str(size)] = {
            "build_s": round(seconds, 1),
            "height": index._built[0].height,
            "us_at_beam_32": round(1e6 / queries_a_second(searcher(32, rescored), queries, len(queries)), 1),
            "recall_at_beam_32": round(recall(searcher(32, rescored)(queries), truth), 3),
            "beam_for_target": beam,
            "us_at_target": round(1e6 / queries_a_second(searcher(beam, rescored), queries, len(queries)), 1),
        }
    return results


def main():
    jobs = {job.__name__: job for job in (inserts, drift, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keys", type=Path)
    parser.add_argument("jobs", choices=jobs, nargs="+")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    load_kernels()
    for name in args.jobs:
        use_threads(2)
        results = jobs[name](args.keys)
        print(*results.items(), sep="\n", flush=True)
        save_results(f"tree-{name}", results, args.results, ("numba", "faiss-cpu"))


if __name__ == "__main__":
    main()
