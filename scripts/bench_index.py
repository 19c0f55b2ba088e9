"""The tree against FAISS and ScaNN, each tuned in this run, at recall@32 = 0.90.

python scripts/bench_index.py KEYS head|hidden 200k|1M

KEYS is the folder that collect_keys.py wrote. To hold every side to AVX2 on a newer processor, set
NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+bmi,+popcnt FAISS_OPT_LEVEL=avx2 (ScaNN has no such switch).
"""

import argparse
import time
from pathlib import Path

import numpy as np
from common import RESULTS, SIZES, save_results
from index_peers import K, Tree, peers, use_threads

from retro_mem.indexers import ExactIndex
from retro_mem.indexers.tree.index import load_kernels
from retro_mem.indexers.tuning import Effort, least_beam
from retro_mem.kernels.codes import unit_rows

TARGET, QUERIES, TUNING_QUERIES = 0.9, 4000, 1000
METRICS = {"head": "ip", "hidden": "cosine"}


def load_keys(folder, kind, size):
    """Keys, queries, and other queries for the tree to adapt to."""
    queries = np.load(folder / f"{kind}-{size}-queries.npy")
    return np.array(np.load(folder / f"{kind}.npy", mmap_mode="r")[: SIZES[size]]), queries[:QUERIES], queries[QUERIES:]


def true_neighbors(keys, queries, metric):
    exact = ExactIndex(keys.shape[1], metric)
    exact.add(keys)
    return exact.search(queries, K).ids


def recall(found, truth):
    return float((found[:, :, None] == truth[: len(found), None]).any(1).mean())


def queries_a_second(search, queries, batch, seconds=0.12):
    """The best of three spells. Each carries on where the last stopped, so that no cache is warm with its answers."""
    best, at = 0, 0
    for _ in range(3):
        done, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            at = at if at + batch <= len(queries) else 0
            search(queries[at : at + batch])
            at, done = at + batch, done + batch
        best = max(best, done / elapsed)
    return best


def beam_for(searcher, rescored, queries, truth, widest, guess=16):
    found = least_beam(
        lambda e: recall(searcher(e.beam, e.rescored)(queries), truth) >= TARGET, rescored, guess, widest
    )
    return found and found.beam


def best_effort(side, queries, truth):
    """From the most rescoring down, for as long as it pays."""
    best, best_rate, beam = None, 0, 16
    for rescored in side.rescorings[::-1]:
        beam = beam_for(
            side.searcher, rescored, queries, truth, min(side.widest, 3 * beam if best else side.widest), beam
        )
        if beam is None:
            break
        rate = queries_a_second(side.searcher(beam, rescored), queries, len(queries), seconds=0.02)
        if rate > best_rate:
            best, best_rate = Effort(beam, rescored), rate
        elif rate < 0.85 * best_rate:
            break
    return best


def measure(side, keys, queries, truth, threads):
    use_threads(threads)
    np.ones(3 * keys.nbytes, np.uint8)  # a virtual machine's RAM is slow at its first touch, whoever comes first
    start = time.perf_counter()
    side.build(keys)
    result = {"build_s": round(time.perf_counter() - start, 1)}
    use_threads(1)
    effort = best_effort(side, queries[:TUNING_QUERIES], truth)
    if effort is None:
        return {**result, "reaches_target": False}

    # Two beams whose recalls lie on either side of the target. Speed is interpolated between them.
    use_threads(threads)
    recalls, beam, step = {}, effort.beam, max(1, effort.beam // 16)
    while 1 <= beam <= side.widest and beam not in recalls:
        recalls[beam] = recall(side.searcher(beam, effort.rescored)(queries), truth)
        beam += step if recalls[beam] < TARGET else -step
    beams = sorted(list(recalls)[-2:])
    result.update(
        beams=beams, rescored=effort.rescored, recalls=[round(recalls[b], 4) for b in beams], queries_per_s={}
    )
    for count in sorted({1, threads}):
        use_threads(count)
        for batch in (1, 64, QUERIES):
            rates = [np.log(queries_a_second(side.searcher(b, effort.rescored), queries, batch)) for b in beams]
            rate = np.exp(np.interp(TARGET, result["recalls"], rates))
            result["queries_per_s"][f"batch {batch}, {count} threads"] = round(rate)

    use_threads(1)
    some, result["curve"] = queries[:TUNING_QUERIES], []
    for factor in (0.35, 0.6, 1, 1.7, 3):
        rescored = effort.rescored * max(1, factor) ** 0.5
        search = side.searcher(max(1, round(effort.beam * factor)), rescored)
        result["curve"].append(
            [round(recall(search(some), truth), 4), round(queries_a_second(search, some, len(some), 0.01))]
        )
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keys", type=Path)
    parser.add_argument("kind", choices=METRICS)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="the peers whose names hold this, for a quick repeat")
    parser.add_argument("--lists", type=int, help="where the sweep starts (default: 1024, or 4096 at 1M)")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()

    keys, queries, sample = load_keys(args.keys, args.kind, args.size)
    truth, tree = true_neighbors(keys, queries, METRICS[args.kind]), Tree(METRICS[args.kind], sample)
    load_kernels()
    sides = {tree.name: measure(tree, keys, queries, truth, args.threads)}
    print(tree.name, sides[tree.name], flush=True)
    transform = tree.index._built[1]
    del tree
    # The peers get their input ready-made, and are not timed for that.
    if args.kind == "head":
        keys, queries = (keys - transform.centre) @ transform.keys, queries @ transform.queries
    else:
        keys, queries = unit_rows(keys), unit_rows(queries)

    def speed(make, lists):
        peer = make(lists)
        if peer.name not in sides:
            sides[peer.name] = measure(peer, keys, queries, truth, args.threads)
            print(peer.name, sides[peer.name], flush=True)
        return np.log(list(sides[peer.name].get("queries_per_s", {0: 1}).values())).mean()

    # The fastest peer with lists also gets half and twice as many, and so on for as long as that pays.
    makers = [make for make in peers(keys, transform.code_dim) if args.only in make(1).name]
    usual = args.lists or (1024 if len(keys) < 500_000 else 4096)
    speeds = {make: speed(make, usual) for make in makers}
    fastest = max((make for make in makers if make(1).name != make(2).name), key=speeds.get)
    for factor in (0.5, 2):
        lists = usual
        while speed(fastest, int(lists * factor)) > speed(fastest, lists) + 0.03:
            lists = int(lists * factor)

    rates, ratios = {name: side["queries_per_s"] for name, side in sides.items() if "queries_per_s" in side}, {}
    for case, ours in rates.pop(Tree.name).items():
        fastest = max(rates, key=lambda name, case=case: rates[name][case])
        ratios[case] = {"ratio": round(ours / rates[fastest][case], 2), "against": fastest}
        print(case, ratios[case])
    results = {"keys": list(keys.shape), "code_dim": transform.code_dim, "ratios": ratios, "sides": sides}
    name = f"{'repeat' if args.only else 'index'}-{args.kind}-{args.size}"
    save_results(name, results, args.results, ("numba", "faiss-cpu", "scann"))


if __name__ == "__main__":
    main()
