"""The tree's structure, and its kernels against their references."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from test_index_contract import DIM, checked_recall, clustered

from retro_mem import InvalidInput, StoreError
from retro_mem.indexers import TreeIndex
from retro_mem.kernels import codes, reference
from retro_mem.kernels import tree as kernels
from retro_mem.kernels.select import keep_best
from retro_mem.kernels.tree import COUNT, LEVEL, PAGE, PARENT
from retro_mem.kernels.votes import spread_votes


def check_structure(index):
    """Every live key hangs under the root exactly once, at one depth, and no two nodes share a page."""
    assert index.leaf_sizes().sum() == len(index)
    tree = index._built[0]
    table, nodes = tree.nodes.table, np.array([tree.root])
    for level in range(tree.height, -1, -1):
        assert sorted(nodes) == tree.nodes.at_level(level).tolist()
        children = tree.nodes.read(nodes)[0][:, codes.REFERENCE]
        if level:
            assert (table[children, PARENT] == np.repeat(nodes, table[nodes, COUNT])).all()
        nodes = children
    assert sorted(nodes) == index._log.live_rows().tolist()
    pages = table[table[:, LEVEL] >= 0, PAGE]
    assert len({*pages.tolist(), *tree.nodes._free_pages}) == len(pages) + len(tree.nodes._free_pages)


@pytest.mark.parametrize(
    "settings", [{}, {"epsilon": 0.2}, {"ema": 0.3, "balance": 0.1}, {"refile": False}, {"merge": False}], ids=str
)
def test_a_deep_tree_stays_whole_through_inserts_and_deletes(settings):
    index, keys = TreeIndex(DIM, "l2", leaf_size=16, branching=8, **settings), clustered(24_000)
    keys = keys[np.argsort(keys[:, 0])]  # so that deleting the oldest empties whole regions
    for start in range(0, len(keys), 1500):
        index.add(keys[start : start + 1500])
        index.remove(range(start // 2))
        check_structure(index)
    assert index._built[0].height >= 3
    first = 22_500 // 2
    assert checked_recall(index, keys[first::100] + 0.1, keys[first:], np.arange(first, 24_000), 10) >= 0.9


def test_100_000_equal_keys_make_a_shallow_tree():
    index = TreeIndex(DIM)
    for _ in range(20):
        index.add(np.ones((5000, DIM)))
    check_structure(index)
    assert index._built[0].height <= 3
    assert len(set(index.search(np.ones((1, DIM)), 100).ids[0].tolist())) == 100


@pytest.mark.parametrize("metric", ["ip", "l2", "cosine"])
def test_wide_keys_are_coded_in_fewer_dimensions_and_still_scored_closely(metric, tmp_path):
    keys = clustered(8000) @ np.random.default_rng(0).standard_normal((DIM, 300)).astype(np.float32)
    index = TreeIndex(300, metric)
    index.add(keys[50:7000])
    index.save(tmp_path)
    index, ids = TreeIndex.load(tmp_path), np.arange(7950)
    index.add(keys[7000:])
    assert index._built[1].code_dim == 128
    assert checked_recall(index, keys[:50], keys[50:], ids, 32) >= 0.9


def test_a_large_batch_gives_what_single_queries_do():
    """It is searched in another order when the tree outgrows the processor's cache."""
    index, queries = TreeIndex(128, "l2"), clustered(3000, 1, dim=128)
    index.add(clustered(160_000, dim=128))
    assert index._built[0].nodes.pages.data.nbytes > kernels._CACHE_BYTES
    batch = index.search(queries, 5)
    for number in range(0, 3000, 97):
        np.testing.assert_array_equal(index.search(queries[number, None], 5).ids[0], batch.ids[number])


def test_a_save_writes_what_changed_and_churn_gives_space_back(tmp_path):
    def size():
        return sum(file.stat().st_size for file in tmp_path.glob("*.bin"))

    index = TreeIndex(DIM)
    index.add(clustered(30_000))
    index.save(tmp_path)
    index, first_size = TreeIndex.load(tmp_path), size()
    (pages,) = tmp_path.glob("pages-*")
    before = np.fromfile(pages, np.uint8)
    index.add(clustered(5, 1))
    index.save(tmp_path)
    assert 0 < (np.fromfile(pages, np.uint8)[: len(before)] != before).mean() < 0.02
    for step in range(40):
        index.remove(range(step * 3000, (step + 1) * 3000))
        index.add(clustered(3000, step))
        index.save(tmp_path)
        assert size() < 2.6 * first_size
    check_structure(TreeIndex.load(tmp_path))


@pytest.mark.parametrize("metric", ["ip", "l2"])
def test_recall_holds_for_queries_far_from_the_keys_that_they_may_match(metric):
    index, keys = TreeIndex(DIM, metric), clustered(40_000)
    ids, low = index.add(keys), keys[:, 0] < 1
    assert checked_recall(index, np.random.default_rng(0).standard_normal((100, DIM)), keys, ids, 32) >= 0.9
    index.tune(clustered(300, 1), recall=0.95)
    assert checked_recall(index, keys[keys[:, 0] > 2.5][:100], keys[low], ids[low], 32, ids=ids[low]) >= 0.9


def test_an_interrupted_add_changes_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    index, keys = TreeIndex(DIM, "l2"), clustered(9200)
    ids = index.add(keys[:5000])
    with monkeypatch.context() as patch:
        patch.setattr("retro_mem.indexers.tree.upkeep.Tree._file", interrupt)
        with pytest.raises(KeyboardInterrupt):
            index.add(keys[5000:], ids=range(4900, 9100))
    assert checked_recall(index, keys[4900:5200], keys[:5000], ids, 5) >= 0.9
    check_structure(index)


def test_a_loaded_index_that_has_fallen_behind_stays_right(tmp_path):
    index = TreeIndex(DIM, leaf_size=32)
    index.add(clustered(6000))
    index.save(tmp_path / "a")
    reader, writer = TreeIndex.load(tmp_path / "a"), TreeIndex.load(tmp_path / "a")
    for seed in range(4):
        writer.add(clustered(300, seed))
        writer.save(tmp_path / "a")
    reader.save(tmp_path / "b")
    check_structure(TreeIndex.load(tmp_path / "b"))
    TreeIndex(DIM).save(tmp_path / "a")
    with pytest.raises(StoreError, match="Load it again"):
        reader.search(clustered(1), 1)


def test_a_misspelt_option_is_an_error():
    with pytest.raises(InvalidInput, match="leafsize"):
        TreeIndex(DIM, leafsize=64)
    with pytest.raises(InvalidInput, match="cosin"):
        TreeIndex(DIM, "cosin")


@pytest.mark.parametrize(("dim", "count"), [(16, 1), (48, 77), (208, 128)])
def test_the_int8_scan_matches_its_reference(dim, count):
    points = clustered(count + 1, dim=dim)
    entries = codes.encode(points[1:])
    entries[:, codes.REFERENCE] = np.arange(count)
    np.testing.assert_allclose(codes.decode(entries), points[1:], atol=np.abs(points).max() / 250)
    pages, table = np.full((1, 8, entries.shape[1], 16), -1, np.int32), np.zeros((1, 4), np.int32)
    kernels.write_entries(pages, table, entries, np.zeros(count, np.int64))
    widths, no_filter = np.array([count]), np.empty(0, bool)
    scratch = kernels._scratch(pages, widths)
    found = kernels._descend(
        pages, table, 0, widths, 0, points[0], codes.ROUTE, 0.0, no_filter, no_filter, count, scratch
    )
    assert scratch[6][:found].tolist() == list(range(count))
    expected = reference.scan(torch.from_numpy(entries), torch.from_numpy(points[0]), codes.ROUTE)
    np.testing.assert_allclose(scratch[5][:found], expected, rtol=1e-4, atol=1e-4)


def test_selection_keeps_the_best_whatever_the_ties():
    random = np.random.default_rng(0)
    for _ in range(300):
        count, wanted = random.integers(1, 200, 2)
        values = (
            random.integers(-3, random.choice([-2, 3, 1000]), count + 16) * 10.0 ** random.integers(-20, 20)
        ).astype("f")
        given, items = values[:count].copy(), np.arange(count, dtype=np.int32)
        kept = keep_best(values, items, count, wanted)
        assert sorted(given[items[:kept]]) == sorted(given)[-wanted:]


@pytest.mark.parametrize("best_only", [False, True])
def test_votes_match_their_reference(best_only):
    random, bell = np.random.default_rng(0), np.linspace(1, 0.1, 50, dtype=np.float32)
    places, addresses = np.unique(random.integers(1000, size=100)), random.integers(1000, size=(4, 9))
    weights = np.broadcast_to(random.random((4, 9 if best_only else 1), dtype=np.float32), (4, 9)).copy()
    found = spread_votes(places, np.arange(9, 37, 9), addresses.ravel(), weights.ravel(), bell, best_only)
    expected = reference.spread_votes(*map(torch.from_numpy, (places, addresses, weights, bell)), best_only)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


DOT4 = """
import numba, numpy as np, sys
from retro_mem.kernels.simd import dot4, ints, load, store

@numba.njit("void(int32[::1], int32, int32[::1])")
def run(codes, query, out):
    store(out, 0, dot4(ints(5), load(codes, 0), query))

if sys.argv[1] == "portable":
    codes = np.random.default_rng(0).choice([0, 1, 128, 200, 255], (16, 4)).astype(np.uint8)
    for query in np.array([[63, 63, -63, -63], [-1, 17, 0, -40]], np.int8):
        out = np.empty(16, np.int32)
        run(codes.view(np.int32).ravel(), query.view(np.int32)[0], out)
        assert (out == 5 + codes.astype(int) @ query).all()
print(run.inspect_asm(run.signatures[0]))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(
    ("path", "cpu", "features", "instruction"),
    [
        ("portable", "generic", "", "pmullw"),
        ("avx2", "haswell", "+avx2", "vpmaddubsw"),
        ("vnni", "cascadelake", "+avx2,+avx512f,+avx512vnni", "vpdpbusd"),
    ],
)
def test_each_processor_gets_its_own_instructions(path, cpu, features, instruction):
    env = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", DOT4, path]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert instruction in done.stdout, done.stderr
