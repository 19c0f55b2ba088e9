"""How often `search` finds the answer, on the held-out halves of XQuAD and FairytaleQA.

python scripts/bench_recall.py DATA STORES
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
from common import RESULTS, SMALL_MODEL, save_results

from retro_mem import Memory
from retro_mem.evaluation.formats import read_contexts
from retro_mem.evaluation.joining import pick, subjects_of
from retro_mem.evaluation.rag import DEFAULT_EMBEDDER, Chunks, Embedder

SETS = {"xquad": "xquad/xquad.en.json", "fairytaleqa": "fairytaleqa"}
BASELINES = {"BM25": "bm25", "MiniLM": "dense", "BM25 + MiniLM": "fused"}


def rates(questions, rankings):
    """The share of questions whose answer is in the first passage, and in the first three."""
    hits = [[q.is_covered([span]) for span in spans[:3]] for q, spans in zip(questions, rankings, strict=True)]
    return np.mean([(hit[0], any(hit)) for hit in hits], axis=0)


def apart(ranges):
    kept = []
    for start, end in ranges:
        if all(end <= a or b <= start for a, b in kept):
            kept.append((start, end))
    return kept


def measure(memory, subject):
    questions, starts = subject.questions, memory._engine.encoder.tokens(subject.text).starts.tolist()
    found = {"retro-mem": rates(questions, [[(p.start, p.end) for p in memory.search(q.text, 3)] for q in questions])}
    windows = [(starts[at], starts[min(at + 128, len(starts) - 1)]) for at in range(0, len(starts) - 65, 64)]
    chunks = Chunks(subject.text, lambda: windows, cache(lambda: Embedder(DEFAULT_EMBEDDER, "cpu")))
    for name, retriever in BASELINES.items():
        chunks.build(retriever)
        ranked = [chunks.best(retriever, question.text, 9) for question in questions]
        # A baseline's top three may overlap or not, whichever serves it better.
        found[name] = np.maximum(rates(questions, ranked), rates(questions, map(apart, ranked)))
    return {name: {"top_1": round(first, 4), "top_3": round(three, 4)} for name, (first, three) in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds xquad/ and fairytaleqa/")
    parser.add_argument("stores", type=Path, help="the stores are kept here for the next run")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()

    results = {"model": args.model}
    for name, path in SETS.items():
        contexts = pick(read_contexts(args.data / path, "utf-8", None), 2, None, None, 0)
        (subject,) = subjects_of(contexts, [1 << 30], len)
        with Memory(args.stores / f"{name}-{Path(args.model).name}.mem", args.model) as memory:
            tokens = memory.add(subject.text + "\n\n", id=name).tokens
            results[name] = {"tokens": tokens, "questions": len(subject.questions), **measure(memory, subject)}
        print(name, results[name], flush=True)
    save_results("recall", results, args.results)


if __name__ == "__main__":
    main()
