"""The trainable parts: each rule's capacity, recall far past the training length, memory layers, speed and real text.

python scripts/bench_nn.py JOB... [--text FILE]

The jobs are capacity, lengths, lookup, facts, speed and text.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import RESULTS, save_results
from torch.nn.functional import cross_entropy, normalize

from retro_mem import read_file
from retro_mem.evaluation import Evaluator
from retro_mem.nn import (
    Gates,
    MixedAdamW,
    ProductKeyMemory,
    RetroMemConfig,
    RetroMemForCausalLM,
    TreeMemoryLayer,
    make_rule,
)
from retro_mem.training import Plan, train

DIM = 32
LINEAR_RULES = {
    "linear": ("linear", {}),
    "linear, ReLU": ("linear", {"features": "relu"}),
    "linear, polynomial": ("linear", {"features": "polynomial"}),
    "delta": ("delta", {}),
    "gated delta": ("gated-delta", {}),
    "Mesa": ("mesa", {"ridge": 0.01}),
}
RULES = LINEAR_RULES | {"Titans": ("titans", {}), "ATLAS": ("atlas", {})}
CLASSES = 256


def best_seconds(works, rounds):
    """The works take turns, so that the machine's pace falls on all alike. The first round warms up."""
    times = []
    for work in list(works) * (rounds + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return np.reshape(times, (rounds + 1, -1))[1:].min(0).tolist()


@torch.no_grad()
def capacity(_):
    """Untrained rules write n random unit pairs once. A value is recalled if it is the nearest of 256 to the output."""
    counts, results, gap = [4, 8, 16, 32, 64, 128, 256], {}, 0
    for label, (name, options) in RULES.items():
        torch.manual_seed(0)
        rule, codebook = make_rule(name, 1, DIM, **options).double(), normalize(torch.randn(CLASSES, DIM)).double()
        results[label] = {"recall": [], "error": []}
        for count in counts:
            k = normalize(torch.randn(2048 // count, 1, count, DIM), dim=-1).double()
            v = codebook[wanted := torch.randint(CLASSES, k.shape[:3])]
            output = rule.read(rule(k, k, v, Gates.constant(k, decay=0.99))[1].tensors, k)
            results[label]["recall"].append(
                round(((output @ codebook.T).argmax(-1) == wanted).double().mean().item(), 4)
            )
            results[label]["error"].append(round(1 - torch.cosine_similarity(output, v, dim=-1).mean().item(), 4))
            if name == "mesa":
                closed = k @ torch.linalg.solve(k.mT @ k + rule.log_ridge.exp() * torch.eye(DIM), k.mT @ v)
                gap = max(gap, (rule(k, k, v)[0][:, :, -1] - closed[:, :, -1]).abs().max().item())
    return {"dim": DIM, "pairs": counts, "rules": results, "mesa_largest_gap_to_closed_form": gap}


def lengths(args):
    """Each model is trained afresh, with its own kind of store or with none."""
    results = {}
    for store in args.stores:
        config = RetroMemConfig(8192, 64, 1, 1, store=None if store == "none" else store, context=32)
        with tempfile.TemporaryDirectory() as folder:
            seconds = train(folder, None, config, Plan(400, (64, 128), learning_rate=0.01), save_every=400)["seconds"]
            report = Evaluator(folder, dtype="float32").mqar(lengths=[128, 512, 2048, 12_800], queries=6400)
        results[store] = {"train_s": round(seconds), **{n: m["by_length"] for n, m in report["methods"].items()}}
        print(store, report, sep="\n", flush=True)
    return {"stores": results}


@torch.no_grad()
def lookup(_):
    """A whole forward pass, with the defaults, at a width of 64. Every call has new inputs."""
    results = {}
    for slots in 1 << 16, 1 << 20, 1 << 22:
        layers = {"tree": TreeMemoryLayer(64, slots).eval(), "product": ProductKeyMemory(64, slots).eval()}
        results[slots] = {}
        for tokens, calls in (1, 200), (1024, 2):

            def work(layer, tokens=tokens, calls=calls):
                for x in torch.randn(calls, 1, tokens, 64):
                    layer(x)

            seconds = best_seconds([partial(work, layer) for layer in layers.values()], rounds=7)
            results[slots][tokens] = {name: round(1e6 * s / calls, 1) for name, s in zip(layers, seconds, strict=True)}
        print(slots, results[slots], flush=True)
    return {"microseconds": results}


def facts(args):
    """A fact is a random input and one of 256 classes, read off fixed random outputs. The layer is all there is."""
    slots, results = 1 << 16, {}
    kinds = {
        "tree": TreeMemoryLayer,
        "tree, no balancing": partial(TreeMemoryLayer, balance=0),
        "product": ProductKeyMemory,
    }
    for name, kind in kinds.items():
        torch.manual_seed(0)
        inputs, classes = torch.randn(args.facts + 1000, 64), torch.randint(CLASSES, (args.facts + 1000,))
        codebook, layer, old, new = (
            torch.randn(CLASSES, 64),
            kind(64, slots),
            slice(args.facts),
            slice(args.facts, None),
        )
        rest = [p for p in layer.parameters() if p is not layer.values]
        optimizer = MixedAdamW([{"params": [layer.values], "lr": 0.1}, {"params": rest}], 1e-3, weight_decay=0)
        batches = [batch for _ in range(args.epochs) for batch in torch.randperm(args.facts).split(1024)]
        schedule, start = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches)), time.perf_counter()
        for batch in batches:
            optimizer.zero_grad()
            cross_entropy(layer(inputs[batch]) @ codebook.T, classes[batch]).backward()
            optimizer.step()
            schedule.step()

        def accuracy(part, layer=layer, inputs=inputs, classes=classes, codebook=codebook):
            found = torch.cat([(layer(x) @ codebook.T).argmax(1) for x in inputs[part].split(4096)])
            return round(100 * (found == classes[part]).float().mean().item(), 2)

        with torch.no_grad():
            seconds, loads = time.perf_counter() - start, torch.zeros(slots, dtype=torch.long)
            for x in inputs[old].split(4096):
                weights, used = layer.eval().select(x)
                loads += used[weights > 0].bincount(minlength=slots)
            ranked = loads.sort(descending=True).values / loads.float().mean()
            results[name] = {
                "accuracy": accuracy(old),
                "slots_in_use": round(100 * (loads > 0).float().mean().item(), 2),
                "load_over_mean_by_percentile": [
                    round(x, 2) for x in ranked[np.linspace(0, slots - 1, 101, dtype=int)].tolist()
                ],
                "train_s": round(seconds),
            }
            if kind is TreeMemoryLayer:
                layer.insert(inputs[new], codebook[classes[new]])
                results[name] |= {"inserted_recalled": accuracy(new), "accuracy_after_inserts": accuracy(old)}
        print(
            name,
            {key: value[0] if isinstance(value, list) else value for key, value in results[name].items()},
            flush=True,
        )
    return {"slots": slots, "facts": args.facts, "epochs": args.epochs, "layers": results}


def speed(_):
    """Forward and backward: each rule on 2,048 tokens in 4 heads, then the default model on 4 rows of 512."""
    results, inputs = {"rules": {}}, [x.requires_grad_() for x in normalize(torch.randn(3, 1, 4, 2048, DIM), dim=-1)]
    gates = Gates(*(gate.requires_grad_() for gate in Gates.constant(inputs[0], 0.5, 0.99)))
    for label, (name, options) in RULES.items():
        rule = make_rule(name, 4, DIM, **options)
        works = [lambda form=form: form(*inputs, gates)[0].sum().backward() for form in (rule, rule.steps)]
        chunked, stepped = best_seconds(works, rounds=2 if label in LINEAR_RULES else 1)
        results["rules"][label] = {"chunked_ms": round(1000 * chunked, 1), "times_faster": round(stepped / chunked, 1)}
    ids, stores = torch.randint(8192, (4, 512)), [None, "gate", "gumbel", "pairs"]
    models = [RetroMemForCausalLM(RetroMemConfig(store=store)).train() for store in stores]
    seconds = best_seconds(
        [lambda model=model: model(ids, labels=ids, loss_only=True).loss.backward() for model in models], 3
    )
    return results | {
        "times_no_store": {s: round(t / seconds[0], 2) for s, t in zip(stores[1:], seconds[1:], strict=True)}
    }


def text(args):
    """The same seed, data and size, with a store and with none. The held-out text is read as one sequence."""
    results, corpus = {}, read_file(args.text).text
    for store in "gate", None:
        with tempfile.TemporaryDirectory() as folder:
            config, plan = RetroMemConfig(2048, store=store), Plan(args.steps, (256, 512), 4, 0.005)
            results[store or "none"] = train(folder, corpus, config, plan, save_every=args.steps)
        print(results, flush=True)
    return {"file": args.text.name, "stores": results}


def main():
    jobs = {job.__name__: job for job in (capacity, lengths, lookup, facts, speed, text)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", choices=jobs, nargs="+")
    parser.add_argument("--stores", nargs="+", default=["gate", "gumbel", "pairs", "none"], help="for lengths")
    parser.add_argument("--facts", type=int, default=150_000)
    parser.add_argument("--epochs", type=int, default=3, help="for facts")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=600, help="for text")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    if "text" in args.jobs and args.text is None:
        parser.error("The job text needs --text.")
    for name in args.jobs:
        results = jobs[name](args)
        print(results, flush=True)
        save_results(f"nn-{name}", {"threads": torch.get_num_threads(), **results}, args.results)


if __name__ == "__main__":
    main()
