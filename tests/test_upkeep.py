"""Compacting, verifying, and sharing a store among threads and processes."""

import json
import multiprocessing
import os
import pickle
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from conftest import keys_of, texts_of

from retro_mem import Document, Memory, ModelError, StoreError
from retro_mem.indexers.terms import find_terms
from retro_mem.storage import catalog
from retro_mem.storage.draft import Draft
from retro_mem.storage.table import id_key
from retro_mem.store import Store
from retro_mem.store.verifying import damage_at

SECRET = "The vault of Xanthippe opens with quartz marmalade and qzxvblorp."


def everything_in(folder):
    return b"".join(os.fsencode(path) + path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_after_compact_nothing_of_a_forgotten_document_is_in_the_folder(tiny_memory, prose):
    memory, id, path = tiny_memory, "canary-of-the-vault", tiny_memory._store.path
    memory.add_all([Document(prose[:30_000], "before"), Document(SECRET, id), Document(prose[30_000:33_000], "after")])
    assert id in [source.document for source in memory.chat().say("vault", max_new_tokens=1).sources]
    keys, terms = keys_of(memory, id), find_terms("Xanthippe qzxvblorp")[0].hashes
    traces = {
        "text": b"quartz marmalade",
        "id": id.encode(),
        "id's hash": id_key(id),
        "digest": memory._store.record(id).digest.encode(),
        "tokens": memory._engine.encoder.tokens(SECRET).ids[4:9].tobytes(),
        "head's key": keys[9, :8].tobytes(),
        "kNN-LM key": keys[9, -8:].tobytes(),
        **{f"term {term}": int(term).to_bytes(8, "big") for term in terms},
    }

    def left():
        held = everything_in(path)
        return {name for name, trace in traces.items() if trace in held}

    assert left() == set(traces)
    memory.forget(id)
    assert left() and not left() & {"text", "tokens"}
    assert id not in [passage.document for passage in memory.search(SECRET, k=20)]
    before = texts_of(memory)
    memory.compact()
    assert left() == set()
    assert (texts_of(memory), memory.verify()) == (before, [])
    record = memory._store.record("after")
    successors = memory._store.read(lambda store: store.indexes.successors[np.array(record.addresses[:-1])])
    assert successors.tolist() == memory._engine.encoder.tokens(before["after"]).ids[1:].tolist()


def test_dead_space_comes_back_by_itself(tiny_memory, prose):
    sizes = []
    for number in range(24):
        tiny_memory.add(prose[number * 100 :][:6000], "changing")
        sizes.append(tiny_memory.info()["size_bytes"])
    assert max(sizes[12:]) < 1.2 * max(sizes[:12])


def test_a_catalog_that_is_mostly_free_is_written_anew(tiny_memory):
    tiny_memory.add("Kept.", "kept")
    for fill in (lambda table: table.put_large("junk", bytes(20_000_000)), lambda table: (table / "junk").clear()):
        with tiny_memory._store._database.write() as table:
            fill(table)
    tiny_memory.add("More.", "more")
    assert tiny_memory.info()["size_bytes"] < 2_000_000
    assert (list(texts_of(tiny_memory)), tiny_memory.verify()) == (["kept", "more"], [])


def test_verify_names_a_changed_byte_in_any_file(tmp_path, tiny_memory, prose):
    tiny_memory.add_all([Document(prose[:22_000], "long"), Document(SECRET, "short")])
    tiny_memory.forget("short")
    tiny_memory.add(SECRET, "again")
    tiny_memory.close()
    path, chooser = tiny_memory._store.path, random.Random(0)
    assert damage_at(path) == []
    for file in [*path.glob("documents/*/*"), *path.glob("indexes/*")]:
        shutil.copytree(path, copy := tmp_path / "copy")
        data = bytearray(file.read_bytes())
        # A file may have room to spare, and free pages.
        for at in range(0, len(data), 64) if file.name.startswith("pages") else [chooser.randrange(min(8, len(data)))]:
            data[at] ^= 0x10
        (copy / file.relative_to(path)).write_bytes(data)
        (damage,) = damage_at(copy)
        assert file.name.partition("-")[0] in damage.problem
        assert (damage.document is not None) == ("documents" in file.parts)
        shutil.rmtree(copy)
    (path / "catalog.lmdb").write_bytes((path / "catalog.lmdb").read_bytes().replace(b'"id": "long"', b'"id": "lung"'))
    assert "catalog" in damage_at(path)[0].problem


def test_each_remedy_that_verify_names_works(run, tiny_memory, tiny_folder, prose):
    path = tiny_memory._store.path
    tiny_memory.add_all([Document(prose[:3000] + " zebra", "kept"), Document(SECRET, "lost")])
    lost = tiny_memory._store.read(lambda store: store.file(store.contents.by_id("lost"), "data"))
    os.truncate(lost, 10)
    result = run("verify", path)
    assert (result.exit_code, result.stdout[:6]) == (1, "lost: ")
    exported = run("export", path)
    assert (exported.exit_code, json.loads(exported.stdout)["id"]) == (1, "kept")
    assert run("forget", path, "lost").exit_code == 0
    assert [passage.document for passage in tiny_memory.search(SECRET, k=1)] == ["kept"]

    for file in path.glob("indexes/keys-*"):
        file.write_bytes(b"\x01" + file.read_bytes()[1:-1] + b"\x02")
    assert "is damaged" in run("compact", path).stderr
    for file in path.glob("indexes/*"):
        file.unlink()
    assert "rebuild STORE -m" in run("verify", path).stdout
    assert run("rebuild", path, "-m", tiny_folder).exit_code == 0
    assert json.loads(run("verify", path, "--json").stdout) == []
    assert "zebra" in tiny_memory.search("zebra")[0].text
    assert json.loads(run("compact", path, "--json").stdout)["size_bytes"] > 0


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("trap", ["code", "pickle"])
def test_a_strangers_store_runs_no_code_through_its_model(tmp_path, tiny_folder, trap):
    model, sprung = shutil.copytree(tiny_folder, tmp_path / "model"), tmp_path / "sprung"
    Memory(tmp_path / "store", model).close()
    if trap == "code":
        config = json.loads((model / "config.json").read_text())
        config |= {"model_type": "trap", "auto_map": dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "trap.Trap")}
        (model / "config.json").write_text(json.dumps(config))
        (model / "trap.py").write_text(f"open({str(sprung)!r}, 'w')")
    else:
        (model / "model.safetensors").unlink()
        (model / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(sprung), protocol=2))
    with Memory(tmp_path / "store") as memory, pytest.raises(ModelError):
        memory.search("anything")
    assert not sprung.exists()


@pytest.mark.parametrize("pattern", ["documents", "pending", "indexes/keys-*", "catalog.lmdb-lock"])
def test_a_link_in_a_store_leads_no_write_outside_it(tmp_path, tiny_memory, reopen, pattern):
    tiny_memory.add("One.")
    tiny_memory.close()
    inside = next(tiny_memory._store.path.glob(pattern))
    (tmp_path / "outside").mkdir()
    inside.symlink_to(inside.rename(tmp_path / "outside" / "target"))
    before = everything_in(tmp_path / "outside")
    with pytest.raises(StoreError, match="link"), reopen(tiny_memory._store.path) as memory:
        memory.add("Two.")
    assert everything_in(tmp_path / "outside") == before


def test_a_store_that_is_replaced_under_a_writer_is_not_written_to(tmp_path, tiny_memory):
    tiny_memory.add("One.")
    shutil.copytree(path := tiny_memory._store.path, tmp_path / "copy")
    shutil.rmtree(path)
    (tmp_path / "copy").rename(path)
    with pytest.raises(StoreError, match="replaced"):
        tiny_memory.add("Two.")


def test_readers_and_writers_in_threads_follow_each_others_compactions(tiny_memory, reopen, prose):
    tiny_memory.add(prose[:20_000] + " The zebra sleeps.", "base")

    def write(name):
        with reopen(tiny_memory._store.path) as own:
            for number in range(6):
                own.add(f"{prose[number * 500 :][:500]} {name}{number}", f"{name}{number % 3}")
                if number % 2:
                    own.compact()

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, name) for name in ("okapi", "gnu")]
        while not all(writer.done() for writer in writers):
            assert "zebra" in tiny_memory.search("zebra", k=1)[0].text
        for writer in writers:
            writer.result()
    assert sorted(text.split()[-1] for text in texts_of(tiny_memory).values()) == [
        *(f"{name}{number}" for name in ("gnu", "okapi") for number in (3, 4, 5)),
        "sleeps.",
    ]
    assert tiny_memory.verify() == []
    assert len(list(tiny_memory._store.path.glob("catalog*.lmdb"))) == 1


def test_a_long_reading_keeps_no_other_writer_waiting(tiny_memory, reopen, monkeypatch):
    reading, go_on, put = threading.Event(), threading.Event(), Draft.put

    def slow(*arguments):
        if threading.current_thread() is not threading.main_thread():
            reading.set()
            assert go_on.wait(60)
        put(*arguments)

    monkeypatch.setattr(Draft, "put", slow)
    tiny_memory.chat().say("Hello.", max_new_tokens=1)
    with ThreadPoolExecutor() as pool, reopen(tiny_memory._store.path) as other:
        adding = pool.submit(tiny_memory.add, "Slow.", "slow")
        assert reading.wait(60)
        other.add("Quick.", "quick")
        other.compact()
        go_on.set()
        adding.result()
    assert list(texts_of(tiny_memory)) == ["chat", "quick", "slow"]


def grow_and_forget(path, inherited):
    with closing(inherited or Store(path)) as store:
        assert store.holds("gone")
        with store._database.write() as table:
            table.put_large("ballast", bytes(3_000_000))
        with store._changing() as change:
            change.store.contents.rename(store.record("gone"), "moved", ("", ""))


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_child_process_can_outgrow_its_parents_map(tmp_path, reopen, monkeypatch, method):
    def in_child(store):
        monkeypatch.undo()
        store._database._catalog._pid = 0
        grow_and_forget(None, store)

    monkeypatch.setattr(catalog, "_HEADROOM_BYTES", 1 << 20)
    with reopen(tmp_path / "small") as memory:
        memory.add("Soon gone.", "gone")
        assert memory._store._database._catalog._environment.info()["map_size"] < 2_000_000
        job = (in_child, [memory._store]) if method == "fork" else (grow_and_forget, [tmp_path / "small", None])
        child = multiprocessing.get_context(method).Process(target=job[0], args=job[1])
        child.start()
        child.join()
        assert (child.exitcode, texts_of(memory)) == (0, {"moved": "Soon gone."})
        for number in range(20):
            with memory._store._database.write() as table:
                table.put_large(f"more-{number}", bytes(500_000))
        assert memory.verify() == []
