"""Merging, exporting, moving to another model, and reading on a cluster."""

import json
import os
import shutil
import signal
import stat

import numpy as np
import pytest
from conftest import files_of, keys_of, texts_of, tiny_model

from retro_mem import Document, InvalidInput, Memory, ModelMismatch
from retro_mem.store import Store


@pytest.fixture
def filled(tiny_memory, prose):
    tiny_memory.add_all([Document(prose[:25_000] + " zebra", "long"), Document("The goat is Pim.", "goat")])
    tiny_memory.chat("talk", system="Be brief.").say("My okapi is secret. Who is the goat?", max_new_tokens=2)
    return tiny_memory


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("other")
    tiny_model("qwen3", seed=1, num_hidden_layers=2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def keeps_the_conversation_private(memory):
    inside = memory.chat("talk").say("What of my secret okapi?", max_new_tokens=1).sources
    return "talk" in [p.document for p in inside] and "talk" not in [p.document for p in memory.search("secret okapi")]


def test_merge_copies_keys_without_the_model(tmp_path, run, filled, reopen, tokens_read):
    with reopen(tmp_path / "second") as second:
        second.add_all([Document("The goat is Pim.", "goat"), Document("A gnu.", "gnu")])
    before = files_of(filled._store.path)
    tokens_read.clear()
    results = json.loads(run("merge", "all.mem", filled._store.path, "second", "--json").stdout)
    assert [one["status"] for one in results] == ["added"] * 3 + ["unchanged", "added"]
    assert not tokens_read and files_of(filled._store.path) == before
    with reopen("all.mem") as merged:
        assert (texts_of(merged), merged.verify()) == (texts_of(filled) | {"gnu": "A gnu."}, [])
        assert np.array_equal(keys_of(merged, "long"), keys_of(filled, "long"))
        assert merged.info()["cached_bytes"] > filled.info()["cached_bytes"]
        assert "zebra" in merged.ask("zebra", max_new_tokens=1).sources[0].text
        assert keeps_the_conversation_private(merged)
        assert {added.status for added in merged.merge(filled._store.path)} == {"unchanged"}
        assert merged.forget("goat") == ["talk"]


def test_merge_keeps_a_long_reply_and_what_quotes_a_later_conversation(tmp_path, tiny_memory, reopen, prose):
    early = tiny_memory.chat("early")
    early.say("Hello.", max_new_tokens=1)
    tiny_memory.chat("late", share=True).say("The okapi is called Quillon.", max_new_tokens=1)
    assert early.say("What is the okapi called?", max_new_tokens=1).sources[0].document == "late"
    early._commit(early._entry("assistant", prose[:25_000]))
    with reopen(tmp_path / "all") as merged:
        merged.merge(tiny_memory._store.path)
        assert texts_of(merged) == texts_of(tiny_memory)
        assert merged.forget("late") == ["early"]


def test_merge_refuses_two_texts_under_one_id_and_reads_what_another_model_made(tmp_path, filled, other_folder):
    with Memory(tmp_path / "other", other_folder) as other:
        other.add("The goat is Bo.", "goat")
        with pytest.raises(InvalidInput, match="'goat'"):
            other.merge(filled._store.path)
        assert texts_of(other) == {"goat": "The goat is Bo."}
        other.forget("goat")
        other.merge(filled._store.path)
        assert (texts_of(other), other.verify()) == (texts_of(filled), [])


def test_export_needs_no_model_and_writes_over_nothing(tmp_path, run, filled):
    with Memory(filled._store.path) as memory:
        assert memory.export(tmp_path / "out.jsonl") == 3
        assert "_engine" not in vars(memory)
    lines = (tmp_path / "out.jsonl").read_text(encoding="utf-8")
    *documents, talk = map(json.loads, lines.splitlines())
    assert documents == [{"id": id, "text": filled.text(id)} for id in ("long", "goat")]
    assert [turn["role"] for turn in talk["turns"]] == ["system", "user", "assistant"]
    assert stat.S_IMODE((tmp_path / "out.jsonl").stat().st_mode) == 0o600
    assert run("export", filled._store.path).stdout == lines
    assert "exists" in run("export", filled._store.path, "out.jsonl").stderr
    assert [added.id[-4:] for added in filled.add_paths("out.jsonl", dry_run=True)] == ["long", "goat"]


def test_rebuild_moves_a_store_to_another_model_without_the_old_one(tmp_path, run, tiny_folder, other_folder, prose):
    old = shutil.copytree(tiny_folder, tmp_path / "old")
    with Memory("s.mem", old, cache_bytes=10**8, index="exact") as running:
        running.add_all([Document(prose[:25_000] + " zebra", "long"), Document("The goat is Pim.", "goat")])
        running.chat("talk").say("My okapi is secret. Who is the goat?", max_new_tokens=2)
        running.forget("goat")
        before = texts_of(running)
        shutil.rmtree(old)
        assert run("rebuild", "s.mem", "-m", other_folder).exit_code == 0
        with pytest.raises(ModelMismatch, match="rebuilt"):
            running.search("zebra")
    with Memory("s.mem") as memory:
        facts = memory.info()
        assert (facts["model"], facts["index"], facts["cache_budget_bytes"]) == (str(other_folder), "exact", 10**8)
        assert (texts_of(memory), memory.verify()) == (before, [])
        assert memory._store.conversation("talk").withholds(memory._store.records()[-1])
        assert len(os.listdir("s.mem/documents")) == 3 and not list(memory._store.path.glob("rebuilding*"))
        assert "zebra" in memory.search("zebra")[0].text
        assert keeps_the_conversation_private(memory)


def test_rebuild_takes_in_what_changes_meanwhile_and_resumes(filled, other_folder, monkeypatch, tokens_read):
    become, calls = Store.become, []

    def meddling(store, *arguments):
        calls.append(sum(tokens_read))
        if len(calls) == 1:
            raise KeyboardInterrupt
        if len(calls) == 2:
            filled.add("A gnu.", "gnu")
            filled.forget("goat")
        return become(store, *arguments)

    monkeypatch.setattr(Store, "become", meddling)
    with Memory(filled._store.path) as memory:
        with pytest.raises(KeyboardInterrupt):
            memory.rebuild(model=other_folder)
        assert "zebra" in filled.search("zebra")[0].text
        memory.rebuild(model=other_folder)
        assert calls[0] == calls[1] < calls[2]
        assert (sorted(texts_of(memory)), memory.verify()) == (["gnu", "long", "talk"], [])


def test_a_cluster_that_loses_a_worker_gives_the_same_store(tmp_path, tiny_memory, tiny_folder, prose, monkeypatch):
    ray, psutil = pytest.importorskip("ray"), pytest.importorskip("psutil")
    documents = [Document(f"{prose[n * 999 :][: 30_000 if n % 3 else 200]} zebra{n}", str(n)) for n in range(12)]
    killed = []

    def kill_workers(_):
        for process in [] if killed else psutil.Process().children(recursive=True):
            if "_Worker" in " ".join(process.cmdline()):
                process.send_signal(signal.SIGKILL)
                killed.append(process.pid)

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")
    # Even with statistics off, that process asks each cloud's metadata address where it is running.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    ray.init("local", num_cpus=1, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    try:
        with Memory(tmp_path / "ray", tiny_folder, dtype="float32") as memory:
            added = memory.add_all(documents, kill_workers, ray="auto")
            workers = [p.pid for p in psutil.Process().children(recursive=True) if "_Worker" in " ".join(p.cmdline())]
            assert killed and not set(killed) & set(workers)
            assert added == tiny_memory.add_all(documents)
            assert (texts_of(memory), memory.verify()) == (texts_of(tiny_memory), [])
            for document in documents[::5]:
                np.testing.assert_allclose(keys_of(memory, document.id), keys_of(tiny_memory, document.id), atol=1e-3)
                question = f"What is zebra{document.id}?"
                ours, theirs = (one.ask(question, max_new_tokens=4) for one in (memory, tiny_memory))
                assert (ours.text, ours.sources[0].text) == (theirs.text, theirs.sources[0].text)
    finally:
        ray.shutdown()
