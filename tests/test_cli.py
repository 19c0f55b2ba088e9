import json
import os
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from conftest import SMALL, files_of

from retro_mem.cli.main import main

NOTE = "The café opens at seven.\n\nIt closes at noon.\n"


@pytest.fixture
def store(run, tiny_folder):
    Path("note.txt").write_text(NOTE, encoding="utf-8")
    assert run("add", "s.mem", "note.txt", "-m", tiny_folder).stdout.startswith("added ")
    return Path("s.mem")


def test_a_new_process_answers_offline_from_what_another_read(run, model):
    assert run("add", "s.mem", "--text", "The old harbour bridge was built in 1874.", "-m", SMALL).exit_code == 0
    command = [sys.executable, "-m", "retro_mem", "ask", "s.mem", "In which year was the bridge built?"]
    done = subprocess.run(
        command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True, check=True
    )
    answer, source = done.stdout.split("\n\n")
    assert "1874" in answer
    assert source.startswith("[1] text-")
    assert done.stderr == ""


def test_json_has_the_documented_shape(run, store):
    id = str(Path("note.txt").resolve())
    assert [(d["id"], sorted(d)) for d in json.loads(run("list", store, "--json").stdout)] == [(id, ["id", "tokens"])]
    (passage,) = json.loads(run("search", store, "café", "-d", "note.txt", "--json").stdout)
    assert passage == {
        "document": id,
        "start": 0,
        "end": len(NOTE) - 1,
        "text": NOTE.strip(),
        "score": passage["score"],
    }
    answer = json.loads(run("ask", store, "-", "--json", "--max-new-tokens", 2, input="café").stdout)
    assert answer == {"answer": answer["answer"], "sources": [passage]}
    assert json.loads(run("info", store, "--json").stdout)["documents"] == 1


def test_two_files_with_one_name_are_two_documents(run, store, monkeypatch):
    Path("other").mkdir()
    Path("other/note.txt").write_text("Something else.")
    monkeypatch.chdir("other")
    lines = run("add", "../s.mem", "note.txt", "../note.txt").stdout.splitlines()
    assert sorted(line.split()[0] for line in lines) == ["added", "unchanged"]
    assert run("forget", "../s.mem", "note.txt").exit_code == 0
    assert [Path(d["id"]) for d in json.loads(run("list", "../s.mem", "--json").stdout)] == [
        Path("../note.txt").resolve()
    ]


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        (NOTE.replace("\n", "\r\n").encode("utf-8-sig"), []),
        (unicodedata.normalize("NFD", NOTE).encode(), []),
        (NOTE.encode("utf-16"), ["--encoding", "utf-16"]),
    ],
)
def test_how_a_file_was_saved_makes_no_difference(run, store, saved, options):
    Path("note.txt").write_bytes(saved)
    assert run("add", store, "note.txt", *options).stdout.startswith("unchanged ")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["add", "s.mem", "new.txt", "missing.txt"], "Cannot read missing.txt"),
        (["add", "s.mem", "new.txt", "empty.txt"], "empty.txt is empty"),
        (["add", "s.mem", "latin.txt"], "--encoding"),
        (["add", "s.mem", ".", "--id", "x"], "is a folder"),
        (["add", "s.mem", "*.doc"], "No file matches"),
        (["add", "s.mem", "new.txt", "--window", "5"], "window must be"),
        (["add", "s.mem", "new.txt", "--device", "abacus"], "Cannot use the device"),
        (["add", "s.mem", "new.txt", "--index", "faiss:Nonsense"], "FAISS cannot make"),
        (["add", "new.mem", "empty.txt"], "is empty"),
        (["add", "new.mem", "new.txt", "-m", "."], "Cannot load the model"),
        (["add", ".", "new.txt"], "not a store"),
        (["add", "new.txt", "note.txt"], "not a store"),
        (["ask", "typo.mem", "Why?"], "no store at typo.mem"),
        (["ask", "s.mem", " "], "question is empty"),
        (["ask", "s.mem", "why " * 2000], "window of 1,024"),
        (["search", "s.mem", "café", "-d", "nothing"], "no document 'nothing'"),
        (["forget", "s.mem", "note.txt", "nothing"], "no document 'nothing'"),
        (["list", "typo.mem"], "no store at"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(run, store, args, message):
    for name, content in {"new.txt": b"New.", "empty.txt": b"", "latin.txt": NOTE.encode("cp1252")}.items():
        Path(name).write_bytes(content)
    before = files_of(Path())
    result = run(*args)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert files_of(Path()) == before


def test_a_first_add_that_fails_leaves_no_store(run, tiny_folder):
    assert run("add", "new.mem", "--text", "New.", "-m", tiny_folder, "--index", "trie").exit_code == 1
    assert not os.listdir()
    assert run("add", ".", "--text", "New.", "-m", tiny_folder, "--index", "trie").exit_code == 1
    assert not os.listdir()
    assert run("add", ".", "--text", "New.", "-m", tiny_folder).exit_code == 0


@pytest.mark.parametrize("args", [[], ["a", "b", "--id", "x"], ["--text", "x", "--cache-size", "lots"]])
def test_wrong_usage_exits_with_2(run, args):
    assert run("add", "s.mem", *args).exit_code == 2


def test_a_document_cannot_steer_the_terminal(run, store):
    run("add", store, "--text", "A zebra \x1b]0;title\x07 sleeps.", "--id", "\x1b]0;id\x07")
    for result in (run("search", store, "zebra"), run("list", store)):
        assert "\x1b" not in result.stdout
        assert "\\x1b]0;" in result.stdout


def test_calibrate_reports_the_heads_that_a_store_uses(run, store, tiny_folder):
    heads = json.loads(run("calibrate", "-m", tiny_folder, "--json").stdout)["heads"]
    assert [[h["layer"], h["query"]] for h in heads] == json.loads(run("info", store, "--json").stdout)[
        "retrieval_heads"
    ]


@pytest.mark.parametrize("args", [["--help"], ["list", "s.mem"], ["info", "s.mem"]])
def test_quick_commands_import_neither_torch_nor_numba(store, args):
    command = [sys.executable, "-X", "importtime", "-m", "retro_mem", *args]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "click" in imported
    assert not re.search(r"\| +(torch|numba)$", imported, re.MULTILINE)


def test_the_manual_names_every_command_and_option():
    pages = (Path(__file__).parent.parent / "docs").glob("*.md")
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    evaluations = {f"eval {name}": command for name, command in main.commands["eval"].commands.items()}
    for name, command in (main.commands | evaluations).items():
        assert f"retro-mem {name}" in manual
        for option in (p.opts[-1] for p in command.params if p.opts[-1].startswith("-")):
            assert option in manual


def test_generate_prints_text_or_json_and_writes_nothing(run, store):
    before, command = files_of(store), ("generate", store, "The café opens", "--max-new-tokens", 3)
    result = json.loads(run(*command, "--json").stdout)
    assert sorted(result) == ["sources", "stretches", "text"]
    assert result["sources"][0]["text"] == NOTE.strip()
    assert run(*command).stdout == result["text"] + "\n"
    assert json.loads(run(*command, "--json", "--no-recall", "--no-knn", "--no-state").stdout)["sources"] == []
    assert run(*command, "--knn-weight", 1).exit_code == 2
    assert files_of(store) == before


def test_a_chat_remembers_resumes_and_is_named_when_its_source_is_forgotten(run, store):
    command = "chat", store, "-c", "talk", "--max-new-tokens", 2, "--json"
    done = run(
        *command, input="/remember The goat is called Pim.\r\n\n/oops\nWhat is the goat called?\n/quit\nUnsaid.\n"
    )
    added, reply = map(json.loads, done.stdout.splitlines())
    assert [source["document"] for source in reply["sources"]] == [added["id"]]
    assert "There is no /oops" in done.stderr
    assert run(*command, input="Thanks.").exit_code == 0
    assert [document["id"] for document in json.loads(run("list", store, "--json").stdout)][1:] == [added["id"], "talk"]
    assert "conversation talk" in run("forget", store, added["id"]).stderr
    assert run("forget", store, "talk").stdout == "forgot talk\n"


def test_eval_prints_tables_or_json_and_writes_over_nothing_but_a_report(run, tiny_folder):
    Path("q.json").write_text(json.dumps({"document": NOTE, "question": "When does it close?", "answers": ["noon"]}))
    command = "eval", "qa", "q.json", "-m", tiny_folder, "--methods", "memory,bm25", "--max-new-tokens", 1
    report = json.loads(run(*command, "--json", "-o", "r.json", "-o", "r.html").stdout)
    assert report == json.loads(Path("r.json").read_text())
    assert [figures["evidence_recall"] for figures in report["methods"].values()] == [100, 100]
    assert re.search(r"^bm25 +1 .* 100\.0$", run(*command, "-o", "r.json", "-o", "r.html").stdout, re.MULTILINE)
    for wrong in ("-o", "q.json"), ("-o", "missing/r.html"), ("-o", "r.txt"):
        assert run(*command, *wrong).exit_code == 2
    assert "no method 'bm52'" in run(*command, "--methods", "bm52").stderr
    assert "needs --paper" in run("eval", "ppl", "q.json", "--stride", 8).stderr
