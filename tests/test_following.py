"""What `ask` shows the model beyond the best passage. The real model's heads take part in the vote."""

import pytest

from retro_mem import Memory
from retro_mem.lm.answering import find_sources

NOTES = """The door code of the lab is 4711.
The Pro plan price is 20 euros.
The Eiffel Tower stands on the Champ de Mars in Paris.
Tom Baker smiled.
Tom Baker is 34 and lives alone.
Version 2.10 was released.
The owner of Project Bluefin is the Orion team.
Sandra went to the garden.
Sandra took the ladder.
Mary went to the cellar.
Mary took the ladder.
The door code of the lab is now 9035.
The Pro Plus plan price is 50 euros.
We loved the Eiffel Tower.
Version 2.9 was released.
Priya manages Orion.
Mary went to the attic.
How do I reset my password? Open Settings, then Security. What does it cost? Nothing at all.""".splitlines()


@pytest.fixture(scope="module")
def memory(tmp_path_factory, model):
    with Memory(tmp_path_factory.mktemp("following") / "store", model, knn_lm=False) as memory:
        for note in NOTES:
            memory.add(note)
        yield memory


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the door code of the lab?", ["9035"]),
        ("What was the original door code of the lab?", ["4711"]),
        ("What is the latest version?", ["2.10"]),
        ("Who manages the owner of Project Bluefin?", ["Bluefin", "Priya"]),
        ("Where is Mary?", ["attic"]),
        ("Where is the ladder?", ["Mary took", "cellar", "attic"]),
    ],
)
def test_the_latest_statement_holds_and_a_second_fact_is_fetched(memory, question, expected):
    sources = [source.text for source in memory.ask(question, max_new_tokens=1).sources]
    assert all(any(part in source for source in sources) for part in expected)
    assert expected[0] in sources[0] and len(sources) == len(expected)


@pytest.mark.parametrize(
    "question", ["What is the Pro plan price?", "Where is the Eiffel Tower?", "How old is Tom Baker?"]
)
def test_a_mere_mention_does_not_replace_the_best_passage(memory, question):
    assert memory.ask(question, max_new_tokens=1).sources == memory.search(question, k=1)


def test_the_answer_under_a_matching_question_gets_the_same_emphasis(memory):
    (span,) = find_sources(memory._engine, memory._scope(None), "How can I reset my password?", None)
    emphasis = {
        memory._engine.encoder.text([id]).strip(): bias for id, bias in zip(span.ids, span.emphasis, strict=True)
    }
    assert emphasis["Settings"] == emphasis["password"] > 0 > emphasis["Nothing"]


def test_a_small_model_reads_the_right_one_of_several_like_sentences(tmp_path, model):
    codes = {"amber": 48213, "blue": 90577, "coral": 13642, "green": 77105, "ivory": 25968}
    with Memory(tmp_path / "store", model, knn_lm=False) as memory:
        memory.add(" ".join(f"The code of the {name} door is {code}." for name, code in codes.items()))
        for name in "blue", "green":
            assert str(codes[name]) in memory.ask(f"What is the code of the {name} door?", max_new_tokens=16).text
