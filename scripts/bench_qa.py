"""Recall, answer F1 and time to the first token, on the held-out halves of XQuAD and FairytaleQA.

python scripts/bench_qa.py DATA STORES [--only recall|answers|gold|latency]
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
from baselines import Baselines, best_passages
from common import RESULTS, SMALL_MODEL, save_results
from qa_sets import f1, fairytaleqa, xquad

from retro_mem import Memory
from retro_mem.lm.answering import write_answer
from retro_mem.lm.writing import Sampling


def recall(memory, qa, questions, baselines):
    """The share of questions whose answer is in the first passage, and in the first three."""

    def rates(rankings):
        hits = [[qa.holds_answer(q, *span) for span in spans] for q, spans in zip(questions, rankings, strict=True)]
        return np.mean([(hit[0], any(hit)) for hit in hits], axis=0)

    found = {"retro-mem": rates([(p.start, p.end) for p in memory.search(q.text, k=3)] for q in questions)}
    for method, scores in baselines.all_scores([q.text for q in questions]).items():
        # A baseline's top three may overlap or not, whichever serves it better.
        found[method] = np.maximum(
            *(rates([baselines.ranges[n] for n in best_passages(s, 3, overlap)] for s in scores) for overlap in (0, 1))
        )
    return {method: {"top_1": round(first, 4), "top_3": round(three, 4)} for method, (first, three) in found.items()}


def answer_from(memory, context, question, max_new_tokens=64):
    """The model reads `context` with the same prompt as `ask`, in one pass with the question, after a cached prefix."""
    engine = memory._engine
    ids = engine.question_ids(question)
    return write_answer(
        engine, engine.prefix, engine.encoder.ids(context) + engine.question_lead + ids, Sampling(max_new_tokens), None
    )


def mean_f1(questions, answer):
    scores = [100 * f1(answer(question), question.answers) for question in questions]
    return {"f1": round(np.mean(scores), 2)}


def answers(memory, qa, questions, baselines):
    return mean_f1(questions, lambda question: memory.ask(question.text).text)


def gold(memory, qa, questions, baselines):
    """The model is handed the paragraph that the question was written from."""
    return mean_f1(questions, lambda question: answer_from(memory, question.gold, question.text))


def latency(memory, qa, questions, baselines):
    def rag(question):
        numbers = sorted(best_passages(baselines.bm25(question), 3, overlap=False))
        answer_from(memory, "\n\n".join(baselines.texts[n] for n in numbers), question, max_new_tokens=1)

    methods, seconds = (lambda question: memory.ask(question, max_new_tokens=1), rag), []
    for question in questions[:1] + questions:  # the first is for warming up
        for method in methods:
            start = time.perf_counter()
            method(question.text)
            seconds.append(time.perf_counter() - start)
    ours, theirs = np.reshape(seconds[2:], (-1, 2)).T * 1000
    return {
        "mean_ms": round(ours.mean()),
        "p95_ms": round(np.quantile(ours, 0.95)),
        "bm25_rag_mean_ms": round(theirs.mean()),
        "ratio": round(ours.mean() / theirs.mean(), 3),
    }


def main():
    jobs = {"recall": (recall, None), "answers": (answers, None), "gold": (gold, None), "latency": (latency, 40)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds xquad/ and fairytaleqa/")
    parser.add_argument("stores", type=Path, help="the stores are kept here for the next run")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--only", choices=jobs, nargs="+", default=list(jobs))
    parser.add_argument("--questions", type=int, help="a seeded sample of this many")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()

    for name in args.only:
        job, usual = jobs[name]
        results = {"model": args.model}
        for qa in [xquad(args.data)] + ([] if job in (answers, gold) else [fairytaleqa(args.data)]):
            questions = [question for question in qa.questions if question.held_out]
            questions = random.Random(0).sample(
                questions, min(len(questions), args.questions or usual or len(questions))
            )
            with Memory(args.stores / f"{qa.name}-{Path(args.model).name}.mem", args.model) as memory:
                tokens = memory.add(qa.text, id=qa.name).tokens
                baselines = Baselines(qa.text, memory._engine.encoder.tokens(qa.text).starts)
                results[qa.name] = {
                    "tokens": tokens,
                    "questions": len(questions),
                    **job(memory, qa, questions, baselines),
                }
            print(name, qa.name, results[qa.name], flush=True)
        save_results(name, results, args.results)


if __name__ == "__main__":
    main()
