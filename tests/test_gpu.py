"""The tree and the memory on a GPU. With none, the same code runs on CPU tensors, in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import keys_of, tiny_model
from test_index_contract import checked_recall, clustered

from retro_mem import Document, InvalidInput, Memory
from retro_mem.indexers import FaissIndex, TreeIndex
from retro_mem.kernels import codes, reference

pytest.importorskip("triton")
sys.path.append(str(Path(__file__).parent.parent / "scripts"))
from common import byte_tokenizer

from retro_mem.indexers.tree import gpu
from retro_mem.kernels import gpu as kernels

pytestmark = pytest.mark.gpu
REAL = torch.cuda.is_available()
DEVICE = torch.device("cuda", torch.cuda.current_device()) if REAL else torch.device("cpu")
needs_gpu = pytest.mark.skipif(not REAL, reason="needs a GPU")
QUERIES = 300 if REAL else 4


def on_gpu(index, budget_bytes=1 << 30):
    index._gpu = gpu.Gpu(DEVICE, budget_bytes, index.metric)
    return index


def random_pages(nodes, tiles, dim, queries):
    """Pages in shuffled places, with counts from 0 to full, and points to search them with."""
    random = np.random.default_rng(dim)
    entries = codes.encode(random.standard_normal((nodes * tiles * 16, dim), np.float32))
    entries.view(np.float32)[:, codes.SEARCH] = random.standard_normal(len(entries))
    entries[:, codes.REFERENCE] = random.permutation(len(entries))
    counts = [0, 1, tiles * 16, *random.integers(tiles * 16, size=nodes - 3)]
    table = np.column_stack([random.permutation(nodes), counts]).astype(np.int32)
    pages = entries.reshape(nodes, tiles, 16, -1).transpose(0, 1, 3, 2).copy()
    chosen = np.stack([random.permutation(np.arange(-1, nodes, dtype=np.int32))[: nodes - 1] for _ in range(queries)])
    parts = pages, table, random.standard_normal((queries, dim), np.float32), chosen, random.random(len(entries)) < 0.6
    return [torch.from_numpy(part).to(DEVICE) for part in parts]


def expected_scores(pages, table, point, nodes, flags):
    scores, references = reference.scores_in(pages, table, point, nodes, codes.SEARCH)
    return scores if flags is None else scores.where(flags[references], -torch.inf), references


@pytest.mark.parametrize(
    ("dim", "tiles", "width", "programs", "filtered"),
    [(16, 2, 5, 1, False), (48, 3, 33, 4, True), (64, 1, 7, 1024, False), (16, 2, 600, 1, True)],
)
def test_a_scan_keeps_the_references_best(monkeypatch, dim, tiles, width, programs, filtered):
    monkeypatch.setattr(kernels, "_BUSY_PROGRAMS", programs)
    pages, table, points, nodes, flags = random_pages(7, tiles, dim, queries=2)
    flags = flags if filtered else None
    options = width, codes.SEARCH, flags.view(torch.uint8) if filtered else None
    found = kernels.best_entries(pages, table, kernels.Queries.of(points, 0), nodes, tiles * 16, *options)
    for point, own, best in zip(points, nodes, found, strict=True):
        scores, references = expected_scores(pages, table, point, own, flags)
        top = scores.flatten().topk(min(width, int(scores.isfinite().sum())))
        assert best[best >= 0].tolist() == references.flatten()[top.indices].tolist()


@pytest.mark.parametrize(("dim", "tiles", "filtered"), [(16, 2, False), (80, 3, True)])
def test_leaves_that_queries_share_are_scored_as_the_reference_does(dim, tiles, filtered):
    pages, table, points, nodes, flags = random_pages(5, tiles, dim, queries=28)
    flags, queries = flags if filtered else None, kernels.Queries.of(points, 0)
    as_bytes = flags.view(torch.uint8) if filtered else None
    peaks = kernels.tile_peaks(pages, table, queries, nodes, codes.SEARCH, as_bytes)
    found = kernels.best_in_leaves(
        pages, table, kernels.Queries.of(points[:3], 0), nodes[:3], 2, codes.SEARCH, as_bytes
    )
    for number, (point, own) in enumerate(zip(points, nodes, strict=True)):
        scores, references = expected_scores(pages, table, point, own, flags)
        torch.testing.assert_close(peaks[number], scores.unflatten(1, (tiles, 16)).amax(2), atol=1e-4, rtol=1e-4)
        if number < len(found):
            assert found[number].tolist() == references.flatten()[scores.flatten().topk(2).indices].tolist()


@pytest.mark.parametrize("l2", [False, True])
def test_rescoring_matches_the_reference(l2):
    torch.manual_seed(0)
    queries, keys = torch.randn(3, 70, device=DEVICE), torch.randn(50, 70, device=DEVICE)
    rows = torch.randint(-1, 9, (3, 19), dtype=torch.int32, device=DEVICE)
    torch.testing.assert_close(kernels.rescore(queries, keys, rows, l2), reference.rescore(queries, keys, rows, l2))


def test_labels_and_biases_follow_as_the_reference_has_them():
    entries = codes.encode(np.random.default_rng(0).standard_normal((60, 80), np.float32) + 3)
    points, ends = torch.from_numpy(codes.decode(entries)), torch.tensor([1, 21, 60])
    labels, biases = points[:3].clone(), torch.tensor([0.5, 0, -1])
    moved = [part.to(DEVICE, copy=True) for part in (labels, biases)]
    moved.append(kernels.follow(torch.from_numpy(entries).to(DEVICE), ends.to(DEVICE), *moved, 0.3, 0.02, 20))
    for node, own in enumerate(points.tensor_split(ends[:-1])):
        expected = reference.follow(own, labels[node], biases[node], 0.3, 0.02, 20)
        torch.testing.assert_close([part[node].cpu() for part in moved], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("metric", "budget_bytes"), [("ip", 1 << 30), ("l2", 700_000), ("cosine", 1)])
def test_a_saved_tree_serves_on_a_gpu_in_any_budget_through_changes_and_filters(tmp_path, metric, budget_bytes):
    keys, queries, built = clustered(6000), clustered(QUERIES, 1), TreeIndex(24, metric)
    built.add(keys[:5900])
    built.tune(clustered(200, 2), k=8)
    built.save(tmp_path / "index")
    index = on_gpu(TreeIndex.load(tmp_path / "index"), budget_bytes)
    assert (index.search(queries, 8).ids == built.search(queries, 8).ids).mean() > 0.8
    assert (index._is_resident(), index._gpu._holds_leaves) == (metric == "ip", metric != "cosine")
    index.add(keys[5900:])
    index.remove(gone := index.search(queries[:4], 2).ids.ravel())
    ids = np.setdiff1d(np.arange(6000), gone)
    assert checked_recall(index, queries, keys[ids], ids, 8) > 0.75
    for some in ids[::50], ids[ids % 8 > 0]:
        assert checked_recall(index, queries[:2], keys[some], some, 8, ids=some) > 0.75

    asked = torch.from_numpy(queries).to(DEVICE)
    scores, found = index.search(asked, 8)
    assert scores.device == found.device == DEVICE
    assert (found.cpu().numpy() == index.search(queries, 8).ids).mean() > 0.9
    index.save(tmp_path / "index")
    assert checked_recall(TreeIndex.load(tmp_path / "index"), queries, keys[ids], ids, 8) > 0.75


def test_inserts_on_a_gpu_go_where_the_cpu_would_put_them(monkeypatch):
    monkeypatch.setattr(gpu, "_LEAST_POINTS", 20)
    keys, options = clustered(230), {"leaf_size": 16, "branching": 8, "ema": 0.5, "balance": 0.01}
    indexes = [TreeIndex(24, "l2", **options) for _ in range(2)]
    for index in indexes:
        index.add(keys[:200])
        index.leaf_sizes()
    on_gpu(indexes[1])
    for index in indexes:
        index.add(keys[200:])
    assert indexes[0].leaf_sizes().tolist() == indexes[1].leaf_sizes().tolist()
    assert indexes[1]._gpu._nodes is not None
    assert checked_recall(indexes[1].to("cpu"), keys, keys, np.arange(230), 1) == 1


def test_a_resident_search_reads_nothing_back_and_a_bad_query_finds_nothing():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert not any(name in str(operation) for name in ("_local_scalar", "nonzero", "unique", "masked_select"))
            return operation(*args, **(kwargs or {}))

    index = TreeIndex(24)
    index.add(clustered(40))
    queries = torch.from_numpy(clustered(2, 1)).to(DEVICE)
    queries[1, 3] = torch.nan
    on_gpu(index).search(queries, 50)
    with Watching(), pytest.MonkeyPatch.context() as patch:
        patch.delattr(gpu.Gpu, "send")
        scores, ids = index.search(queries, 50)
    assert sorted(ids[0].tolist()) == [-1] * 10 + list(range(40))
    assert (ids[1] == -1).all() and scores[1].isneginf().all()
    with pytest.raises(InvalidInput, match="shape"):
        index.search(queries[:, :5], 1)
    with pytest.raises(InvalidInput, match="CPU or on CUDA"):
        TreeIndex(24, device="meta")


@needs_gpu
@pytest.mark.parametrize("batch", [1, 4096])
def test_a_cuda_graph_replays_a_search(batch):
    keys, index = clustered(200_000), TreeIndex(24, device="cuda")
    index.add(torch.from_numpy(keys).cuda())
    queries, graph = torch.from_numpy(clustered(batch, 1)).cuda(), torch.cuda.CUDAGraph()
    index.search(queries, 32)
    with torch.cuda.graph(graph):
        _, ids = index.search(queries, 32)
    queries.copy_(torch.from_numpy(clustered(batch, 2)))
    graph.replay()
    assert torch.equal(ids, index.search(queries, 32).ids)
    assert checked_recall(index, clustered(200, 3), keys, np.arange(len(keys)), 32) >= 0.9


@needs_gpu
def test_faiss_runs_on_the_gpu_if_it_can():
    if not pytest.importorskip("faiss").get_num_gpus():
        pytest.skip("needs the faiss-gpu extra")
    index, keys = FaissIndex(24, factory="IVF32,Flat"), clustered(20_000)
    index.add(keys)
    assert checked_recall(index, clustered(100, 1), keys, np.arange(len(keys)), 10) >= 0.9
    assert index._on_gpu


def test_a_memory_that_reads_in_batches_makes_the_store_that_the_cpu_does(tmp_path, prose, monkeypatch):
    documents = [
        Document(prose[:9000] + " zebra", "long"),
        *(Document(prose[n * 99 :][: 560 + n], str(n)) for n in range(9)),
    ]
    with Memory(tmp_path / "cpu", tiny_model(vocab_size=256), tokenizer=byte_tokenizer()) as plain:
        plain.add_all(documents)
        monkeypatch.setattr("retro_mem.lm.reading.batch_rows", lambda _: 4)
        with Memory(tmp_path / "cpu", tiny_model(vocab_size=256).to(DEVICE), tokenizer=byte_tokenizer()) as memory:
            memory.add_all(Document(one.text, f"{one.id} again") for one in documents)
            for one in documents:
                np.testing.assert_allclose(keys_of(memory, f"{one.id} again"), keys_of(plain, one.id), atol=5e-3)
            assert "zebra" in memory.ask("zebra", max_new_tokens=2).sources[0].text
            assert memory.chat().say(prose[20_000:21_500], max_new_tokens=2).usage.new_tokens
            text = prose[30_000:31_300]
            assert memory.perplexity(text) == pytest.approx(plain.perplexity(text), rel=0.02)


@needs_gpu
def test_a_model_in_bfloat16_calibrates_reads_and_scores(tmp_path, prose):
    model = tiny_model(seed=1, vocab_size=256).to(DEVICE, torch.bfloat16)
    with Memory(tmp_path / "store", model, tokenizer=byte_tokenizer()) as memory:
        memory.add(prose[:9000] + " zebra")
        assert "zebra" in memory.ask("zebra", max_new_tokens=2).sources[0].text
        assert 1 < memory.perplexity(prose[30_000:32_000]) < float("inf")


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compiling.py")]
    built = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    names = {"_best_entries", "_tile_peaks", "_rescore", "_follow"}
    assert {(one["kernel"], one["sm"]) for one in built} == {(name, sm) for name in names for sm in (80, 90)}
    assert all(one["tensor_cores"] == (one["kernel"] == "_tile_peaks") and one["stack_bytes"] <= 64 for one in built), (
        built
    )
