import json
import math
import random
import re
import unicodedata
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pandas
import pytest
import torch
from conftest import files_of, tiny_model

from retro_mem import InvalidInput, Memory
from retro_mem.evaluation import Evaluator, asking, knn_lm
from retro_mem.evaluation.babi import babi_subjects, read_stories
from retro_mem.evaluation.formats import read_contexts
from retro_mem.evaluation.haystack import Filler
from retro_mem.evaluation.joining import pick, subjects_of
from retro_mem.evaluation.metrics import interval, score
from retro_mem.evaluation.needles import TASKS, needle_subjects
from retro_mem.evaluation.questions import Context, Question
from retro_mem.evaluation.rag import CHUNK_TOKENS, chunks_of
from retro_mem.lm.tokens import Encoder
from retro_mem.storage.scratch import cache_folder

CAFE = "The café opens at seven; it shuts at noon.\n\nIts owner, Zoë, bakes rye bread."
BRIDGE = "The harbour bridge was built in 1874 by the engineer Marta Lindqvist."
ROWS = [
    {"document": CAFE, "question": "What does Zoë bake?", "answers": "rye bread", "evidence": "bakes rye bread"},
    {"document": BRIDGE, "question": "When was the bridge built?", "answers": "1874", "evidence": "built in 1874"},
    {"document": CAFE, "question": "When does the café open?", "answers": "seven", "evidence": "opens at seven"},
]
BABI = """1 Mary went to the garden.
2 John got the milk.
3 John moved to the office.
4 Where is the milk? \toffice\t2 3
5 John went to the kitchen.
6 Where is the milk? \tkitchen\t2 5
"""
PLAIN = "memory,none,truncate,full,bm25,gold"


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def contexts(path, document=None):
    return [(c.text, c.questions) for c in read_contexts(path, "utf-8", document)]


def quoted(text, ranges):
    return [text[start:end] for start, end in ranges]


@pytest.fixture(scope="module")
def encoder(tokenizer):
    return Encoder(tokenizer)


@pytest.fixture
def evaluator(tiny_folder):
    return Evaluator(tiny_folder, dtype="float32")


@pytest.fixture
def questions(tmp_path):
    return jsonl(tmp_path / "questions.jsonl", ROWS)


@pytest.mark.parametrize(
    ("prediction", "question", "exact", "f1", "rouge"),
    [
        ("The  Eiffel tower!", Question("", ("eiffel Tower",)), 1, 1, 1),
        ("tower of Eiffel", Question("", ("Paris", "Eiffel tower")), 0, 0.8, 0.4),
        ("", Question("", ("",)), 1, 1, 1),
        ("Paris", Question("", ("",)), 0, 0, 0),
        ("北京市。", Question("", ("北京",)), 0, 0.8, 0.8),
        ("\nParis\nLondon", Question("", ("Paris",), scoring="first line"), 1, 1, 1),
        ("(B) Both", Question("", ("B",), scoring="choice"), 1, 1, 1),
        ("(B) A large dog", Question("", ("B",), scoring="choice"), 1, 1, 1),
        ("A large dog", Question("", ("A",), scoring="choice"), 0, 0, 0),
        ("308分", Question("多少分", ("308",)), 0, 2 / 3, 2 / 3),
        ("Both", Question("", ("B",), scoring="choice"), 0, 0, 0),
        ("C and A", Question("", ("AC",), scoring="choice"), 1, 1, 1),
        ("Room 11 has 42.", Question("What has room 11?", ("42",), scoring="value", values=r"\d+"), 1, 1, 1),
        ("42 or 43", Question("", ("42",), scoring="value", values=r"\d+"), 0, 0, 0),
    ],
)
def test_answers_are_scored_as_their_benchmark_does(prediction, question, exact, f1, rouge):
    assert score(prediction, question) == pytest.approx({"exact_match": exact, "f1": f1, "rouge_l": rouge})


def test_the_bootstrap_interval_agrees_with_the_normal_one():
    values = np.random.default_rng(0).normal(5, 2, 400)
    half = 1.96 * values.std() / 20
    assert interval(values, range(400)) == pytest.approx((values.mean() - half, values.mean() + half), abs=half / 5)
    assert interval([*values, *values], [*range(400)] * 2) == pytest.approx(interval(values, range(400)))


@pytest.mark.parametrize("form", ["csv", "excel", "tsv", "json", "parquet"])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, questions, form):
    table, path = pandas.DataFrame(ROWS), tmp_path / f"q.{'csv' if form == 'excel' else form}"
    if form == "excel":
        text = table.rename(columns=str.title).to_csv(sep=";", index=False) + ";;;\n\n"
        path.write_text(unicodedata.normalize("NFD", text), encoding="utf-8-sig", newline="\r\n")
    elif form == "json":
        table.to_json(path, orient="records", indent=2)
    elif form == "parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, sep="," if form == "csv" else "\t", index=False)
    assert contexts(path) == contexts(questions)
    (text, (first, _)), _ = contexts(path)
    assert quoted(text, first.evidence + first.gold) == ["bakes rye bread", "Its owner, Zoë, bakes rye bread."]


def test_each_benchmarks_layout_is_read(tmp_path):
    answers = [{"text": "seven", "answer_start": 20}]
    paragraph = {"context": "At seven? No: it is seven now.", "qas": [{"question": "When?", "answers": answers}]}
    ((_, (squad,)),) = contexts(jsonl(tmp_path / "s.json", [{"data": [{"title": "T", "paragraphs": [paragraph]}]}]))
    assert squad.evidence == ((20, 25),)

    row = {"input": "When?", "context": CAFE, "answers": ["seven", "7"], "dataset": "triviaqa_e", "all_classes": None}
    ((_, (longbench,)),) = contexts(jsonl(tmp_path / "l.jsonl", [row]))
    assert (longbench.answers, longbench.scoring, longbench.gold) == (("seven", "7"), "first line", ())

    row = {"input": CAFE, "instructions": ["One?", "Two?"], "outputs": ["A", "B"], "evaluation": "exam"}
    ((text, exam),) = contexts(jsonl(tmp_path / "e.jsonl", [row]))
    assert (text, [(q.answers, q.scoring) for q in exam]) == (CAFE, [(("A",), "choice"), (("B",), "choice")])

    for name, table in (
        ("story", "section,text\n1,One.\n2,Two."),
        ("questions", 'cor_section,question,answer1\n"1,2",Q,A'),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"tale-{name}.csv").write_text(table)
    ((text, (tale,)),) = contexts(tmp_path)
    assert quoted(text, tale.gold) == ["One.", "Two."]
    assert contexts(tmp_path / "story" / "tale-story.csv") == contexts(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("q.csv", b"text,question,answers\na,b,c", "'document' is missing: the columns are text"),
        ("q.csv", b"document,question,answers\na,b,c\na,b,", "row 3 .* 'answers' is blank"),
        ("q.csv", b"document,question,answers\na,b,c,d", "not valid CSV"),
        ("q.csv", b"document,question,answers,evidence\na,b,c,d", "evidence 'd' is not in the document"),
        ("q.csv", b"document,question,answers\ncaf\xe9,b,c", "--encoding"),
        ("q.csv", b"document,question,answers", "no questions"),
        ("q.jsonl", b'{"document": "a"', "not valid JSONL"),
        ("q.json", b'{"data": [{"paragraphs": [{}]}]}', "missing or has the wrong shape"),
        ("q.csv", b"document,question,answers\na,b,[]", "wrong shape"),
        ("q.csv", b"document,question,answers\nbook.txt,b,c", "looks like a file's name"),
        ("q.jsonl", b'{"context": "a", "input": "", "answers": ["b"], "dataset": "lcc"}', "lcc is not scored by F1"),
        ("q.parquet", b"no", "not valid PARQUET"),
        ("q.xlsx", b"PK", "not a table"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_before_a_model_is_loaded(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        Evaluator(model=42).qa(tmp_path / name)


@pytest.mark.parametrize("seed", range(5))
def test_joining_asks_each_question_once_in_a_text_of_the_length_with_its_evidence_in_place(seed):
    generator, given = random.Random(seed), []
    for number in range(30):
        before, mark = "x " * generator.randrange(40), f"mark{number}"
        question = Question(mark, (mark,), ((len(before), len(before) + len(mark)),))
        given.append(Context(mark, before + mark, [question], str(number // 3)))
    subjects = subjects_of(given, [length := generator.randrange(20, 200)], lambda text: len(text.split()))
    assert [q.text for subject in subjects for q in subject.questions] == [context.name for context in given]
    for subject in subjects:
        assert len(subject.text.split()) >= length
        assert all(quoted(subject.text, q.evidence) == [q.text] for q in subject.questions)
    first, second, few, more = (
        {q.text for c in pick(given, half, None, most, seed) for q in c.questions}
        for half, most in [(1, None), (2, None), (2, 4), (2, 9)]
    )
    assert few < more < second and len(first | second) == len(first) + len(second) == 30


@pytest.mark.parametrize("shape", [str, lambda text: " ".join(text.split()), lambda text: re.sub(r"\W", "", text)])
def test_the_baselines_chunks_cover_the_text_within_the_budget(encoder, prose, shape):
    text = shape(prose[:20_000])
    starts = encoder.tokens(text).starts
    chunks = chunks_of(text, starts)
    assert "".join("".join(quoted(text, chunks)).split()) == "".join(text.split())
    assert max(np.diff(starts.searchsorted(chunks))) <= CHUNK_TOKENS + 1


@pytest.mark.parametrize("seed", range(3))
def test_one_haystack_grows_and_every_needle_lies_where_it_is_said_to(encoder, prose, seed):
    def count(text):
        return len(encoder.ids(text))

    stages = needle_subjects(Filler(prose[:30_000], encoder), count, list(TASKS), [4096, 8192, 65_536], 2, seed)
    assert all(later.parts[: len(stage.parts)] == stage.parts for stage, later in pairwise(stages))
    for stage in stages:
        assert count(stage.text) == pytest.approx(stage.length, rel=0.05)
        assert {q.task for q in stage.questions} == set(TASKS)
        for question in stage.questions:
            assert question.answers[0] in " ".join(quoted(stage.text, question.evidence))
            assert len(re.findall(rf"\b{question.answers[0]}\b", stage.text)) == 1
            if question.task == "overwritten":
                codes = re.findall(rf"door code{question.text[:-1].partition('code')[2]} is (\d+)", stage.text)
                assert len(codes) == 3 and codes[-1] == question.answers[0]


def test_babi_stories_keep_their_order_and_their_answers_when_they_share_a_haystack(tmp_path, encoder, prose):
    (tmp_path / "qa2_two_test.txt").write_text(BABI * 6)
    stories = read_stories(tmp_path, "babi2", "utf-8")
    subjects = list(
        babi_subjects(Filler(prose[:9000], encoder), lambda t: len(encoder.ids(t)), [stories], [1 << 20], 6, 0)
    )
    ((subject),) = subjects
    assert subject.length == 32_768 and len({q.text for q in subject.questions}) == 6
    for question in subject.questions:
        (holder,) = re.findall(rf"(\w+) got the {question.text.split()[-1][:-1]}\.", subject.text)
        assert re.findall(rf"{holder} \w+ to the (\w+)\.", subject.text)[-1] == question.answers[0]


def test_a_real_model_answers_as_ask_does_and_the_baselines_see_what_they_should(tmp_path, questions, model, prose):
    jsonl(questions, [*ROWS, {"document": prose[:1500], "question": "What is it?", "answers": "a statement"}])
    options = {"join": "1M", "max_new_tokens": 8, "truncate": 64, "methods": "memory,none,truncate,bm25,fused,gold"}
    report = Evaluator(model).qa(questions, **options)
    methods, own = report["methods"], [p for p in report["predictions"] if p["method"] == "memory"]
    assert methods["memory"]["f1"] > methods["none"]["f1"] + 20
    assert methods["none"]["f1_difference"] == pytest.approx(methods["none"]["f1"] - methods["memory"]["f1"], abs=0.02)
    assert [methods[name]["evidence_recall"] for name in ("none", "gold")] == [0, 100]
    assert methods["gold"]["questions"] == 3
    assert all(p["evidence_found"] for p in report["predictions"] if p["method"] == "fused" and "Zoë" in p["question"])
    assert methods["truncate"]["window_tokens"] - methods["none"]["window_tokens"] == pytest.approx(64)
    with Memory(tmp_path / "store", model) as memory:
        memory.add("\n\n".join([CAFE, BRIDGE, prose[:1500]]))
        assert [memory.ask(p["question"], max_new_tokens=8).text for p in own] == [p["prediction"] for p in own]


def test_no_question_changes_the_answer_to_another(tmp_path, evaluator, questions):
    def answers(path):
        report = evaluator.qa(path, methods=PLAIN, max_new_tokens=4)
        return {(p["method"], p["question"]): p["prediction"] for p in report["predictions"]}

    alone = answers(jsonl(tmp_path / "one.jsonl", ROWS[2:]))
    assert len(alone) == 6 and alone.items() < answers(questions).items()


def test_an_interrupted_run_goes_on_and_then_leaves_nothing(evaluator, questions, monkeypatch):
    written, write = [], asking.write_answers

    def counted(engine, opened, *rest):
        if len(written) == 2 and interrupts.pop():
            raise KeyboardInterrupt
        written.append(len(opened))
        return write(engine, opened, *rest)

    interrupts = [False, True]
    monkeypatch.setattr(asking, "write_answers", counted)
    with pytest.raises(KeyboardInterrupt):
        evaluator.qa(questions, methods="memory,bm25", max_new_tokens=2)
    (journal,) = cache_folder().glob("evaluations/*/*/bm25-*.jsonl")
    journal.write_text(journal.read_text() + '\n["cut sh')
    assert len(evaluator.qa(questions, methods="memory,bm25", max_new_tokens=2)["predictions"]) == sum(written) == 6
    assert not list(cache_folder().glob("evaluations/*"))


def test_a_kept_haystack_gives_a_shorter_run_nothing_from_further_on(tmp_path, tiny_folder):
    evaluator = Evaluator(tiny_folder, dtype="float32", folder=tmp_path / "kept")
    options = {"tasks": "passkey", "samples": 1, "methods": "memory"}
    report = evaluator.needle(lengths="1k,2k", max_new_tokens=1, **options)
    assert [(group["length"], group["methods"]["memory"]["evidence_recall"]) for group in report["groups"]] == [
        (1024, 100),
        (2048, 100),
    ]
    (store,) = tmp_path.glob("kept/*/*.mem")
    before = files_of(store)
    again = evaluator.needle(lengths="1k", max_new_tokens=2, **options | {"methods": "memory@3"})
    with Memory(store) as memory:
        assert max(s["end"] for p in again["predictions"] for s in p["sources"]) <= len(memory.text("0"))
    assert files_of(store) == before


def test_a_data_set_is_read_by_its_name(tmp_path, evaluator):
    (tmp_path / "set").mkdir()
    row = {"context": BRIDGE, "question": "When?", "answers": {"text": ["1874"], "answer_start": [32]}}
    jsonl(tmp_path / "set" / "validation.jsonl", [row])
    report = evaluator.qa(dataset=str(tmp_path / "set"), split="validation", methods="gold", max_new_tokens=1)
    assert report["predictions"][0]["evidence"] == [{"start": 32, "end": 36, "text": "1874"}]
    with pytest.raises(InvalidInput, match="validation"):
        evaluator.qa(dataset=str(tmp_path / "set"))


def test_a_documents_text_stays_text_in_the_page(tmp_path, evaluator):
    markup = '</dd><script>alert(1)</script><img src="x"> {{ 7 * 7 }}'
    row = {"title": markup, "dataset": markup, "document": markup, "question": markup, "answers": markup + " zzz"}
    evaluator.qa(jsonl(tmp_path / "q.jsonl", [row]), methods="memory", max_new_tokens=1).save(tmp_path / "page.html")
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "svg" in tags and not tags & {"script", "img", "link", "src", "href"}
    assert sum(markup in text for text in texts) >= 5


def test_perplexity_by_tier_agrees_with_the_stock_model_and_with_memory(tmp_path, tiny_folder, tokenizer, prose):
    (tmp_path / "text.txt").write_text(text := prose[:2400], encoding="utf-8")
    with Memory(tmp_path / "store", tiny_folder, dtype="float32", window=256) as memory:
        memory.add(prose[3000:4000])
        expected, before = memory.perplexity(text, state=False), files_of(tmp_path / "store")
    report = Evaluator(dtype="float32", window=256).perplexity(
        tmp_path / "text.txt", store=tmp_path / "store", methods="recall+knn,full"
    )
    ids = tokenizer(text, return_tensors="pt").input_ids
    loss, full = tiny_model()(ids, labels=ids).loss.item(), report["methods"]["full"]
    assert full["perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)
    assert math.log(full["word_perplexity"]) * report["settings"]["words"] == pytest.approx(
        loss * (ids.numel() - 1), 1e-3
    )
    assert report["methods"]["recall+knn"]["perplexity"] == pytest.approx(expected, rel=1e-3)
    assert "<polyline" in report.html() and files_of(tmp_path / "store") == before


@torch.inference_mode()
def test_the_papers_protocol_gives_what_a_plain_reading_of_it_does(tmp_path, evaluator, tokenizer, prose, monkeypatch):
    model, keys = tiny_model(), []
    model.model.layers[-1].mlp.register_forward_pre_hook(lambda _, inputs: keys.append(inputs[0][0, -1]))

    def read(text):
        """A window of 8 moves on by 4, so position t sees back to a multiple of 4."""
        ids, chances = tokenizer(text, return_tensors="pt").input_ids, []
        keys.clear()
        for t in range(ids.numel() - 1):
            stop = min(ids.numel() - 1, max(8, t // 4 * 4 + 4))
            chances.append(model(ids[:, max(0, stop - 8) : t + 1]).logits[0, -1].softmax(-1)[ids[0, t + 1]])
        return torch.stack(keys), ids[0, 1:], torch.stack(chances)

    train, test = [prose[:150], prose[150:300]], prose[100:220]
    (stored, following, _), (asked, targets, chances) = read("\n\n".join(train)), read(test)
    nearest = (-torch.cdist(asked, stored).square()).topk(8)
    votes = ((nearest.values / 5).softmax(-1) * (following[nearest.indices] == targets[:, None])).sum(1)

    (tmp_path / "test.txt").write_text(test, encoding="utf-8")
    monkeypatch.setattr(knn_lm, "_SAVED_TOKENS", 16)
    datastore = jsonl(tmp_path / "train.jsonl", [{"text": train[0]}, {"text": ""}, {"text": train[1]}])
    report = evaluator.knn_lm(tmp_path / "test.txt", datastore=datastore, context=8, stride=4, k=8, knn_temperature=5)
    for method, expected in ("model", chances), ("knn-lm", 0.75 * chances + 0.25 * votes):
        assert report["methods"][method]["perplexity"] == pytest.approx(float((-expected.log().mean()).exp()), rel=1e-3)


def test_the_real_harness_gets_the_stock_models_results_inside_the_window_and_reads_on_past_it(
    tmp_path, tiny_folder, prose, run
):
    import lm_eval
    from lm_eval.tasks import TaskManager

    from retro_mem.evaluation.harness import RetroMemLM

    data = jsonl(tmp_path / "data.jsonl", [{"text": BRIDGE}, {"text": prose[:2000]}])
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    tasks = [
        {"output_type": "multiple_choice", "doc_to_choice": ["red wine", "tea"], "doc_to_target": 0},
        {
            "output_type": "generate_until",
            "doc_to_target": "x",
            "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
        },
        {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    ]
    for task in tasks:
        config = {**common, **task, "task": task["output_type"], "doc_to_text": "text"}
        (tmp_path / f"{task['output_type']}.yaml").write_text(json.dumps(config))
    lm = RetroMemLM(str(tiny_folder), dtype="float32", window=256, state=False)
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    samples = lm_eval.simple_evaluate(lm, tasks=[task["output_type"] for task in tasks], task_manager=manager)[
        "samples"
    ]

    model, tokenizer = tiny_model(), lm.tokenizer

    def stock(context, ids):
        chances = model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        return chances[range(len(ids)), ids].sum().item()

    ids = tokenizer.encode(BRIDGE)
    assert samples["multiple_choice"][0]["resps"][0][0][0] == pytest.approx(
        stock(ids, tokenizer.encode(" red wine")), 1e-4
    )
    assert samples["loglikelihood_rolling"][0]["resps"][0][0] == pytest.approx(
        stock([tokenizer.bos_token_id], ids), 1e-4
    )
    written = tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :])
    assert samples["generate_until"][0]["resps"][0][0] == written.partition("e")[0]
    assert -math.inf < samples["loglikelihood_rolling"][1]["resps"][0][0] < -8 * len(tokenizer.encode(prose[:2000]))
    task = "--tasks", tmp_path / "multiple_choice.yaml", "--limit", 1
    assert "acc" in run("eval", "harness", "--model_args", f"pretrained={tiny_folder}", *task).stdout
