import pytest
import torch
from conftest import tiny_model

from retro_mem import ModelError
from retro_mem.lm.bridge import Bridge
from retro_mem.lm.linear import for_a_lone_token
from retro_mem.lm.stream import Stream
from retro_mem.lm.window import Window
from retro_mem.lm.writing import continuing

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama with yarn": ("llama", {"rope_parameters": YARN}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "gemma3": ("gemma3_text", {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "smollm3": ("smollm3", {}),
    "gpt2": ("gpt2", {}),
    "qwen3.5": ("qwen3_5_text", {**DELTA, "head_dim": 16}),
    "qwen3-next": ("qwen3_next", {**DELTA, "mlp_only_layers": [0, 1, 2, 3]}),
    "falcon-h1": (
        "falcon_h1",
        {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16},
    ),
    "mamba": ("mamba", {"state_size": 4, "num_hidden_layers": 2}),
}


@pytest.fixture(scope="module", params=FAMILIES)
def bridge(request):
    family, changes = FAMILIES[request.param]
    return Bridge(tiny_model(family, **{"vocab_size": 512, **changes}), window=256)


def random_ids(tokens, seed=0):
    return torch.randint(3, 512, (1, tokens), generator=torch.Generator().manual_seed(seed))


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


def flushes(stream, ids, **options):
    flushed = []
    stream = stream.fork(flush=lambda part: flushed.append(part.kv[0]), **options)
    stream.read(ids)
    stream.flush()
    return torch.cat(flushed)


def test_input_that_fits_the_window_gives_the_stock_logits(bridge):
    ids, stream = random_ids(256), Stream(bridge)
    ours = torch.cat([stream.logits(part) for part in ids.split([200, 1, 55], dim=1)], dim=1)
    close(ours, bridge.model(ids).logits)


def test_a_real_model_gives_its_stock_logits_and_tokens(model, tokenizer, prose):
    ids = tokenizer(prose[:1500], return_tensors="pt").input_ids
    with torch.no_grad():
        stock, written = model(ids).logits, model.generate(ids[:, :40], max_new_tokens=8)
    bridge = Bridge(model, window=2048)
    close(Stream(bridge).logits(ids), stock)
    assert torch.equal(continuing(Stream(bridge)).generate(ids[:, :40], max_new_tokens=8), written)


def test_only_learned_positions_tie_keys_down(bridge):
    assert (bridge.rotary is None) == (bridge.model.config.model_type == "gpt2")


def test_every_token_is_flushed_once_and_the_window_stays_bounded(bridge):
    ids, sizes = random_ids(1500), []
    stream = Stream(bridge).fork(flush=lambda flushed: sizes.append(flushed.kv.shape[1]))
    for part in ids.split(77, dim=1):
        stream.read(part)
        assert len(stream.window) <= 256
    stream.flush()
    assert sum(sizes) == 1500
    assert len(sizes) > 5


def test_flushed_keys_carry_no_position(bridge):
    if bridge.splices:
        first_layer = flushes(Stream(bridge), torch.full((1, 600), 7))[:, 0]
        close(first_layer, first_layer[:1].expand_as(first_layer))


def test_stopping_early_flushes_the_same_keys(bridge):
    ids = random_ids(600)
    close(flushes(Stream(bridge), ids, depth=min(2, bridge.layers)), flushes(Stream(bridge), ids)[:, :2])


def test_forks_that_read_a_token_at_a_time_leave_each_other_alone(bridge):
    ids, stream = random_ids(24), Stream(bridge)
    stream.read(ids[:, :19])
    stream.read(ids[:, 19:20])
    forks = [stream.fork(), stream.fork()]
    for step in range(2):
        found = [fork.logits(ids[:, 20 + 2 * n + step, None]) for n, fork in enumerate(forks)]
    close(found[0], bridge.model(ids[:, :22]).logits[:, -1:])
    close(found[1], bridge.model(torch.cat([ids[:, :20], ids[:, 22:]], dim=1)).logits[:, -1:])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("rows", "dim", "reach", "slots"), [(1, 64, None, 7), (2, 16, 300, 0), (1, 80, None, 0)])
@torch.inference_mode()
def test_the_kernel_for_one_token_attends_as_torch_does(dtype, tolerance, rows, dim, reach, slots, monkeypatch):
    monkeypatch.setattr("retro_mem.lm.window.BYTES_A_THREAD", 0)
    torch.manual_seed(0)
    q, k, v = (torch.randn(rows, heads, 601, dim).to(dtype) for heads in (6, 2, 2))
    window = Window(1, None)
    window.append(0, k[:, :, slots:-2], v[:, :, slots:-2])
    if slots:
        window.put_slots([(k[:, :, :slots], v[:, :, :slots])], torch.randn(1, 6, slots).to(dtype))
    expected = window.copy().attend(0, *(x[:, :, -2:] for x in (q, k, v)), None, reach)
    found = [window.attend(0, *(x[:, :, at, None] for x in (q, k, v)), None, reach) for at in (-2, -1)]
    assert window._rooms[0].suits_kernel
    torch.testing.assert_close(torch.cat(found, dim=2), expected, atol=tolerance, rtol=tolerance)


def test_a_recurrent_state_runs_on_through_resets():
    model, ids = tiny_model("mamba", vocab_size=512, num_hidden_layers=2), random_ids(600)
    close(Stream(Bridge(model, window=256)).logits(ids), model(ids).logits)


def test_after_a_reset_one_layer_sees_what_a_fresh_read_of_the_kept_tokens_would():
    model = tiny_model(vocab_size=512, num_hidden_layers=1)
    ids, stream = random_ids(300), Stream(Bridge(model, window=256))
    stream.read(ids[:, :6])
    logits = stream.fork(keep=50).logits(ids[:, 6:], last=44)
    close(logits, model(torch.cat([ids[:, :6], ids[:, 206:]], dim=1)).logits[:, -44:])


def test_spliced_keys_and_values_stand_in_for_reading_them(bridge):
    if bridge.recurrent:
        pytest.skip("recurrent layers must read a passage")
    prefix, passage, question = random_ids(60).split([5, 25, 30], dim=1)
    stream = Stream(bridge)
    stream.read(prefix)
    stored = flushes(stream, passage).expand(2, -1, -1, -1, -1, -1)
    stream.splice(stored, lengths=[25, 21])
    logits = stream.fork().logits(question[:, :9].expand(2, -1))
    for found, length in zip(logits, (25, 21), strict=True):
        whole = torch.cat([prefix, passage[:, :length], question[:, :9]], dim=1)
        close(found, bridge.model(whole).logits[0, -9:])


def test_generation_runs_past_the_window_and_leaves_the_model_as_it_was(bridge):
    model = bridge.model.train()
    before = model.config._attn_implementation, set(vars(model))
    written = continuing(Stream(bridge)).generate(
        random_ids(1100), min_new_tokens=70, max_new_tokens=70, do_sample=False
    )
    assert written.shape == (1, 1170)
    assert (model.config._attn_implementation, set(vars(model))) == before
    assert model.training
    assert not any(module._forward_pre_hooks or "forward" in vars(module) for module in model.modules())
    model.eval()


@pytest.mark.parametrize(
    ("family", "changes"),
    [("rwkv", {"attention_hidden_size": 32}), ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1})],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(family, changes):
    model = tiny_model(family, vocab_size=512, **changes)
    with pytest.raises(ModelError, match=type(model).__name__):
        Bridge(model, window=256)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lone_tokens_products_are_torchs(dtype):
    torch.manual_seed(0)
    for linear in torch.nn.Linear(1024, 5001, dtype=dtype), torch.nn.Linear(32, 8, bias=False, dtype=dtype):
        x = torch.randn(1, 1, linear.in_features, dtype=dtype)
        with torch.inference_mode():
            with for_a_lone_token([linear], dtype):
                found = linear(x)
            torch.testing.assert_close(found, linear(x), atol=1e-3, rtol=0.01)
