"""What a live stream promises, on tiny models."""

import copy
import threading

import numpy as np
import pytest
import torch
from conftest import files_of, tiny_model
from test_stream import FAMILIES, close
from transformers import TextIteratorStreamer, pipeline

from retro_mem import InvalidInput, Memory, UnknownDocument
from retro_mem.lm.engine import row
from retro_mem.lm.live import knn_fit, state_fit
from retro_mem.lm.live.knn import FEATURES, STORE, Gate, Neighbors
from retro_mem.lm.live.question import question_in_prompt
from retro_mem.lm.live.state import DECAY_TOKENS, SLOTS, State
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.scope import Scope

FACT = "The old harbour bridge was built in 1874."
WINDOW_ONLY = {"state": False, "recall": False, "knn": False}


@pytest.fixture
def memory(tmp_path, tiny_folder):
    with Memory(tmp_path / "store", tiny_folder, dtype="float32", window=256) as memory:
        yield memory


def ids_of(memory, text):
    return row(memory._engine.encoder.ids(text))


def logits_of(memory, ids, **options):
    with memory.attach(**options) as model:
        return model(ids).logits


def stream_of(memory, **tiers):
    return LiveStream(memory._engine, Scope(memory._store), Tiers(**tiers), progress=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_stock_inside_the_window_and_resets_recalls_and_resumes_beyond_it(
    tmp_path, tokenizer, prose, name, monkeypatch
):
    for constant in ("_CHUNKS", "_SAMPLES"):
        monkeypatch.setattr(knn_fit, constant, 4)
    monkeypatch.setattr(state_fit, "_STEPS", 3)
    monkeypatch.setattr("retro_mem.lm.recall._LIKELIHOOD_WEIGHT", 0)  # random weights rerank at random
    monkeypatch.setattr("retro_mem.lm.calibration._BLOCKS", 16)
    family, changes = FAMILIES[name]
    model = tiny_model(family, **changes)
    with Memory(tmp_path / "store", model, tokenizer=tokenizer, window=256) as memory, torch.no_grad():
        ids = ids_of(memory, f"{prose[:300]} The lighthouse keeper is Olafsen.\n\n{prose[300:3000]}")
        close(logits_of(memory, ids[:, :256]), model(ids[:, :256]).logits)

        stream = stream_of(memory)
        assert stream.logits(ids, last=200).isfinite().all()
        assert stream.resets and len(stream._scope.overlay) >= ids.shape[1] - 256
        assert (stream._state is not None) == stream.bridge.splices
        stream.prepare(memory._engine.encoder.ids("\nWho is the lighthouse keeper?"))
        assert "Olafsen" in tokenizer.decode(stream._recent[0])

        memory.add(f"{prose[4000:5000]}\n\n{FACT}\n\n{prose[5000:6000]}")
        assert FACT in memory.ask("When was the harbour bridge built?", max_new_tokens=2).sources[0].text
        assert FACT in memory.generate("The old harbour bridge was", max_new_tokens=2).sources[0].text
        chat = memory.chat(system="Be brief.")
        chat.say("My goat is called Pim.", max_new_tokens=2)
        chat.say(prose[8000:10_000], max_new_tokens=2)
    with Memory(tmp_path / "store", model, tokenizer=tokenizer, window=256) as memory:
        resumed = memory.chat()
        saved, restored = chat._stream.checkpoint(), resumed._stream.checkpoint()
        assert saved.keys() == restored.keys() and (len(saved) > 1) == (name != "gpt2")
        assert all(torch.equal(saved[name], restored[name]) for name in saved)
        assert any("Pim" in source.text for source in resumed.say("What is my goat called?", max_new_tokens=2).sources)


@pytest.mark.parametrize("position", [10, 100, 255, 256, 601])
def test_with_every_tier_on_later_tokens_change_no_earlier_logit(memory, prose, position):
    memory.add(prose[1000:6000])
    ids = ids_of(memory, prose[:4000])[:, :700]
    other = torch.cat([ids[:, :position], ids_of(memory, prose[5000:9000])], dim=1)[:, :700]
    found, changed = logits_of(memory, ids), logits_of(memory, other)
    assert torch.equal(found[:, :position], changed[:, :position])
    assert not torch.equal(found[:, position + 1], changed[:, position + 1])


@pytest.mark.parametrize("tier", WINDOW_ONLY)
def test_each_tier_acts_past_the_window_only(memory, prose, tier):
    ids = ids_of(memory, prose[:1200] * 3)[:, :600]
    alone, without = logits_of(memory, ids, **{**WINDOW_ONLY, tier: True}), logits_of(memory, ids, **WINDOW_ONLY)
    close(alone[:, :256], without[:, :256])
    assert (alone[:, 400:] - without[:, 400:]).abs().max() > 0.01


def test_a_token_at_a_time_gives_the_logits_of_a_whole_text(memory, prose):
    memory.add(prose[:3000])
    ids, fixed = ids_of(memory, prose[1000:4000])[:, :400], {"knn_weight": 0.2, "knn_temperature": 0.2}
    stream = stream_of(memory, **fixed)
    stepped = torch.cat([stream.logits(part) for part in ids.split([240, *[1] * 160], dim=1)], dim=1)
    whole = stream_of(memory, **fixed).logits(ids)
    assert (stepped.softmax(-1) - whole.softmax(-1)).abs().sum(-1).mean() < 0.01


def test_perplexity_is_the_stock_loss_inside_the_window_and_the_attached_loss_beyond(memory, prose):
    model, short, long = memory._engine.model, ids_of(memory, prose[:800]), ids_of(memory, prose[:3000])
    assert memory.perplexity(prose[:800]) == pytest.approx(model(short, labels=short).loss.exp().item(), rel=1e-4)
    with memory.attach():
        assert memory.perplexity(prose[:3000]) == pytest.approx(model(long, labels=long).loss.exp().item(), rel=1e-4)


def test_perplexity_says_when_the_store_has_the_text_and_writes_nothing(memory, prose, recwarn):
    memory.add(prose[:4000], id="manual")
    before = files_of(memory._store.path)
    memory.perplexity(prose[20_000:22_000])
    assert not recwarn
    with pytest.warns(UserWarning, match="'manual'"):
        memory.perplexity(prose[20_000:21_000] + prose[1003:2000].replace(". ", ".\n"))
    assert files_of(memory._store.path) == before


def test_knn_lm_repeats_a_document_and_loses_it_once_forgotten(memory, prose):
    memory.add(prose[:2000], id="manual")
    memory.add(text := f"{FACT} It fell down in the great storm of that winter.", id="bridge")
    prompt = memory._engine.tokenizer.decode(memory._engine.template.prefix)  # as a document is read
    with memory.attach(recall=False, knn_weight=0.9, knn_temperature=0.001) as model:
        ids = memory._engine.tokenizer(prompt + "The old", return_tensors="pt").input_ids
        repeat = lambda: memory._engine.tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :])  # noqa: E731
        assert text.startswith("The old" + repeat())
        memory.forget("bridge")
        assert "harbour" not in repeat()


def test_the_state_keeps_its_size_its_sums_and_a_rare_key():
    generator, metric = torch.Generator().manual_seed(0), torch.eye(4).expand(2, 4, 4)
    tokens = torch.randn(2, 3000, 8, generator=generator)
    tokens[:, 1500, :4] = 50
    state = State.empty(tokens).folded(tokens[:, :2944], metric)
    weights = (-(45 - torch.arange(2944) // 64) * 64 / DECAY_TOKENS).exp()
    assert state.counts.shape == (2, SLOTS)
    close((state.means * state.counts[..., None]).sum(1), weights @ tokens[:, :2944])
    close(state.means[0, state.means[0, :, 0].argmax()], tokens[0, 1500])


def test_the_state_is_finite_and_follows_the_text_after_a_million_tokens():
    generator, metric = torch.Generator().manual_seed(0), torch.eye(2)[None]
    state = State.empty(torch.empty(1, 0, 4)).folded(torch.randn(1, 1_000_000, 4, generator=generator), metric)
    state = state.folded(torch.randn(1, DECAY_TOKENS, 4, generator=generator) + 20, metric)
    assert state.means.isfinite().all()
    assert state.counts.sum() < 1.02 * DECAY_TOKENS
    assert state.counts[state.means[..., 0] > 10].sum() > 0.6 * DECAY_TOKENS


@pytest.mark.parametrize("helpful", [True, False])
def test_the_mix_is_a_distribution_and_learns_whether_neighbors_help(helpful):
    random, gate = np.random.default_rng(0), Gate(np.array([[-2, *[0] * (FEATURES - 1), 2]] * 2), Tiers())
    for _ in range(20):
        following, neighbors = random.integers(200, size=100), Neighbors.none(100, 8)
        neighbors.cosines[:, STORE], neighbors.addresses[:, STORE] = np.linspace(0.7, 0.5, 8), 1
        neighbors.tokens[:, STORE] = random.integers(200, size=(100, 8))
        if helpful:
            neighbors.tokens[:, STORE, :2] = following[:, None]
        mixed = gate.mix(torch.zeros(100, 200), neighbors, torch.from_numpy(following))
        gate.learn()
        close(mixed.exp().sum(1), torch.full((100,), 200.0))
    loss = torch.nn.functional.cross_entropy(mixed, torch.from_numpy(following))
    assert loss < (0.5 if helpful else np.log(200) + 0.01)


def test_a_left_padded_batch_gives_what_each_row_would_alone(memory, prose):
    memory.add(prose[:3000])
    tokenizer, prompts = copy.deepcopy(memory._engine.tokenizer), [prose[500:600], prose[4000:5500], "An"]
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    with memory.attach() as model:
        together = torch.stack(model.generate(**batch, **options).logits, dim=1)
        for found, prompt in list(zip(together, prompts, strict=True))[::-1]:
            close(found, torch.cat(model.generate(**tokenizer(prompt, return_tensors="pt"), **options).logits))


def test_padding_changes_no_loss(memory, prose):
    ids = ids_of(memory, prose[:1500])
    padded, mask = torch.nn.functional.pad(ids, (0, 9)), torch.nn.functional.pad(torch.ones_like(ids), (0, 9))
    with memory.attach() as model:
        close(model(padded, mask, labels=padded.masked_fill(mask == 0, -100)).loss, model(ids, labels=ids).loss)


def test_streamers_sampling_and_pipelines_run_past_the_window(memory, prose):
    tokenizer = memory._engine.tokenizer
    streamer, ids = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60), ids_of(memory, prose[:6000])
    with memory.attach() as model:
        options = {"streamer": streamer, "do_sample": True, "min_new_tokens": 300, "max_new_tokens": 300}
        (thread := threading.Thread(target=model.generate, args=[ids], kwargs=options)).start()
        assert len(list(streamer)) == 301
        thread.join()
        greedy = {"max_new_tokens": 5, "do_sample": False}
        (piped,) = pipeline("text-generation", model=model, tokenizer=tokenizer)(prose[:6000], **greedy)
    assert piped["generated_text"] == prose[:6000] + memory.generate(prose[:6000], max_new_tokens=5).text


def test_generation_goes_on_from_the_cache_that_it_returned(memory, prose):
    ids, options = ids_of(memory, prose[:2000]), {"min_new_tokens": 4, "max_new_tokens": 4}
    with memory.attach() as model:
        first = model.generate(ids, return_dict_in_generate=True, **options)
        rest = model.generate(first.sequences, cache=first.cache, **options)
        assert torch.equal(rest, model.generate(ids, min_new_tokens=8, max_new_tokens=8))


def test_what_cannot_work_is_refused_and_detaching_leaves_the_model_as_it_was(memory, prose):
    model, ids = memory._engine.model, ids_of(memory, prose[:100])
    before, stock = set(vars(model)), model(ids).logits
    memory.add(prose[:1000])
    for options, words in [({"num_beams": 2}, "beam search"), ({"cache_implementation": "static"}, "static cache")]:
        with pytest.raises(InvalidInput, match=words), memory.attach():
            model.generate(ids, max_new_tokens=3, **options)
    with pytest.raises(InvalidInput, match="already"), memory.attach(), memory.attach():
        pass
    with pytest.raises(InvalidInput, match="input_ids"), memory.attach():
        model(inputs_embeds=torch.zeros(1, 2, 32))
    assert set(vars(model)) - before <= {"_previous_max_cache_length"}  # which stock generate() sets
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(model(ids).logits, stock)


def test_a_fact_added_during_a_generation_is_recalled_at_the_next_step(memory):
    def add_once(_):
        if not memory.documents():
            memory.add(FACT, id="bridge")

    generation = memory.generate("The old harbour bridge was", max_new_tokens=2, on_text=add_once)
    assert [source.document for source in generation.sources] == ["bridge"]


def test_a_document_forgotten_during_a_stream_leaves_its_window(memory):
    memory.add(FACT, id="bridge")
    stream = stream_of(memory)
    stream.read(ids_of(memory, "Who knows when the old harbour bridge was built? " * 3))
    assert stream._front
    memory.forget("bridge")
    stream.read(ids_of(memory, " In"))
    assert len(stream.window) == stream._seen


def test_knn_lm_keeps_to_the_named_documents(memory, prose, monkeypatch):
    for number in range(3):
        memory.add(prose[number * 2000 :][:2000], id=str(number))
    record, found = memory._store.record("1"), []
    monkeypatch.setattr(Gate, "mix", lambda self, logits, neighbors, _: found.append(neighbors) or logits)
    for most in (1 << 20, 0):
        monkeypatch.setattr("retro_mem.lm.live.knn._MOST_FILTERED", most)
        found.clear()
        logits_of(memory, ids_of(memory, prose[:200]), documents="1")
        addresses = found[-1].addresses[:, STORE]
        assert (addresses[:, 0] >= 0).all()
        assert set(addresses.ravel()) <= {-1, *range(record.address, record.address + record.tokens)}


def test_a_seed_repeats_a_sample_and_leaves_the_global_generator_alone(memory):
    before = torch.get_rng_state()
    texts = [memory.generate("Once", max_new_tokens=5, temperature=1, seed=seed).text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "options", [{"knn_wieght": 0.1}, {"knn_weight": 1}, {"k": 0}, {"temperature": -1}, {"top_k": 5}, {"state": "no"}]
)
def test_a_bad_option_is_named(memory, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        memory.generate("Once", **options)


def test_an_unknown_document_is_refused_before_any_work(memory):
    with pytest.raises(UnknownDocument):
        memory.attach(documents=["missing"])


@pytest.mark.parametrize("form", ["{q}", "{text}\n\n{q}", "{text}\n{q}\nAnswer in one short sentence.", "{q}\n{text}"])
def test_the_question_is_found_in_a_turn_of_any_length(memory, prose, form):
    question, engine = "Who keeps the old lighthouse?", memory._engine
    turn = [{"role": "user", "content": form.format(q=question, text=prose[:2000])}]
    ids = engine.tokenizer.apply_chat_template(turn, add_generation_prompt=True).input_ids
    assert engine.encoder.text(question_in_prompt(engine, ids).ids).startswith(question)
