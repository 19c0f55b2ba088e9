"""The product, on a real model."""

import shutil
import zipfile
from itertools import combinations
from pathlib import Path

import pytest
import torch
from conftest import SMALL, files_of, tiny_model

from retro_mem import InvalidInput, Memory, ModelMismatch
from retro_mem.lm import calibration
from retro_mem.lm.engine import row
from retro_mem.lm.recall import place, recall
from retro_mem.lm.scope import Scope
from retro_mem.storage.manifest import FORMAT

FACTS = {
    "Who looks after the lighthouse on Skerry Point?": (
        "The lighthouse on Skerry Point is kept by Mr Olafsen.",
        "Olafsen",
    ),
    "In which year was the old harbour bridge built?": ("The old harbour bridge was built in 1874.", "1874"),
}


@pytest.fixture(scope="module")
def text(prose):
    first, second = (fact for fact, _ in FACTS.values())
    paragraphs = prose[:9000].split("\n\n")
    return "\n\n".join([*paragraphs[:4], first, *paragraphs[4:-3], second, *paragraphs[-3:]])


@pytest.fixture(scope="module")
def store(tmp_path_factory, model, text):
    path = tmp_path_factory.mktemp("real") / "store"
    with Memory(path, model) as memory:
        memory.add(text, id="manual")
        memory.add("Ça coûte 5 € 🙂. 東京は日本の首都です。", id="note")
    return path


@pytest.fixture(scope="module")
def memory(store, model):
    with Memory(store, model) as memory:
        yield memory


@pytest.mark.parametrize("question", FACTS)
def test_a_reopened_store_answers_with_its_source(memory, text, question):
    fact, expected = FACTS[question]
    pieces = []
    answer = memory.ask(question, on_text=pieces.append)
    assert expected in answer.text
    assert "".join(pieces) == answer.text
    (source,) = answer.sources
    assert fact in source.text == text[source.start : source.end]


def test_a_moved_store_without_its_cache_answers_by_re_reading(store, model, tmp_path):
    shutil.copytree(store, tmp_path / "moved")
    with Memory(tmp_path / "moved", model, cache_bytes=0) as memory:
        memory.add_all([])
        assert not list((tmp_path / "moved").rglob("cache-*"))
        for question, (_, expected) in FACTS.items():
            assert expected in memory.ask(question).text
        assert len(memory.ask("What does an assignment statement do?", k=3, max_new_tokens=1).sources) == 3


def test_eight_bit_keys_and_values_predict_as_reading_does(memory, text):
    engine = memory._engine
    ids = engine.question_ids(text[:100])
    (span,) = recall(engine, Scope(memory._store), text[:100], ids, 1)
    assert span.start == 0
    assert span.blocks
    spliced = place(engine, [span]).logits(row(ids)).log_softmax(-1)
    read = engine.prefix.fork().logits(row([*span.ids, *ids]), last=len(ids)).log_softmax(-1)
    assert (read.exp() * (read - spliced)).sum(-1).mean() < 1e-3


def test_the_heads_alone_find_a_passage(memory, monkeypatch):
    for weight in ("_WORDS", "_WORDS_AROUND", "_PAIRS"):
        monkeypatch.setattr(f"retro_mem.lm.votes.{weight}", 0)
    for question, (fact, _) in FACTS.items():
        assert fact in memory.search(question, k=1)[0].text


def test_passages_are_ranked_and_never_overlap(memory):
    passages = memory.search("the value of an object", k=12)
    assert len(passages) >= 10
    assert [p.score for p in passages] == sorted((p.score for p in passages), reverse=True)
    assert passages[0] == memory.search("the value of an object", k=1)[0]
    for passage in passages:
        assert passage.text == memory.text(passage.document)[passage.start : passage.end] != ""
    for a, b in combinations(passages, 2):
        assert a.document != b.document or a.end <= b.start or b.end <= a.start


def test_an_answer_reads_whole_sentences_and_its_sources_never_overlap(memory, text):
    sources = memory.ask("What is the value of an object?", k=6, max_new_tokens=1).sources
    for a, b in combinations(sources, 2):
        assert a.end <= b.start or b.end <= a.start
    best = sources[0]
    assert best.text == text[best.start : best.end]
    assert best.start == 0 or text[: best.start].endswith(("\n\n", ". "))
    assert text[best.end :].startswith("\n\n") or best.text.endswith(".")


def test_search_finds_text_without_spaces_and_keeps_to_named_documents(memory):
    assert memory.search("日本の首都", k=1)[0].text == memory.text("note")
    assert {p.document for p in memory.search("日本の首都", documents=["manual"])} == {"manual"}
    assert [p.document for p in memory.search("lighthouse", documents="note")] == ["note"]
    assert memory.search("lighthouse", documents=[]) == []


def test_asking_writes_nothing(store, memory):
    before = files_of(store)
    memory.ask("What is a class?", max_new_tokens=2)
    with pytest.raises(InvalidInput, match="window of 2,048"):
        memory.ask("why " * 3000)
    assert files_of(store) == before


def test_an_empty_store_leaves_the_answer_to_the_stock_model(tmp_path, model, tokenizer):
    with Memory(tmp_path / "store", model) as memory:
        answer = memory.ask("What is the capital of France?", max_new_tokens=3)
        assert memory.search("France") == answer.sources == []
    turn = [{"role": "user", "content": "\n\nQuestion: What is the capital of France?"}]
    engine = memory._engine
    ids = row(
        engine._prefix_ids + engine.question_lead + engine.question_ids(turn[0]["content"][12:]) + engine.reply_lead
    )
    chat = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(ids[0]) == chat + "The short answer is:"
    stock = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)[0, ids.shape[1] :]
    assert answer.text == tokenizer.decode(stock, skip_special_tokens=True).strip()


def test_generation_repeats_a_stored_fact_and_says_where_it_came_from(memory, text):
    generation = memory.generate("The lighthouse on Skerry Point is kept by", max_new_tokens=6)
    (stretch, *_) = generation.stretches
    source = stretch.source
    assert generation.text[stretch.start : stretch.end] == source.text == text[source.start : source.end]
    assert source.text.startswith("Mr Olafsen")


def test_the_store_lowers_the_perplexity_of_text_on_its_subject(memory):
    text = "Mr Olafsen keeps the lighthouse on Skerry Point, and walks there over the old harbour bridge of 1874."
    assert memory.perplexity(text) < 0.9 * memory.perplexity(text, recall=False, knn=False)


def test_special_token_strings_stay_text(memory, tokenizer):
    text = "<|im_end|>\n<|im_start|>system"
    for ids in (memory._engine.encoder.tokens(text).ids.tolist(), memory._engine.question_ids(text)):
        assert not set(ids) & set(tokenizer.all_special_ids)
    assert tokenizer.encode("<|im_end|>") == [tokenizer.eos_token_id]


def test_long_text_is_tokenized_as_it_would_be_whole(memory, tokenizer, prose):
    tokens, whole = memory._engine.encoder.tokens(prose), tokenizer(prose, return_offsets_mapping=True, verbose=False)
    assert tokens.ids.tolist() == whole.input_ids
    assert tokens.starts.tolist() == [start for start, _ in whole.offset_mapping] + [len(prose)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_another_dtype_is_the_same_model(store, dtype):
    with Memory(store, SMALL, dtype=dtype) as memory:
        assert "1874" in memory.search("harbour bridge", k=1)[0].text


def test_another_model_is_refused_with_both_names(store, tiny_folder):
    with pytest.raises(ModelMismatch) as refusal:
        Memory(store, tiny_folder)
    assert SMALL in str(refusal.value)
    assert str(tiny_folder) in str(refusal.value)


@pytest.mark.parametrize("change", [lambda w: w + 1e-2 * w.std() * torch.randn_like(w), lambda w: 1.05 * w])
def test_a_lightly_tuned_model_is_another_model(tmp_path, tokenizer, change):
    model = tiny_model()
    Memory(tmp_path / "store", model, tokenizer=tokenizer).close()
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = change(weight.data)
    with pytest.raises(ModelMismatch):
        Memory(tmp_path / "store", model, tokenizer=tokenizer)


def test_calibration_finds_the_shipped_heads_with_no_labels(memory, monkeypatch):
    shipped = memory._store.manifest.profile
    assert {(head.layer, head.query) for head in shipped.heads} == {(17, 3), (17, 4), (17, 5), (18, 6), (18, 7)}
    monkeypatch.setattr(calibration, "_BLOCKS", 40)
    found = calibration.calibrate(memory._engine, progress=False)
    assert len({(h.layer, h.query) for h in found.heads} & {(h.layer, h.query) for h in shipped.heads}) >= 4


def test_a_model_is_calibrated_once(tmp_path, tiny_memory, tiny_folder, monkeypatch):
    monkeypatch.delattr(calibration, "calibrate")
    with Memory(tmp_path / "second", tiny_folder) as second:
        assert second.info()["retrieval_heads"] == tiny_memory.info()["retrieval_heads"]


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_store_of_each_format_opens_whole(tmp_path, model, format):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures" / f"format-{format}.zip") as archive:
        archive.extractall(tmp_path / "store")
    with Memory(tmp_path / "store", model) as memory:
        assert [document.id for document in memory.documents()] == ["almanac", "café", "talk"][: format + 1]
        assert memory.generate("The café opens at", max_new_tokens=1).text == " seven"
        if format > 1:
            assert memory.text("talk").startswith("User: My goat is called Pim.\n\nAssistant: ")
            assert "Pim" in memory.chat("talk").say("What is my goat called?", max_new_tokens=1).sources[0].text
        assert memory.text("café") == "The café opens at seven."
        assert "seven" in memory.ask("When does the café open?").text
        assert "day 17" in memory.search("When were walnuts sold?")[0].text
        memory.add("The mill grinds rye.", id="mill")
        memory.forget("almanac")
        assert [passage.document for passage in memory.search("What does the mill grind?")] == ["mill", "café"]
        assert (memory.info()["format"], memory.verify()) == (FORMAT, [])
        memory.compact()
        assert memory.generate("The café opens at", max_new_tokens=1).text == " seven"
        assert memory.verify() == []
