"""The tree and the memory on a GPU, with no downloads.

python scripts/bench_gpu.py [search] [ingest] [large] [--samples KEYS.npz...]

A file of samples has real "keys" and "queries". More keys are then drawn around those. With none, all are drawn around
random centres with a falling spectrum. --device cpu, with small sizes, only tries the script.
"""

import argparse
import contextlib
import gc
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import RESULTS, byte_tokenizer, save_results
from transformers import AutoConfig, AutoModelForCausalLM

from retro_mem import Document, Memory
from retro_mem.indexers import TreeIndex
from retro_mem.lm.calibration import sample_text
from retro_mem.lm.reading import READ_TOKENS, batch_rows

K, RECALL, BATCHES, CHECKED = 32, 0.9, (256, 16_384), 1024
# Hidden size, MLP size, layers, heads, key heads and vocabulary.
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 256),
    "1B": (2048, 8192, 16, 32, 8, 128_256),
    "7B": (3584, 18_944, 28, 28, 4, 152_064),
}


def seconds(work, rounds=3):
    """The best of some rounds. With more than one, the first only warms up."""
    times = []
    for _ in range(rounds):
        torch.cuda.is_available() and torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.is_available() and torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:] or times)


def drawn(source, count, device):
    """Keys and queries, from a file of samples or of a dimension."""
    torch.manual_seed(0)
    if isinstance(source, int):
        centres = (
            torch.randn(count // 200 + 1, source, device=device) * torch.arange(1, source + 1, device=device) ** -0.6
        )
        samples, noise = (centres, centres), 0.5
    else:
        samples, noise = (
            [torch.from_numpy(np.load(source)[name]).float().to(device) for name in ("keys", "queries")],
            0.2,
        )

    def around(sample, count):
        rows = torch.randint(len(sample), (3, count), device=device).split(1 << 18, dim=1)
        return torch.cat([(sample[a] + noise * (sample[b] - sample[c])).bfloat16() for a, b, c in rows])

    return around(samples[0], count), around(samples[1], max(BATCHES) + CHECKED).float()


def exact(keys, queries, dtype=torch.bfloat16):
    found = []
    for some in queries.to(dtype).split(1024):
        parts = [(some @ part.to(dtype).T).topk(K) for part in keys.split(1 << 20)]
        ids = torch.cat([part.indices + (number << 20) for number, part in enumerate(parts)], dim=1)
        found.append(ids.gather(1, torch.cat([part.values for part in parts], dim=1).topk(K).indices))
    return torch.cat(found)


def torch_ivf(keys, lists):
    """Lists in bf16, cut into padded blocks of 128. Returns the search for a number of blocks probed."""
    sample = keys[: 64 * lists].float()
    centres = sample[:lists].clone()

    def nearest(points):
        half_norms = 0.5 * centres.square().sum(1)
        return torch.cat([(part.float() @ centres.T - half_norms).argmax(1) for part in points.split(1 << 14)])

    for _ in range(8):
        centres.index_reduce_(0, nearest(sample), sample, "mean", include_self=False)
    owners, order = nearest(keys).sort()
    blocks = -(-(sizes := owners.bincount(minlength=lists)) // 128)
    ids = torch.full((int(blocks.sum()) * 128,), -1, device=keys.device)
    ids[
        (128 * (blocks.cumsum(0) - blocks) - sizes.cumsum(0) + sizes)[owners]
        + torch.arange(len(keys), device=keys.device)
    ] = order
    ids, labels = ids.view(-1, 128), centres.repeat_interleave(blocks, 0).bfloat16()
    padded = keys[ids]

    def search(queries, probes):
        found = []
        for some in queries.bfloat16().split(max(1, (1 << 30) // (probes * padded[0].numel()))):
            chosen = (some @ labels.T).topk(min(probes, len(labels))).indices
            scores, held = (padded[chosen].flatten(1, 2) @ some[..., None])[..., 0], ids[chosen].flatten(1)
            found.append(held.gather(1, scores.masked_fill(held < 0, -torch.inf).topk(K).indices))
        return torch.cat(found)

    return search


def faiss_ivf(keys, lists):
    import faiss

    options = faiss.GpuClonerOptions()
    options.useFloat16 = True
    index = faiss.index_factory(keys.shape[1], f"IVF{lists},SQfp16", faiss.METRIC_INNER_PRODUCT)
    index = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), 0, index, options)
    index.train(keys[: 64 * lists].float().cpu().numpy())
    for part in keys.split(1 << 20):
        index.add(part.float().cpu().numpy())

    def search(queries, probes):
        index.nprobe = min(probes, 2048)
        return torch.from_numpy(index.search(queries.cpu().numpy(), K)[1]).to(keys.device)

    return search


def best_peer(keys, queries, recall_of):
    """FAISS if it has a GPU, else our own IVF in PyTorch, at its fastest list count and fewest probes."""
    name, make, rates = "PyTorch IVF", torch_ivf, []
    with contextlib.suppress(ImportError):
        if __import__("faiss").get_num_gpus():
            name, make = "FAISS IVF,SQfp16", faiss_ivf
    for lists in int(len(keys) ** 0.5), 4 * int(len(keys) ** 0.5):
        search, probes = make(keys, lists), 1
        while (recall := recall_of(lambda some: search(some, probes))) < RECALL and probes < 8192:  # noqa: B023
            probes += max(1, probes // 5)
        found = {size: size / seconds(lambda: search(queries[:size], probes), 2) for size in BATCHES}  # noqa: B023
        rates += [found] * (recall >= RECALL)
        search = None  # frees its copy of the keys
    return name, {size: max((round(one[size]) for one in rates), default=None) for size in BATCHES}


def kernel_figures(index, queries):
    from retro_mem.kernels import gpu

    graph, lone, mirror = torch.cuda.CUDAGraph(), queries[:1].clone(), index._gpu._nodes
    index.search(lone, K)
    with torch.cuda.graph(graph):
        index.search(lone, K)
    # Each leaf is read once, so no cache helps.
    leaves = torch.from_numpy(mirror.nodes.at_level(0)).int().cuda()
    leaves = leaves[torch.randperm(len(leaves))][: len(leaves) // 1024 * 1024].view(1024, -1)
    coded = gpu.Queries.of(torch.randn(1024, index._built[1].code_dim, device="cuda"), 0)
    read_bytes = int(mirror.table[leaves, 1].sum()) * 4 * (mirror.pages.shape[2] - 1)
    scan_s = seconds(lambda: gpu.best_in_leaves(mirror.pages, mirror.table, coded, leaves, 64, -3, None), 10)
    copy = torch.empty_like(mirror.pages)
    copy_rate = 2 * copy.nbytes / seconds(lambda: copy.copy_(mirror.pages), 10)
    return {
        "lone_query_us": round(1000 * seconds(lambda: [graph.replay() for _ in range(1000)]), 1),
        "scanned_mb": read_bytes // 10**6,
        "scan_over_copy_bandwidth": round(read_bytes / scan_s / copy_rate, 2),
    }


def search_one(source, args):
    keys, queries = drawn(source, args.keys, args.device)
    queries, checked = queries[:-CHECKED], queries[-CHECKED:]
    truth = exact(keys, checked, torch.float32)

    def recall_of(search):
        return float((search(checked)[:, :, None] == truth[:, None]).any(2).float().mean())

    figures = {"exact": {size: round(size / seconds(lambda: exact(keys, queries[:size]), 2)) for size in BATCHES}}  # noqa: B023
    figures["peer"], figures["peer_rates"] = best_peer(keys, queries, recall_of)
    keys, last = keys.cpu(), len(keys) // 10
    torch.cuda.empty_cache()
    index = TreeIndex(keys.shape[1], device=args.device)
    index.tune(queries[:CHECKED], K, RECALL)
    figures["build_s"] = round(seconds(lambda: index.add(keys[: -last - 1]), 1), 1)
    index.add(keys[-last - 1 : -last])  # makes room in the log
    index.search(checked[:1], K)
    figures["inserts_a_second"] = round(
        last / seconds(lambda: (index.add(keys[-last:]), index.search(checked[:1], K)), 1)
    )
    figures["recall"] = round(recall_of(lambda some: index.search(some, K).ids), 3)
    figures["tree"] = {size: round(size / seconds(lambda: index.search(queries[:size], K))) for size in BATCHES}  # noqa: B023
    return figures | (kernel_figures(index, queries) if args.device == "cuda" else {})


def search(args):
    """Queries a second, by the size of the batch."""
    return {str(getattr(source, "name", source)): search_one(source, args) for source in args.samples or args.dims}


@contextlib.contextmanager
def random_memory(shape, device, **options):
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    config = AutoConfig.for_model("llama", max_position_embeddings=8192, **dict(zip(names, SHAPES[shape], strict=True)))
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with (
        tempfile.TemporaryDirectory() as folder,
        Memory(Path(folder) / "s", model, tokenizer=byte_tokenizer(), **options) as memory,
    ):
        yield memory, model


def text_of(tokens, start=0):
    return (sample_text().encode("ascii", "ignore").decode() * (1 + tokens // 100_000))[start:][:tokens]


def ingest(args):
    """The bare model reads as many tokens, in batches of the same shape."""
    with random_memory(args.shapes[0], args.device) as (memory, model):
        memory.add(text_of(20_000))
        documents = [Document(text_of(args.tokens // 32, start), str(start)) for start in range(32)]
        ours = seconds(lambda: memory.add_all(documents), 1)
        ids = torch.randint(256, (args.tokens // READ_TOKENS, READ_TOKENS), device=args.device)
        with torch.inference_mode():
            bare = seconds(
                lambda: [len(model.base_model(some)[0]) for some in ids.split(batch_rows(memory._engine))], 2
            )
    return {"tokens_per_s": round(args.tokens / ours), "of_bare": round(bare / ours, 3)}


def large(args):
    """The GPU's peak, in GB, after each step."""
    peaks = {}
    gc.collect()
    if args.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with random_memory(args.shapes[1], args.device) as (memory, _):
        steps = {"calibrate": memory.warm_up}
        for tokens in args.tokens // 64, args.tokens // 16:
            steps[f"ingest {tokens}"] = lambda tokens=tokens: memory.add(text_of(4 * tokens))
            steps[f"score {tokens}"] = lambda tokens=tokens: memory.perplexity(text_of(tokens)[::-1])
        for name, step in steps.items():
            step()
            if args.device == "cuda":
                peaks[name] = round(torch.cuda.max_memory_allocated() / 1e9, 1)
                torch.cuda.reset_peak_memory_stats()
    return peaks


def main():
    jobs = {job.__name__: job for job in (search, ingest, large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--samples", type=Path, nargs="+")
    parser.add_argument("--dims", type=int, nargs="+", default=[64, 768])
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--tokens", type=int, default=1 << 18)
    parser.add_argument("--shapes", choices=SHAPES, nargs=2, default=["1B", "7B"], help="for ingest and for large")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    cache = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = cache.name  # so that every run calibrates
    for name in args.jobs:
        results = jobs[name](args)
        print(name, results, flush=True)
        device = torch.cuda.get_device_name() if args.device == "cuda" else "cpu"
        save_results(f"gpu-{name}", {"device": device, **results}, args.results)


if __name__ == "__main__":
    main()
