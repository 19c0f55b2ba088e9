"""Folders, formats and tables."""

import gzip
import json
import operator
import os
import random
import shutil
import subprocess
import unicodedata
from itertools import takewhile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from conftest import files_of, keys_of, texts_of

from retro_mem import Document, InvalidInput, read_dataset, read_file
from retro_mem.corpus import changes
from retro_mem.corpus.pages import page_text
from retro_mem.corpus.sources import Sources
from retro_mem.corpus.walking import files_in

ROWS = [{"id": "a", "text": "The café opens, at seven."}, {"id": "b", "text": 'It "closes"\nat noon.'}]
CSV = 'id,text\na,"The café opens, at seven."\nb,"It ""closes""\nat noon."\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def statuses(results, folder):
    return {added.id.removeprefix(f"{folder}/"): added.status for added in results}


def pdf(*lines):
    stream = "BT /F 12 Tf 14 TL 50 700 Td " + " ".join(f"({line}) '" for line in lines) + " ET"
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources{font}>>",
        f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream",
    ]
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV),
        ("t.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.csv", unicodedata.normalize("NFD", CSV)),
        ("t.csv", '\n;\n ID ;Text\n\na;The café opens, at seven.\n;\nb;"It ""closes""\nat noon."'),
        ("t.csv", "sep=,\n" + CSV),
        ("t.tsv", 'id\ttext\na\tThe café opens, at seven.\nb\t"It ""closes""\nat noon."\n'),
        ("t.csv.gz", gzip.compress(CSV.encode())),
        ("t.jsonl", JSONL),
        ("t.jsonl.gz", gzip.compress(JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"))),
        ("t.json", json.dumps(ROWS, indent=1)),
        ("t.json", JSONL + '{"text": ""}'),
        ("t.jsonl", JSONL.replace('"text"', '"text": "", "content"', 1)),
        ("t.csv", CSV.replace(',"', ', "')),
        ("t.parquet", None),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("t.") else "",
)
def test_a_table_gives_the_same_documents_however_it_was_saved(tmp_path, name, content):
    if content is None:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    else:
        write(tmp_path, {name: content})
    assert list(Sources(tmp_path / name)) == [Document(row["text"], f"{tmp_path / name}#{row['id']}") for row in ROWS]


def test_rows_with_no_text_column_or_with_one_id_lose_nothing(tmp_path):
    write(tmp_path, {"stock.csv": "id,Item,Count,count\n1,nails,40,41\n1,rope,,\n", "settings.json": '{"text": "x"}'})
    documents = list(Sources(tmp_path))
    assert [document.text for document in documents] == [
        '{"text": "x"}',
        "id: 1\nitem: nails\ncount: 40\ncount 4: 41",
        "id: 1\nitem: rope",
    ]
    assert len({document.id for document in documents}) == 3
    assert [document.text for document in Sources(tmp_path / "stock.csv", column="ITEM")] == ["nails", "rope"]
    with pytest.raises(InvalidInput, match="the columns are id, item"):
        list(Sources(tmp_path / "stock.csv", column="name"))


def test_pages_and_pdfs_give_what_a_reader_sees(tmp_path):
    page = "<html><head><style>p{}</style><script>no()</script></head><h1>Tides</h1><p>Caf&eacute; &lt;b&gt;<p>Noon."
    write(
        tmp_path,
        {"a.html": page, "b.pdf": pdf("High tide is at six.", "Low at noon."), "c.md.gz": gzip.compress(b"# T")},
    )
    assert read_file(tmp_path / "a.html").text == "Tides\n\nCafé <b>\n\nNoon."
    deep = "<font>a" * 2000 + "</html><table><tr><td>b <i>c</i>d<td>e<tr><td>f</table><pre>g\n  h</pre>i<br>j"
    assert page_text(deep) == "a" * 2000 + "\n\nb cd | e\nf\n\ng\n  h\n\ni\nj"
    assert read_file(tmp_path / "b.pdf").text == "High tide is at six.\nLow at noon."
    assert read_file(tmp_path / "c.md.gz").text == "# T"


def test_hidden_and_ignored_files_links_and_stores_stay_out(tmp_path, reopen):
    kept = ["a.md", "logs/keep.log", "src/main.py", "src/wanted.tmp"]
    left = [".env", ".git/config", "x.tmp", "build/out.txt", "logs/a.log", "src/local.txt", "src/excluded.txt"]
    rules = {".gitignore": "*.tmp\r\nbuild/\nlogs/*\n!logs/keep.log\n!\n", "src/.gitignore": "/local.txt\n!wanted.tmp"}
    root = write(tmp_path / "repo", dict.fromkeys(kept + left, "Text.") | rules | {".git/info/exclude": "excluded.*"})
    (root / "link.txt").symlink_to(write(tmp_path, {"secret.txt": "Secret."}) / "secret.txt")
    (root / "loop").symlink_to(root)
    os.mkfifo(root / "pipe")
    with reopen(root / "notes.mem") as memory:
        assert statuses(memory.add_paths(root), root) == dict.fromkeys(kept, "added")
        assert statuses(memory.add_paths(f"{root}/**/*.*"), root) == dict.fromkeys(kept, "unchanged")
        assert list(statuses(memory.add_paths(root / "src"), root)) == kept[2:]
        assert statuses(memory.add_paths([root / "build", root / ".env"]), root) == {
            "build/out.txt": "added",
            ".env": "added",
        }
        assert "forgotten" not in statuses(memory.add_paths(root), root).values()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_random_rules_ignore_what_git_does(tmp_path):
    chooser, folders = random.Random(0), ["", "data/", "data/deep/", "s/", "s/data/", "s/certs/"]
    names = [folder + name for folder in folders for name in ("a.md", "k.pem", "b c.txt", "#x")]
    rules = [
        "*",
        "*/",
        "*.md",
        "*.pem",
        "data",
        "data/",
        "/data",
        "data/*",
        "data/**",
        "**/deep",
        "s/**/a.md",
        "certs/",
    ]
    rules += ["[a-b]*", "?.pem", "b\\ c.txt  ", "\\#x", "#x", "/*.md", "deep/*.md", "s/*/"]
    root = write(tmp_path / "repo", dict.fromkeys(names, "Text."))
    subprocess.run(["git", "init", "-q", root], check=True)
    subprocess.run(["git", "-C", root, "config", "core.excludesFile", tmp_path / "global"], check=True)
    for _ in range(80):
        for file in tmp_path / "global", root / ".gitignore", root / "s" / ".gitignore":
            file.write_text("\n".join(chooser.choice(["", "!"]) + rule for rule in chooser.sample(rules, 3)))
        listed = subprocess.check_output(["git", "-C", root, "ls-files", "-o", "--exclude-standard"], text=True)
        assert set(files_in(root, print)) == {root / name for name in listed.splitlines() if name in names}


def test_a_file_that_is_ignored_later_is_forgotten(tmp_path, tiny_memory):
    root = write(tmp_path / "notes", {"a.txt": "One.", "key.pem": "Secret."})
    tiny_memory.add_paths(root)
    write(root, {".gitignore": "*.pem"})
    assert statuses(tiny_memory.add_paths(root), root) == {"a.txt": "unchanged", "key.pem": "forgotten"}


def test_what_cannot_be_read_is_listed_and_the_rest_goes_in(run, tiny_folder):
    bad = {
        "latin.txt": ("café".encode("cp1252"), "--encoding"),
        "latin.csv": (CSV.encode("cp1252"), "--encoding"),
        "photo.png": (b"PNG\0\0", "NUL bytes"),
        "cut.txt.gz": (gzip.compress(os.urandom(999).hex().encode())[:200], "Cannot read"),
        "scan.pdf": (pdf(), "OCR"),
        "fake.pdf": (b"Text.", "as a PDF"),
        "titled.csv": (b"Stock report\n" + CSV.encode(), "must be the header"),
        "padded.csv": (b"Stock report,\n" + CSV.encode(), "must be the header"),
        "cut.json": (b'[{"text": "One."}, {"te', "not valid JSON"),
        "raw.tsv": (b'id\ttext\n1\t"Open\n2\tclosed"\n', "runs on"),
        "rows.jsonl": (b'\n{"text": \n', "line 2"),
        "open.csv": (b'text\n"Never closed\nmore\n', "not valid CSV"),
    }
    write(Path("notes"), {name: content for name, (content, _) in bad.items()} | {"good.txt": "Fine.", "empty.py": ""})
    result = run("add", "s.mem", "notes", "-m", tiny_folder, "--json")
    assert result.exit_code == 1
    assert [Path(one["id"]).name for one in json.loads(result.stdout) if one["status"] != "failed"] == ["good.txt"]
    for name, (_, cause) in bad.items():
        assert any(name in line and cause in line for line in result.stderr.splitlines()), name
    assert "good.txt" in run("list", "s.mem").stdout


def test_adding_a_folder_again_follows_edits_renames_and_removals(tmp_path, tiny_memory, tokens_read):
    files = {"same.txt": "Same.", "edit.txt": "Old.", "move.txt": "The goat is Pim.", "gone.txt": "Gone.", "t.csv": CSV}
    root = write(tmp_path / "notes", files | {"emptied.txt": "Soon empty.", "broken.txt": "Still good."})
    tiny_memory.add_paths([root, write(tmp_path / "notes-2", {"other.txt": "Elsewhere."})])
    tiny_memory.add("Not a file.", id=f"{root}/virtual.txt")
    tiny_memory.chat(documents=[f"{root}/move.txt"]).say("Who is the goat?", max_new_tokens=1)
    write(
        root,
        {
            "edit.txt": "New.",
            "sub/new.txt": "Fresh.",
            "emptied.txt": "",
            "broken.txt": b"\xff",
            "t.csv": CSV.split("b,")[0],
        },
    )
    (root / "move.txt").rename(root / "sub" / "moved.txt")
    (root / "gone.txt").unlink()
    shutil.rmtree(tmp_path / "notes-2")
    expected = {
        **dict.fromkeys(["same.txt", "t.csv#a"], "unchanged"),
        **dict.fromkeys(["gone.txt", "emptied.txt", "t.csv#b"], "forgotten"),
        "edit.txt": "replaced",
        "sub/new.txt": "added",
        "sub/moved.txt": "renamed",
        "broken.txt": "failed",
    }
    before = files_of(tiny_memory._store.path)
    assert statuses(tiny_memory.add_paths(root, dry_run=True), root) == expected
    assert files_of(tiny_memory._store.path) == before
    tokens_read.clear()
    assert statuses(tiny_memory.add_paths(root), root) == expected
    assert sum(tokens_read) == 4
    held = texts_of(tiny_memory)
    assert {"Still good.", "Elsewhere.", "Not a file."} < set(held.values())
    assert tiny_memory.search("goat Pim", k=1)[0].document == f"{root}/sub/moved.txt"
    assert (len(held), tiny_memory.verify()) == (9, [])
    assert tiny_memory.forget(f"{root}/sub/moved.txt") == ["chat"]


def test_a_folder_that_is_missing_unreadable_or_bare_forgets_nothing(tmp_path, tiny_memory, monkeypatch):
    root = write(tmp_path / "notes", {"a.txt": "One.", "sub/b.txt": "Two."})
    tiny_memory.add_paths(root)

    def denied(call, place):
        def refuse(path, *args, **options):
            if Path(path).is_relative_to(place) and (call.__name__ == "scandir" or Path(path) != place):
                raise PermissionError(13, "Permission denied", path)
            return call(path, *args, **options)

        return refuse

    with monkeypatch.context() as patch:
        for name in ("scandir", "lstat"):
            patch.setattr(os, name, denied(getattr(os, name), root / "sub"))
        assert statuses(tiny_memory.add_paths(root), root) == {"a.txt": "unchanged", "sub": "failed"}
        with pytest.raises(InvalidInput, match="Permission denied"):
            tiny_memory.add_paths(root / "sub")
    shutil.rmtree(root)
    with pytest.raises(InvalidInput, match="Cannot read"):
        tiny_memory.add_paths(root)
    root.mkdir()
    assert tiny_memory.add_paths(root) == []
    assert len(tiny_memory.documents()) == 2


def test_a_dry_run_makes_no_store(run):
    write(Path("notes"), {"a.txt": "One."})
    assert run("add", "s.mem", "notes", "--dry-run").stdout == f"would add {Path('notes/a.txt').resolve()}\n"
    assert os.listdir() == ["notes"]


def test_an_edit_is_read_from_the_last_block_before_it(tmp_path, tiny_memory, reopen, prose, tokens_read):
    chooser, text, encoder = random.Random(0), prose[:45_000], tiny_memory._engine.encoder
    tiny_memory.add(text, "doc")
    cut = int(encoder.tokens(text).starts[8192])
    for edited in (text + " zebra", text[:cut], text[:30_000] + " okapi " + text[30_000:], text[:99], text[:300], text):
        old, old_keys, new = (
            encoder.tokens(tiny_memory.text("doc")).ids,
            keys_of(tiny_memory, "doc"),
            encoder.tokens(edited).ids,
        )
        same = len(list(takewhile(bool, map(operator.eq, old[:-1], new)))) // 64 * 64
        tokens_read.clear()
        tiny_memory.add(edited, "doc")
        assert sum(tokens_read) == len(new) - same
        keys = keys_of(tiny_memory, "doc")
        assert np.array_equal(keys[: same - 1][:same], old_keys[: same - 1][:same])
        with reopen(tmp_path / str(chooser.random())) as fresh:
            fresh.add(edited, "doc")
            later = -(-same // 4096) * 4096
            assert np.array_equal(keys[later:], keys_of(fresh, "doc")[later:])
            first_layers = [first_layer(memory, len(new)) for memory in (tiny_memory, fresh)]
            np.testing.assert_allclose(*first_layers, atol=0.05)
        assert (tiny_memory.text("doc"), tiny_memory.verify()) == (edited, [])


def first_layer(memory, tokens):
    """Its cached keys and values, which depend on each token alone."""
    from retro_mem.lm.passages import Span

    def read(store):
        record, channels = store.contents.by_id("doc"), memory._store.manifest.model.channels
        span, out = Span(store.open(record), 0, tokens, 0), np.empty((tokens, channels), np.float32)
        span.map_cache(lambda position: store.contents.is_cached(record, position), channels)
        span.decode(out)
        return out[:, :32]

    return memory._store.read(read)


def test_short_documents_share_passes_and_commits_and_get_the_keys_that_they_would_alone(
    tmp_path, tiny_memory, reopen, prose, tokens_read
):
    documents = [Document(f"{prose[n * 50 :][: 30 + n % 70]} <|im_end|>", str(n)) for n in range(300)]
    results = tiny_memory.add_all(documents)
    assert (
        [added.id for added in results]
        == [document.id for document in tiny_memory.documents()]
        == [d.id for d in documents]
    )
    assert len(tokens_read) < 40 and tiny_memory._store.generation() < 6
    with reopen(tmp_path / "alone") as alone:
        for document in documents[::43]:
            alone.add_all([document])
            np.testing.assert_allclose(keys_of(tiny_memory, document.id), keys_of(alone, document.id), atol=1e-3)


def test_a_data_set_is_streamed_in_rounds(tmp_path, run, tiny_memory, monkeypatch):
    rows = [{"text": f"Row {n}." if n % 3 else " "} for n in range(30)]
    folder = write(tmp_path / "set", {"train.jsonl": "\n".join(map(json.dumps, rows))})
    monkeypatch.setattr(changes, "_ROUND_DOCUMENTS", 8)
    held = []
    tiny_memory.add_all(held.append(len(tiny_memory.documents())) or one for one in read_dataset(str(folder), limit=17))
    assert held == [0] * 8 + [8] * 8 + [16]
    lines = run("add", tiny_memory._store.path, "--dataset", folder).stdout.splitlines()
    assert [line.split()[0] for line in lines].count("added") == 3
    assert list(texts_of(tiny_memory).values()) == [row["text"] for row in rows if row["text"].strip()]
