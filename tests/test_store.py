"""What a store promises, on a tiny model."""

import json
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import files_of

from retro_mem import Document, InvalidInput, Memory, ModelError, NoSpace, StoreError, UnknownDocument
from retro_mem.indexers import TreeIndex
from retro_mem.indexers.approximate import ApproximateIndex
from retro_mem.storage.quantized import decode_block, encode_blocks


def folder_of(memory):
    return memory._store.path


def ids_of(memory):
    return [document.id for document in memory.documents()]


def best(memory, query):
    return memory.search(query, k=1)[0].document


def test_the_same_id_replaces_and_an_unchanged_document_is_skipped(tiny_memory):
    assert tiny_memory.add("The key is under the flowerpot.", id="key").status == "added"
    before = files_of(folder_of(tiny_memory))
    assert tiny_memory.add("The key is under the flowerpot.", id="key").status == "unchanged"
    assert files_of(folder_of(tiny_memory)) == before
    assert tiny_memory.add("The key is in the drawer.", id="key").status == "replaced"
    assert [passage.text for passage in tiny_memory.search("flowerpot")] == ["The key is in the drawer."]
    assert len(list((folder_of(tiny_memory) / "documents").iterdir())) == 1


def test_random_adds_and_forgets_leave_just_what_a_dict_would(tiny_memory, prose):
    chooser, expected = random.Random(0), {}
    for step in range(40):
        id = chooser.choice(["a", "b", "c/../d", "é" * 600, "e\nf"])
        if id in expected and chooser.random() < 0.4:
            tiny_memory.forget(id)
            del expected[id]
        else:
            start, length = chooser.randrange(40_000), chooser.choice([1, 300, 3000, 20_000])
            expected.pop(id, None)
            expected[id] = f"{prose[start : start + length]} zebra{step} 🙂"
            tiny_memory.add(expected[id], id=id)
        assert ids_of(tiny_memory) == list(expected)
        for id, text in expected.items():
            assert tiny_memory.text(id) == text
            word = text.split()[-2]
            assert id in [passage.document for passage in tiny_memory.search(word, k=6) if word in passage.text]
        sizes = tiny_memory._store.read(lambda store: {len(index) for index in store.indexes.public})
        assert sizes == {tiny_memory.info()["tokens"]}
    tiny_memory.forget(*expected)
    assert tiny_memory.search("zebra") == []
    assert tiny_memory._store.read(lambda store: list(store.lexical()._table.scan())) == []
    assert not list((folder_of(tiny_memory) / "documents").iterdir())


def test_what_is_kept_for_a_document_depends_on_it_alone(tmp_path, tiny_memory, tiny_folder, prose):
    tiny_memory.add(prose[5000:9000], id="first")
    tiny_memory.add(prose[:4000], id="second")
    tiny_memory.forget("first")
    with Memory(tmp_path / "other", tiny_folder, dtype="float32") as other:
        other.add(prose[:4000], id="second")
    kept = [sorted(files_of(path / "documents").values()) for path in (folder_of(tiny_memory), tmp_path / "other")]
    assert kept[0] == kept[1]


def test_forgetting_writes_over_the_tokens_that_knn_lm_kept(tiny_memory):
    secret = "The vault opens with quartz marmalade."
    tiny_memory.add_all([Document("Before.", "before"), Document(secret, "secret"), Document("After it.", "after")])
    tokens = tiny_memory._engine.encoder.tokens(secret).ids[1:].tobytes()
    assert any(tokens in data for data in files_of(folder_of(tiny_memory) / "indexes").values())
    tiny_memory.forget("secret")
    assert not any(tokens in data for data in files_of(folder_of(tiny_memory)).values())


def test_a_store_without_knn_lm_keys_is_smaller_and_still_generates(tmp_path, tiny_memory, tiny_folder, prose):
    tiny_memory.add(prose[:9000])
    with Memory(tmp_path / "lean", tiny_folder, knn_lm=False) as lean:
        lean.add(prose[:9000])
        assert (lean.info()["knn_lm"], tiny_memory.info()["knn_lm"]) == (False, True)
        assert lean.info()["size_bytes"] < tiny_memory.info()["size_bytes"]
        assert lean.generate(prose[3000:3200], max_new_tokens=2).sources


def test_forgetting_an_unknown_id_removes_nothing(tiny_memory):
    tiny_memory.add("One.", id="one")
    with pytest.raises(UnknownDocument, match="'two'"):
        tiny_memory.forget("one", "two")
    assert best(tiny_memory, "one") == "one"


def test_a_store_reopens_after_forgetting_several_documents_at_once(tiny_memory, prose):
    """Such a commit can free pages at the catalog's end that LMDB then never writes."""
    chooser = random.Random(1)
    for _ in range(12):
        texts = [prose[chooser.randrange(40_000) :][: chooser.randrange(500, 9000)] for _ in range(3)]
        added = tiny_memory.add_all(map(Document, texts))
        tiny_memory.forget(added[0].id, added[2].id)
        shutil.copytree(folder_of(tiny_memory), copy := folder_of(tiny_memory).with_name(added[1].id))
        with Memory(copy) as memory:
            assert memory.text(added[1].id) == texts[1]


def test_the_cache_keeps_the_newest_within_its_budget(tmp_path, tiny_folder, prose):
    budget = 128 * 6000
    with Memory(tmp_path / "store", tiny_folder, cache_bytes=budget) as memory:
        memory.add(prose[:2000], id="old")
        tokens = memory.add(prose[:45_000] + " The zebra sleeps.", id="long").tokens
        files = list((tmp_path / "store").rglob("cache-*"))
        assert 0 < sum(file.stat().st_size for file in files) == memory.info()["cached_bytes"] <= budget
        assert f"cache-{(tokens - 1) // 4096}" in [file.name for file in files]
        assert len(files) <= 2 < tokens / 4096
        assert "zebra" in memory.ask("zebra", max_new_tokens=1).sources[0].text
    with Memory(tmp_path / "store") as memory:
        assert memory.info()["cache_budget_bytes"] == budget


def test_quantizing_keeps_each_channel_to_half_a_step():
    values = np.random.default_rng(0).standard_normal((37, 6)) * [1, 1, 100, 1e-3, 0, 1] + [0, 200, 0, 0, 3, -5]
    decoded = np.empty((37, 6), np.float32)
    decode_block(encode_blocks(torch.from_numpy(values)).numpy(), slice(None), decoded)
    assert (np.abs(decoded - values) <= np.ptp(values, axis=0) / 400 + np.abs(values).max(0) / 2000 + 1e-4).all()


def test_only_the_owner_can_read_a_store(tiny_memory):
    tiny_memory.add("Private.")
    for path in [folder_of(tiny_memory), *folder_of(tiny_memory).rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_opening_rebuilds_nothing(tiny_memory, prose, monkeypatch):
    tiny_memory.add(prose[:30_000] + " The zebra sleeps.", id="long")
    tiny_memory.close()
    monkeypatch.delattr(ApproximateIndex, "_rebuild")
    monkeypatch.delattr(TreeIndex, "_insert")
    with Memory(folder_of(tiny_memory)) as memory:
        assert "zebra" in memory.search("zebra")[0].text


@pytest.mark.parametrize("backend", ["exact", "faiss:HNSW16", "faiss:IVF16,SQ8"])
def test_a_store_switches_back_end_without_the_model(tiny_memory, prose, backend):
    tiny_memory.add(prose[:60_000], id="long")
    expected = tiny_memory.search("exception handler", k=1)[0].text
    with Memory(folder_of(tiny_memory)) as memory:
        memory.rebuild(backend)
        assert "_engine" not in vars(memory)
    assert tiny_memory.info()["index"] == backend
    assert tiny_memory.search("exception handler", k=1)[0].text == expected
    assert not list(folder_of(tiny_memory).rglob("pages-*"))
    tiny_memory.add("The zebra sleeps.", id="zebra")
    assert best(tiny_memory, "zebra") == "zebra"
    with pytest.raises(InvalidInput, match="Unknown index"):
        tiny_memory.rebuild("trie")
    assert tiny_memory.info()["index"] == backend


@pytest.mark.parametrize("text", ["", " \n", None, "\ud800"])
def test_unusable_text_changes_nothing(tiny_memory, text):
    before = files_of(folder_of(tiny_memory))
    with pytest.raises(InvalidInput):
        tiny_memory.add(text)
    assert files_of(folder_of(tiny_memory)) == before


def test_two_texts_cannot_share_an_id_in_one_call(tiny_memory):
    with pytest.raises(InvalidInput, match="'a'"):
        tiny_memory.add_all([Document("One.", "a"), Document("Two.", "a")])
    assert ids_of(tiny_memory) == []


def test_a_job_that_cannot_fit_is_refused_with_the_flag_that_shrinks_it(tiny_memory, prose, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_100_000))
    before = files_of(folder_of(tiny_memory))
    with pytest.raises(NoSpace, match="--cache-size"), Memory(folder_of(tiny_memory), index="exact") as memory:
        memory.add(prose)
    assert files_of(folder_of(tiny_memory)) == before


def test_a_long_job_is_estimated_first(tiny_memory, prose, caplog):
    with caplog.at_level("INFO", "retro_mem"):
        tokens = tiny_memory.add(prose[:60_000]).tokens
    assert f"Reading {tokens:,} tokens will take about" in caplog.text


@pytest.mark.parametrize("step", ["storage.draft.Draft.put", "indexers.base.Index.commit"])
def test_a_failed_replacement_keeps_the_old_document(tiny_memory, prose, monkeypatch, step):
    def fail(*_):
        raise KeyboardInterrupt

    tiny_memory.add(prose[:3000] + " zebra", id="doc")
    names = set(files_of(folder_of(tiny_memory)))
    with monkeypatch.context() as patch:
        patch.setattr(f"retro_mem.{step}", fail)
        with pytest.raises(KeyboardInterrupt):
            tiny_memory.add(prose[3000:9000], id="doc")
    assert "zebra" in tiny_memory.search("zebra")[0].text
    # An empty array has a name in the catalog before it has a file.
    assert all(path.name.startswith("dead-") for path in set(files_of(folder_of(tiny_memory))) ^ names)


def test_a_reader_follows_another_handle_while_it_writes(tiny_memory, prose):
    tiny_memory.add(prose[:30_000] + " The zebra sleeps.", id="base")
    with Memory(folder_of(tiny_memory), dtype="float32") as writer, ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [writer.add(f"{prose[n * 900 :][:2000]} okapi{n}", id="busy") for n in range(15)])
        while not writing.done():
            assert "zebra" in tiny_memory.search("zebra", k=1)[0].text
        writing.result()
    assert best(tiny_memory, "okapi14") == "busy"


def test_a_folder_that_is_no_store_is_left_alone(tmp_path, tiny_folder):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(StoreError, match="not a store"):
            Memory(path, tiny_folder)
    assert os.listdir(tmp_path) == ["manifest.json"]


def test_a_model_that_cannot_be_loaded_leaves_no_store(tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(ModelError, match="Cannot load"):
        Memory(tmp_path / "store", tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]


def test_a_store_from_a_later_release_is_refused(tiny_memory):
    path = folder_of(tiny_memory) / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    with pytest.raises(StoreError, match="Upgrade"):
        Memory(path.parent)


@pytest.mark.parametrize(
    "pattern", ["catalog.lmdb", "indexes/pages-*", "indexes/keys-*", "documents/*/data", "*/*/cache-0"]
)
def test_a_truncated_file_is_named(tiny_memory, prose, pattern):
    tiny_memory.add(prose[:3000])
    tiny_memory.close()
    file = next(folder_of(tiny_memory).glob(pattern))
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(StoreError, match=file.name), Memory(folder_of(tiny_memory)) as memory:
        memory.search("statement")
