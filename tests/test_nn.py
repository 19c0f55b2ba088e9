import copy
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from conftest import files_of
from torch.nn.functional import normalize
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from retro_mem import InvalidInput, Memory
from retro_mem.cli.main import main
from retro_mem.evaluation import Evaluator
from retro_mem.indexers import TreeIndex
from retro_mem.nn import (
    RULES,
    MixedAdamW,
    ProductKeyMemory,
    RegressionMemory,
    RetroMemConfig,
    RetroMemForCausalLM,
    TreeMemoryLayer,
)
from retro_mem.nn.pairs import PairsOnDisk
from retro_mem.training import Plan, run, train

SMALL = {"vocab_size": 300, "hidden_size": 32, "num_heads": 2, "context": 8}
both_layers = pytest.mark.parametrize("kind", [TreeMemoryLayer, ProductKeyMemory])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_model(**changes):
    return RetroMemForCausalLM(RetroMemConfig(**SMALL | changes)).eval()


@pytest.mark.parametrize("options", [{}, {"flush_share": 0.5, "clears_state": True}])
@pytest.mark.parametrize("store", ["gate", "gumbel", "pairs", None])
def test_a_layer_gives_the_same_outputs_whole_and_in_pieces(store, options):
    layer, x = (
        RegressionMemory(16, 2, store=store, context=8, **options).double().eval(),
        torch.randn(2, 37, 16).double(),
    )
    past, outputs = None, []
    for piece in x.split([5, 1, 2, 20, 1, 8], dim=1):
        output, past = layer(piece, past)
        outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs, dim=1), layer(x)[0])
    assert store is None or past.store.pairs.shape[2] == 32 * options.get("flush_share", 1)


@pytest.mark.parametrize("store", ["gate", "gumbel", "pairs"])
def test_only_the_store_carries_outputs_and_gradients_across_a_clearing_reset(store):
    x = torch.randn(1, 24, 16, requires_grad=True)
    for mode in store, None:
        layer = RegressionMemory(16, 2, store=mode, context=8, clears_state=True)
        (gradient,) = torch.autograd.grad(layer(x)[0][:, 16:].square().sum(), x)
        assert bool(gradient[:, :8].any()) == (mode is not None)


def test_the_pairs_that_the_state_recalls_worst_are_those_flushed():
    layer = RegressionMemory(16, 1, "delta", context=32, flush_share=0.25)
    x = torch.randn(1, 32, 16)
    _, past = layer(x)
    everything = copy.deepcopy(layer)
    everything.flush_share = 1

    def agreement(pairs):
        keys, values = pairs.chunk(2, dim=-1)
        return (normalize(layer.rule.read(past.state.tensors, keys), dim=-1) * values).sum(-1).flatten().sort().values

    torch.testing.assert_close(agreement(past.store.pairs), agreement(everything(x)[1].store.pairs)[:8])


@torch.no_grad()
@pytest.mark.parametrize("store", ["gate", "gumbel"])
def test_a_store_on_disk_answers_as_one_in_ram_and_gumbel_searches_for_some_queries_only(store, monkeypatch):
    layer, x = RegressionMemory(32, 2, store=store, context=16).eval(), torch.randn(1, 80, 32)
    expected, searched, search = layer(x)[0], [], TreeIndex.search
    monkeypatch.setattr(TreeIndex, "search", lambda index, q, k: searched.append(len(q)) or search(index, q, k))
    layer.pairs_in_ram = 1
    output, past = layer(x)
    torch.testing.assert_close(output, expected)
    assert isinstance(past.store, PairsOnDisk)
    assert sum(searched) == 2 * 64 if store == "gate" else 0 < sum(searched) < 100


@both_layers
def test_a_memory_layer_learns_facts_through_sparse_gradients(kind):
    layer, (x, y) = kind(dim=16, slots=1000, k=8), torch.randn(2, 4, 25, 16)
    optimizer = MixedAdamW(
        [{"params": [layer.values], "lr": 0.2}, {"params": list(set(layer.parameters()) - {layer.values})}]
    )
    for _ in range(60):
        optimizer.zero_grad()
        (layer(x) - y).square().mean().backward()
        optimizer.step()
    assert layer.values.grad.is_sparse
    assert (layer.eval()(x) - y).square().mean() < 0.1
    assert layer(x[:0]).shape == (0, 25, 16)


@both_layers
def test_no_token_changes_what_a_memory_layer_gives_another_in_training(kind):
    layer, x = kind(dim=16, slots=500, k=4), torch.randn(1, 10, 16)
    torch.testing.assert_close(copy.deepcopy(layer)(x)[:, :4], layer(x[:, :4]))


@pytest.mark.parametrize(("slots", "k"), [(400, 16), (36, 12), (1024, 1)])
def test_product_keys_find_the_best_of_all_pairs(slots, k):
    layer, queries = ProductKeyMemory(16, slots, k, heads=2), torch.randn(30, 2, 32)
    halves = (queries.view(30, 4, 1, 16) @ layer.halves).view(30, 2, 2, -1)
    every = (halves[:, :, 0, :, None] + halves[:, :, 1, None, :]).flatten(2)
    assert torch.equal(layer._best(queries)[1].sort().values, every.topk(k).indices.sort().values)


def test_the_tree_follows_keys_that_have_moved_and_balancing_evens_the_load():
    def loads_after(balance):
        torch.manual_seed(0)
        layer = TreeMemoryLayer(16, 3000, k=8, balance=balance, refresh_every=1)
        with torch.no_grad():
            layer.query.weight[:, 3:] = 0  # queries that crowd together
        for _ in range(30):
            _, slots = layer.select(torch.randn(256, 16))
            with torch.no_grad():
                layer.keys[slots.unique()] += 0.05 * torch.randn(len(slots.unique()), 32)
        return layer.eval(), layer.select(torch.randn(2000, 16))[1].flatten().bincount(minlength=3000)

    (layer, plain), (_, balanced) = loads_after(0), loads_after(0.03)
    assert (balanced > 0).sum() > 1.3 * (plain > 0).sum() and balanced.max() < plain.max()
    keys = normalize(layer.keys.detach(), dim=1).numpy()
    assert (layer.trees[0].nearest(keys, 1, 8)[:, 0] == np.arange(3000)).mean() > 0.99


def test_inserted_facts_are_recalled_old_ones_stay_and_both_are_saved():
    layer, (old, new, values) = TreeMemoryLayer(32, 20_000).eval(), torch.randn(3, 200, 32)
    before = layer(old)
    for keys, outputs in zip(new.split(100), values.split(100), strict=True):
        layer.insert(keys, outputs)
    assert (layer(new) @ normalize(values, dim=1).T).argmax(1).tolist() == list(range(200))
    assert torch.cosine_similarity(layer(old), before).mean() > 0.99
    fresh = TreeMemoryLayer(32, 20_000).eval()
    fresh.load_state_dict(state := layer.state_dict())
    assert torch.equal(fresh(new), layer(new)) and torch.equal(fresh(old), layer(old))
    state["_extra_state"][-1] = 1 << 30
    with pytest.raises(InvalidInput, match="damaged"):
        fresh.load_state_dict(state)
    with pytest.raises(InvalidInput, match="NaN"):
        layer.insert(new * torch.nan, values)


def test_the_optimizer_moves_used_rows_as_sparse_adam_does():
    tables = [torch.nn.Embedding(10, 4, sparse=True) for _ in range(2)]
    tables[1].load_state_dict(tables[0].state_dict())
    for table, kind in zip(tables, [MixedAdamW, torch.optim.SparseAdam], strict=True):
        optimizer = kind(table.parameters(), lr=0.1)
        for rows in [1, 2, 2], [2, 5], [1]:
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(tables[0].weight, tables[1].weight)


@pytest.mark.parametrize("rule", RULES)
def test_generate_gives_the_same_with_the_cache_without_it_and_in_a_padded_batch(rule):
    model, ids = small_model(rule=rule).double(), torch.randint(300, (2, 20))
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "output_logits": True}

    def logits(ids, **more):
        return torch.stack(model.generate(ids, **options, **more, return_dict_in_generate=True).logits, dim=1)

    torch.testing.assert_close(logits(ids), logits(ids, use_cache=False))
    mask = torch.arange(20) >= torch.tensor([[0], [7]])
    torch.testing.assert_close(logits(ids, attention_mask=mask.long())[1], logits(ids[1:, 7:])[0])
    beams = [model.generate(ids, max_new_tokens=5, num_beams=3, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)


@pytest.mark.parametrize("kind", ["tree", "product"])
def test_a_stock_trainer_trains_it_and_the_auto_classes_load_it_as_it_was(tmp_path, kind):
    model, ids = small_model(memory_layers=[1], memory_kind=kind, memory_slots=400), torch.randint(300, (4, 24))
    before = model(ids, labels=ids).loss
    arguments = TrainingArguments(str(tmp_path), max_steps=4, learning_rate=0.01, save_strategy="no", use_cpu=True)
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    if kind == "tree":
        model.blocks[1].mlp.insert(*torch.randn(2, 3, 32))
    model.save_pretrained(tmp_path)
    after = model.eval()(ids, labels=ids)
    assert after.loss < before
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, after.logits)
    torch.testing.assert_close(model(ids, labels=ids, loss_only=True).loss, after.loss)


def test_an_interrupted_run_resumes_to_the_same_weights_and_memory_takes_the_model(tmp_path, prose, monkeypatch):
    config, plan = RetroMemConfig(**SMALL, memory_layers=[0], memory_slots=256), Plan(6, (16, 32), batch_size=2)
    expected, lengths, collate = train(tmp_path / "whole", prose[:20_000], config, plan), [], run._collate

    def interrupted(examples):
        lengths.append(len(examples[0][0]))
        if len(lengths) == 6:
            raise KeyboardInterrupt
        return collate(examples)

    monkeypatch.setattr(run, "_collate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", prose[:20_000], config, plan, save_every=2)
    assert lengths == [16, 16, 16, 32, 32, 32]
    (tmp_path / "cut" / "checkpoints" / "checkpoint-5").mkdir()
    resumed = train(tmp_path / "cut", prose[:20_000], config, plan, save_every=2)
    assert resumed["perplexity"] == expected["perplexity"] and len(lengths) == 8
    before = files_of(tmp_path / "cut")
    assert train(tmp_path / "cut", prose[:20_000], config, plan)["perplexity"] == expected["perplexity"]
    assert files_of(tmp_path / "cut") == before and len(lengths) == 8
    with pytest.raises(InvalidInput, match="another text"):
        train(tmp_path / "cut", prose[:9000], config, plan)
    with pytest.raises(InvalidInput, match="not an empty folder"):
        train(tmp_path, prose[:9000], config, plan)

    with Memory(tmp_path / "store", tmp_path / "cut", window=256, dtype="float32") as memory:
        ids = torch.tensor([memory._engine.encoder.ids(prose[:100])])
        stock = memory._engine.model(ids, labels=ids).loss.exp().item()
        assert memory.perplexity(prose[:100]) == pytest.approx(stock, rel=1e-4)
        memory.add("The safe opens with 4711.", id="safe")
        assert memory.ask("What opens the safe?", max_new_tokens=2).sources[0].document == "safe"
        memory.chat(recall=False, knn=False).say(prose[:700], max_new_tokens=2)
        assert len(memory.chat(recall=False, knn=False)._stream.window.recurrent.pasts[0].store.pairs[0, 0]) > 256


def test_a_run_that_diverges_says_so_and_leaves_its_folder_free(tmp_path):
    config, plan = RetroMemConfig(**SMALL, rule="titans", rule_options={"step": 1e30}), Plan(2, (64,), batch_size=1)
    with pytest.raises(InvalidInput, match="diverged"):
        train(tmp_path, None, config, plan)
    assert train(tmp_path, None, RetroMemConfig(**SMALL), plan)["steps"] == 2


def test_a_model_trained_on_short_recall_tasks_holds_ten_times_the_length_with_its_store_only(tmp_path):
    options = "--task mqar --vocab-size 1024 --width 64 --heads 1 --layers 1 --context 16 --lengths 64 --steps 150"
    result = CliRunner().invoke(main, ["train", str(tmp_path), *options.split(), "--learning-rate", "0.01", "--json"])
    assert json.loads(result.stdout)["accuracy"] > 95
    report = Evaluator(tmp_path, dtype="float32").mqar(lengths=[640], queries=300)
    with_store, without = (figures["by_length"][0]["accuracy"] for figures in report["methods"].values())
    assert with_store > 90 and without < 20
    assert "store off" in str(report) and "<polyline" in report.html()
