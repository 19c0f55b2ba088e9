"""What every back end promises."""

import numpy as np
import pytest
import torch

from retro_mem import InvalidInput, StoreError
from retro_mem.indexers.backends import make_index

BACKENDS = ["tree", "exact", "faiss:HNSW16,SQ8", "faiss:IVF32,SQ8", "faiss:IDMap,Flat"]
METRICS = ["ip", "l2", "cosine"]
DIM = 24

each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_metric = pytest.mark.parametrize("metric", METRICS)


def clustered(count, seed=0, dim=DIM):
    """Around 50 centres that all seeds share, away from the origin."""
    centres, random = np.random.default_rng(99).standard_normal((50, dim)) + 1, np.random.default_rng(seed)
    return (centres[random.integers(50, size=count)] + 0.5 * random.standard_normal((count, dim))).astype(np.float32)


def true_scores(metric, queries, keys):
    queries, keys = queries.astype(np.float64), keys.astype(np.float64)
    if metric == "cosine":
        queries, keys = (x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-300) for x in (queries, keys))
    scores = queries @ keys.T
    return 2 * scores - (queries**2).sum(1)[:, None] - (keys**2).sum(1) if metric == "l2" else scores


def checked_recall(index, queries, keys, ids, k, /, **options):
    """Checks order, padding and scores against brute force over keys with sorted ids, and returns the recall."""
    scores, found = index.search(queries, k, **options)
    due, truth = min(k, len(ids)), true_scores(index.metric, queries, keys)
    assert scores.shape == found.shape == (len(queries), k)
    assert (found[:, due:] == -1).all()
    assert (scores[:, due:] == -np.inf).all()
    if not due:
        return 1.0
    assert np.isin(found[:, :due], ids).all()
    assert (np.diff(np.sort(found[:, :due])) > 0).all()
    assert (np.diff(scores[:, :due]) <= 0).all()
    expected, slack = (
        np.take_along_axis(truth, np.searchsorted(ids, found[:, :due]), 1),
        1e-5 * np.abs(truth).max() * (1 if index.dim <= 256 else 5),
    )
    np.testing.assert_allclose(scores[:, :due], expected, atol=slack + 1e-9)
    return (expected >= np.sort(truth)[:, -due, None] - slack / 10).mean()


@each_backend
@each_metric
def test_random_adds_removes_and_searches_agree_with_brute_force(backend, metric):
    random, index, held = np.random.default_rng(1), make_index(backend, DIM, metric), {}
    for step, size in enumerate([1, 3, 200, 12_000, 1, 64, 3000, 500, 64, 5000, 10, 300]):
        ids, keys = random.choice(30_000, size, replace=False), clustered(size, step)
        index.add(keys, ids)
        held.update(zip(ids.tolist(), keys, strict=True))
        gone = random.choice(30_000, 24_000 if step == 9 else random.choice([0, 5, 2000]), replace=False)
        assert index.remove(gone) == sum(held.pop(id, None) is not None for id in gone.tolist())
        assert len(index) == len(held)
        ids = np.array(sorted(held))
        keys, queries = np.array([held[id] for id in ids]).reshape(-1, DIM), clustered(50, 100 + step)
        assert checked_recall(index, queries, keys, ids, int(random.choice([1, 10, 32, 100]))) >= 0.9
        some = random.random(len(ids)) < random.choice([0.01, 0.6])
        assert checked_recall(index, queries, keys[some], ids[some], 10, ids=[*ids[some], 10**9]) >= 0.9


@each_backend
def test_ids_count_on_and_an_id_again_replaces(backend):
    index, keys = make_index(backend, DIM), clustered(6)
    assert checked_recall(index, keys, keys[:0], np.arange(0), 2) == 1
    assert index.add(keys[:3]).tolist() == [0, 1, 2]
    index.add(keys[3:5], ids=[1, 2**40])
    index.remove([2**40])
    assert index.add(keys[5:]).tolist() == [2**40 + 1]
    assert len(index) == 4
    np.testing.assert_array_equal(index.get([1, 0]), keys[[3, 0]])
    with pytest.raises(KeyError, match="7"):
        index.get([0, 7])


@each_backend
def test_torch_in_gives_torch_out(backend):
    index, keys = make_index(backend, DIM, "l2"), torch.from_numpy(clustered(9)).bfloat16().requires_grad_()
    ids = index.add(keys)
    scores, found = index.search(keys, 1)
    assert torch.equal(found[:, 0], ids)
    assert torch.equal(scores, torch.zeros(9, 1))
    assert torch.equal(index.get(ids), keys.float())


@each_backend
@pytest.mark.parametrize(
    ("keys", "ids", "message"),
    [
        ([[1, 2], [3, np.nan]], None, "Row 1"),
        ([[1, 2], [3, 4], [np.inf, 0]], None, "Row 2"),
        ([[1, 2], [3]], None, "row 1"),
        ([[1, 2, 3]], None, r"\[1, 3\]"),
        ([1, 2], None, r"\[N, 2\]"),
        ([[1, 2], [3, 4]], [5, 5], "Row 1 repeats"),
        ([[1, 2], [3, 4]], [5, -1], "Row 1"),
        ([[1, 2], [3, 4]], [5], "1 ids for 2"),
        ([[1, 2]], [0.5], "integers"),
    ],
)
def test_a_bad_batch_is_refused_whole(backend, keys, ids, message):
    index = make_index(backend, 2)
    with pytest.raises(InvalidInput, match=message):
        index.add(keys, ids)
    assert len(index) == 0


@each_backend
def test_k_results_come_back_whenever_k_keys_match(backend):
    index, keys = make_index(backend, DIM), clustered(20_000)
    ids = index.add(keys)
    assert checked_recall(index, clustered(5, 1), keys, ids, 4096) >= 0.9
    assert checked_recall(index, clustered(5, 1), keys[::4], ids[::4], 4096, ids=ids[::4]) >= 0.9


@each_backend
@each_metric
def test_zero_vectors_and_equal_keys_work(backend, metric):
    index = make_index(backend, DIM, metric)
    keys = np.concatenate([np.zeros((3000, DIM)), np.ones((3000, DIM)), clustered(4000)]).astype(np.float32)
    ids = index.add(keys)
    assert checked_recall(index, np.concatenate([keys[[0, 3000]], clustered(60, 1)]), keys, ids, 10) >= 0.9


@each_backend
@each_metric
@pytest.mark.parametrize("later", [300, 6000])
def test_recall_holds_when_later_keys_are_100_times_larger(backend, metric, later):
    index, keys = make_index(backend, DIM, metric), np.concatenate([clustered(17_000), 100 * clustered(later, 1)])
    ids = np.concatenate([index.add(part) for part in np.split(keys, range(17_000, len(keys), 300))])
    for scale in (1, 100):
        assert checked_recall(index, scale * clustered(100, 2), keys, ids, 32) >= 0.9


@each_backend
@pytest.mark.filterwarnings("ignore:A recall of")
def test_tune_meets_its_target_on_other_queries_as_the_index_grows(backend):
    index, keys = make_index(backend, DIM), clustered(40_000)
    queries = np.random.default_rng(3).standard_normal((800, DIM)).astype(np.float32) * np.linspace(0.1, 3, DIM) - 1
    index.add(keys[:11_000])
    tuning = index.tune(queries[:500], k=16, recall=0.93)
    assert tuning.recall >= 0.93 or "HNSW" in backend  # its graph misses keys for such queries, so it searches exactly
    for stop in range(12_000, 40_001, 1000):
        index.add(keys[stop - 1000 : stop])
        if stop % 8000 == 0:
            assert checked_recall(index, queries[500:], keys[:stop], np.arange(stop), 16) >= 0.91


def test_tune_says_when_a_target_is_out_of_reach():
    index = make_index("faiss:PCA2,Flat", DIM, "l2")
    index.add(clustered(30_000))
    with pytest.warns(UserWarning, match="out of this index's reach"):
        tuning = index.tune(clustered(100, 1), k=2, recall=0.99)
    assert not tuning.reached
    assert tuning.recall < 0.99
    assert checked_recall(index, clustered(100, 2), clustered(30_000), np.arange(30_000), 2) == 1


@each_backend
def test_a_loaded_index_changes_its_folder_only_on_save(backend, tmp_path):
    index, keys, queries = make_index(backend, DIM), clustered(12_500), clustered(20, 1)
    kind = type(index)
    index.add(keys[:12_000])
    index.save(tmp_path / "index")
    writer, reader = kind.load(tmp_path / "index"), kind.load(tmp_path / "index")
    writer.add(keys[12_000:])
    writer.remove(range(1000))
    np.testing.assert_array_equal(reader.search(queries, 10).scores, index.search(queries, 10).scores)
    with pytest.raises(StoreError, match="unsaved changes"):
        reader.remove([0])
    writer.save(tmp_path / "index")
    assert checked_recall(reader, queries, keys[1000:], np.arange(1000, 12_500), 10) >= 0.9
    index.save(tmp_path / "index")
    assert len(kind.load(tmp_path / "index")) == len(reader) == 12_000


def test_save_and_load_refuse_other_folders(tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    index = make_index("tree", DIM)
    for call in (index.save, index.load):
        with pytest.raises(StoreError, match="not a saved index"):
            call(tmp_path)
    make_index("exact", DIM).save(tmp_path / "exact")
    with pytest.raises(StoreError, match="exact"):
        index.load(tmp_path / "exact")
