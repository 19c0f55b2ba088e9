"""Runs the examples in the README and the manual."""

import json
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import SMALL
from test_server import serving

from retro_mem import Memory

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A later option overrules an earlier one, so these shrink each command's job and leave its words as they are.
QUICKLY = {
    "eval qa": "--join 1k --max-new-tokens 1 --methods memory,bm25",
    "eval needle": "--lengths 1k --samples 1 --tasks passkey --max-new-tokens 1",
    "eval ppl book.txt": "--tokens 300 --methods window,knn",
    "eval ppl test.txt": "--context 256 --stride 128",
    "eval mqar": "--lengths 128 --queries 8",
    "train": "--steps 2 --batch-size 2 --width 16 --layers 1",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name)


@pages_with("python")
def test_the_python_examples_run_with_a_real_model(page, tmp_path, monkeypatch, model, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("retro_mem.memory.DEFAULT_MODEL", SMALL)
    monkeypatch.setattr(Memory, "warm_up", lambda _: None)  # fitting the state takes a minute
    code = "\n".join(blocks(page, "python"))
    with ExitStack() as stack:
        if "OpenAI" in code:
            port = stack.enter_context(serving(stack.enter_context(Memory("served.mem", model))))
            code = code.replace(":8000", f":{port}")
        exec(compile(code, page.name, "exec"), {})
    assert bool(capsys.readouterr().out) == ("print(" in code)


@pages_with("console")
def test_the_commands_run(page, run, tiny_folder, prose):
    Path("notes").mkdir()
    for name in "book.txt", "handbook.txt", "python.txt", "test.txt", "train.txt", "notes/a.md":
        Path(name).write_text(prose[: 9000 if name == "book.txt" else 2000], encoding="utf-8")
    questions = [{"question": "What raises?", "answers": [{"text": prose[:9], "answer_start": 0}]}]
    squad = {"data": [{"title": "T", "paragraphs": [{"context": prose[:6000], "qas": questions}]}]}
    Path("xquad.en.json").write_text(json.dumps(squad))
    for line in re.findall(r"^(?:\$ )?retro-mem (.*)", "".join(blocks(page, "console")), re.MULTILINE):
        smaller = next((options for start, options in QUICKLY.items() if line.startswith(start)), "")
        model = ["-m", tiny_folder] if re.match("add|eval (?!mqar)", line) else []
        result = run(*shlex.split(f"{line} {smaller}", comments=True), *model)
        assert (result.exit_code, bool(result.stdout) or "--dry-run" in line) == (0, True), (line, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file
