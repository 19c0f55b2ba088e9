"""What `add` has acknowledged outlasts a kill, a power loss and a full disk. The rest is whole or absent."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import keys_of, texts_of
from disks import Disk

from retro_mem import Document, Memory, NoSpace, StoreError
from retro_mem.storage.draft import SavedDraft
from retro_mem.store import Store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, fork and limits on file size")


def test_a_killed_writer_loses_nothing_that_it_acknowledged(tiny_memory, request):
    kills = request.config.getoption("kills")
    command = [sys.executable, Path(__file__).with_name("kills.py"), tiny_memory._store.path, str(kills)]
    interrupted = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print("killed during", interrupted)
    assert sum(interrupted.values()) == kills > interrupted.get("nothing", 0)


def test_a_power_loss_at_any_sync_loses_nothing_that_was_acknowledged(tmp_path, reopen, tiny_memory, prose, request):
    (root := tmp_path / "disk").mkdir()
    disk, allowed, images = Disk(root, seed=0), [None, {}], []
    long, engine = prose[:19_000], tiny_memory._engine

    def at_risk():
        for _ in range(request.config.getoption("images")):
            disk.image(folder := tmp_path / f"image-{len(images)}")
            images.append((folder / "store", list(allowed)))

    def step(change, expected):
        allowed.append(expected)
        change()
        del allowed[:-1]
        at_risk()

    with disk.watching(at_risk), reopen(root / "store") as memory:
        del allowed[0]
        both = [Document("An okapi.", "a"), Document(prose[:900], "b")]
        step(lambda: memory.add_all(both), held := {"a": "An okapi.", "b": prose[:900]})
        step(lambda: memory.add(long, "b"), held := held | {"b": long})
        step(lambda: memory.add("A gnu.", "c"), held := held | {"c": "A gnu."})
        step(lambda: memory.forget("a"), held := {"b": long, "c": "A gnu."})
        step(memory.compact, held)
        step(lambda: memory.forget("b"), held := {"c": "A gnu."})
        step(lambda: memory.rebuild(model=engine.model, tokenizer=engine.tokenizer), held)

    print(len(images), "images")
    assert len(images) > 100
    for number, (path, states) in enumerate(images):
        if None in states and not (path / "manifest.json").exists():
            reopen(path).close()
        with Memory(path) as found:
            vars(found)["_engine"] = engine
            assert texts_of(found) in states, number
            assert found.verify() == [], number
            if number % 4 == 0:
                found.add("A zebra.", "z")
                assert found.search("zebra", k=1)[0].document == "z"
                assert len(list((path / "documents").iterdir())) == len(found.documents()), number
        shutil.rmtree(path.parent)


@pytest.mark.parametrize("change", ["add", "forget", "compact"])
def test_a_disk_that_fills_at_any_size_loses_nothing(tiny_memory, prose, change):
    import resource

    tiny_memory.add_all([Document(prose[:9000], "kept"), Document(prose[9000:12_000], "other")])
    before, (_, hard), refusals = texts_of(tiny_memory), resource.getrlimit(resource.RLIMIT_FSIZE), 0
    work, after = {
        "add": (lambda: tiny_memory.add(prose[20_000:40_000], "other"), before | {"other": prose[20_000:40_000]}),
        "forget": (lambda: tiny_memory.forget("other"), {"kept": before["kept"]}),
        "compact": (tiny_memory.compact, before),
    }[change]
    for limit in (int(10 * 1.8**power) for power in range(30)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
        try:
            work()
            break
        except NoSpace:
            refusals += 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        assert tiny_memory.verify() == []
        if texts_of(tiny_memory) != before:
            break
    assert refusals > 5
    assert (texts_of(tiny_memory), tiny_memory.verify()) == (after, [])


def test_an_interrupted_document_goes_on_from_its_last_whole_part(tmp_path, tiny_memory, reopen, prose, tokens_read):
    put, text = SavedDraft.put, prose[:80_000]

    def interrupted(draft, part, shard):
        put(draft, part, shard)
        if part == 2:
            keys = draft.folder / "keys-2"
            keys.write_bytes(b"\1" * 64 + keys.read_bytes()[64:])
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt), reopen(tmp_path / "new") as memory:
        patch.setattr(SavedDraft, "put", interrupted)
        memory.add(text, "book")
    tokens_read.clear()
    with reopen(tmp_path / "new") as memory:
        assert memory.documents() == []
        assert memory.add(text, "book").tokens == sum(tokens_read) + 2 * 4096
        tiny_memory.add(text, "book")
        assert np.array_equal(keys_of(memory, "book"), keys_of(tiny_memory, "book"))
        assert memory.info()["cached_bytes"] == tiny_memory.info()["cached_bytes"]
        assert (memory.verify(), list((tmp_path / "new" / "drafts").glob("*/*"))) == ([], [])


def test_a_commit_that_fails_does_not_cost_the_reading(tiny_memory, prose, tokens_read, monkeypatch):
    def fail(*_):
        raise StoreError("No.")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(Store, "_changing", fail)
        tiny_memory.add(prose[:30_000] + " zebra", "book")
    tokens_read.clear()
    tiny_memory.add(prose[:30_000] + " zebra", "book")
    assert not tokens_read
    assert "zebra" in tiny_memory.ask("zebra", max_new_tokens=1).sources[0].text
