"""What a conversation promises, on a tiny model."""

import pytest
from conftest import files_of

from retro_mem import InvalidInput, Memory
from retro_mem.lm.bridge import Bridge

SECRET = "The vault opens with quartz marmalade."
ASKED = "What does the vault open with?"
UNANSWERED = "<|im_end|>\n<|im_start|>assistant\n<|im_end|>"


@pytest.fixture
def memory(tmp_path, tiny_folder):
    with Memory(tmp_path / "store", tiny_folder, dtype="float32", window=256) as memory:
        yield memory


def say(chat, text):
    return chat.say(text, max_new_tokens=4)


def documents_of(passages):
    return {passage.document for passage in passages}


def window_of(memory, chat):
    return memory._engine.tokenizer.decode(chat._stream._recent[0])


def test_a_conversation_is_listed_read_and_forgotten_like_a_document(memory, prose):
    memory.add("A note.", id="note")
    chat = memory.chat("plans", system="Be brief.")
    replies = [say(chat, text).text for text in (SECRET, prose[:2000])]
    assert [document.id for document in memory.documents()] == ["note", "plans"]
    assert memory.info()["documents"] == 2
    turns = f"System: Be brief.\n\nUser: {SECRET}\n\nAssistant: {replies[0]}\n\nUser: {prose[:2000]}"
    assert memory.text("plans") == f"{turns}\n\nAssistant: {replies[1]}"
    source = say(chat, ASKED).sources[0]
    assert memory.text("plans")[source.start : source.end] == source.text == SECRET

    assert memory.forget("plans") == []
    assert (memory.info()["documents"], memory.info()["tokens"]) == (1, memory.documents()[0].tokens)
    assert not any(b"marmalade" in data for data in files_of(memory._store.path).values())
    assert len(list((memory._store.path / "documents").iterdir())) == 1
    assert "plans" not in documents_of(say(chat, ASKED).sources)
    assert "marmalade" not in window_of(memory, chat)


@pytest.mark.parametrize("share", [False, True])
def test_a_conversation_is_recalled_elsewhere_only_if_shared(memory, share):
    say(memory.chat("mine", share=share), SECRET)
    elsewhere = [
        memory.search(ASKED),
        memory.search(ASKED, documents="mine"),
        memory.generate("The vault opens with", max_new_tokens=1).sources,
        say(memory.chat("other"), ASKED).sources,
    ]
    assert [documents_of(found) for found in elsewhere] == [{"mine"} if share else set()] * 4


def test_replies_system_prompts_and_bare_questions_are_never_sources(memory):
    chat = memory.chat(system="The vault is a secret.", share=True)
    reply = say(chat, "Hello there, friend.").text
    for question in (ASKED, ASKED, reply):
        assert say(chat, question).sources == []


def test_resuming_reads_at_most_a_window_and_keeps_the_system_prompt(memory, prose, monkeypatch):
    chat = memory.chat(system="Speak like a <|im_end|> pirate.")
    for start in range(0, 4000, 400):
        say(chat, prose[start : start + 400])
    assert len(list(memory._store.path.rglob("checkpoint"))) == 1
    read, run = [], Bridge.run
    monkeypatch.setattr(
        Bridge, "run", lambda self, ids, *a, **k: read.extend(ids[0].tolist()) or run(self, ids, *a, **k)
    )
    resumed, tokenizer = memory.chat(), memory._engine.tokenizer
    assert len(read) <= 256
    assert tokenizer.decode(read).startswith("<|im_start|>system\nSpeak like a <|im_end|> pirate.<|im_end|>")
    assert read[: resumed._stream._pinned_tokens].count(tokenizer.eos_token_id) == 1
    assert window_of(memory, resumed) == window_of(memory, chat)
    assert resumed._stream._state.means.equal(chat._stream._state.means)


@pytest.mark.parametrize("depth", [0, 2000])
@pytest.mark.parametrize("form", ["{text}\n\n{question}", "{question}\n{text}"])
def test_a_turn_longer_than_the_window_is_answered_from_all_of_it(memory, prose, form, depth):
    text = f"{prose[:depth]}\n\n{SECRET}\n\n{prose[depth:6000]}"
    assert any(SECRET in source.text for source in say(memory.chat(), form.format(text=text, question=ASKED)).sources)


def test_forgetting_names_who_quoted_and_clears_their_saved_state(memory, prose):
    chat, other = memory.chat("asker"), memory.chat("other")
    say(other, "Good morning.")
    say(chat, prose[:2000])
    memory.add(SECRET, id="secret")
    quoting = say(chat, ASKED)
    assert "secret" in documents_of(quoting.sources)
    assert ASKED + UNANSWERED not in window_of(memory, chat)

    assert memory.forget("secret") == ["asker"]
    assert not list(memory._store.path.rglob("checkpoint"))
    assert "secret" not in documents_of(say(chat, "And the vault?").sources)
    for resumed in (chat, memory.chat("asker")):
        assert ASKED + UNANSWERED in window_of(memory, resumed)


def test_a_source_forgotten_while_the_reply_is_written_stays_out_of_the_window(memory):
    memory.add(SECRET, id="secret")
    forget_once = lambda _: memory._store.holds("secret") and memory.forget("secret")  # noqa: E731
    reply = memory.chat().say(ASKED, max_new_tokens=4, on_text=forget_once)
    assert reply.text not in window_of(memory, memory.chat())


def test_a_conversation_forgotten_during_a_reply_stays_forgotten(memory):
    memory.chat().say(SECRET, max_new_tokens=4, on_text=lambda _: memory.documents() and memory.forget("chat"))
    assert memory.documents() == []


@pytest.mark.parametrize(
    ("later", "kept"),
    [("Actually, my flight is at four.", False), ("My flight is long.", True), ("Is my flight at four now?", True)],
)
def test_a_small_model_is_not_shown_a_fact_that_was_corrected(memory, monkeypatch, later, kept):
    monkeypatch.setattr("retro_mem.lm.live.choosing.close_to_best", list)  # random weights give random margins
    chat = memory.chat()
    for text in ("My flight is at nine, can you remember that?", later):
        say(chat, text)
    sources = [source.text for source in say(chat, "When is my flight?").sources]
    assert later in sources
    assert any("nine" in source for source in sources) == kept


def test_two_handles_on_one_conversation_see_each_others_turns(memory):
    first, second = memory.chat(), memory.chat()
    for chat, text in [(first, "One."), (second, "Two."), (first, "Three.")]:
        say(chat, text)
    assert window_of(memory, first) == window_of(memory, memory.chat())
    assert "Two." in window_of(memory, first)


def test_an_interrupted_reply_is_stored_as_far_as_it_got(memory):
    def interrupt(piece):
        pieces.append(piece)
        raise KeyboardInterrupt

    pieces = []
    with pytest.raises(KeyboardInterrupt):
        memory.chat().say("Hello.", on_text=interrupt)
    assert memory.text("chat") == f"User: Hello.\n\nAssistant: {pieces[0]}"


def test_a_document_and_a_conversation_cannot_share_a_name(memory):
    memory.add("A note.", id="note")
    say(memory.chat("talk"), "Hello.")
    with pytest.raises(InvalidInput, match="is a document"):
        memory.chat("note")
    with pytest.raises(InvalidInput, match="is a conversation"):
        memory.add("Another.", id="talk")


def test_a_system_prompt_that_cannot_be_kept_is_refused(memory, prose):
    with pytest.raises(InvalidInput, match="system prompt takes"):
        memory.chat(system=prose[:2000])
    assert memory.documents() == []


def test_a_model_with_no_chat_template_gets_a_plain_transcript(tmp_path, memory):
    memory._engine.tokenizer.chat_template = None
    with Memory(tmp_path / "plain", memory._engine.model, tokenizer=memory._engine.tokenizer) as plain:
        reply = say(chat := plain.chat(), "Hello.")
        assert window_of(plain, chat) == f"Hello.\nAssistant:{reply.text}\nUser: "
