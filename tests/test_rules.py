import importlib.util

import pytest
import torch
from torch.nn.functional import logsigmoid, normalize

from retro_mem import InvalidInput
from retro_mem.nn import Gates, make_rule

VARIANTS = [
    ("linear", {}),
    ("linear", {"features": "relu", "decay": True}),
    ("linear", {"features": "polynomial"}),
    ("delta", {}),
    ("delta", {"huber": 0.5}),
    ("gated-delta", {}),
    ("gated-delta", {"huber": 0.5}),
    ("mesa", {}),
    ("mesa", {"decay": True}),
    ("titans", {}),
    ("titans", {"huber": 0.5, "persistent": 0}),
    ("atlas", {}),
    ("atlas", {"huber": 0.5, "window": 1, "persistent": 2}),
]
every_rule = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=lambda value: str(value).strip("{}"))


def drawn(tokens, dim=6, seed=0):
    torch.manual_seed(seed)
    q, k, v = normalize(torch.randn(3, 2, 2, tokens, dim, dtype=torch.float64), dim=-1)
    rate, decay, momentum = torch.randn(3, 2, 2, tokens, dtype=torch.float64)
    return [x.requires_grad_() for x in (q, k, v, rate.sigmoid(), logsigmoid(decay + 2), logsigmoid(momentum))]


def run(form, inputs, state=None):
    return form(*inputs[:3], Gates(*inputs[3:]), state)


@every_rule
def test_the_step_and_chunk_forms_agree_in_outputs_state_and_gradients(name, options):
    inputs, rule = drawn(21), make_rule(name, 2, 6, block=8, **options).double()
    found, weights = [], torch.randn_like(inputs[0])
    for form in rule, rule.steps:
        output, state = run(form, inputs)
        gradients = torch.autograd.grad((output * weights).sum(), [*inputs, *rule.parameters()], materialize_grads=True)
        found.append((output, state.tensors, gradients))
    torch.testing.assert_close(*found)


@every_rule
def test_any_cut_and_any_number_of_queries_give_the_same_outputs(name, options):
    inputs, rule = drawn(21, seed=1), make_rule(name, 2, 6, block=8, **options).double()
    whole, outputs, state = run(rule, inputs)[0], [], None
    for piece in zip(*(x.split([3, 1, 14, 3], dim=2) for x in inputs), strict=True):
        output, state = run(rule, [torch.stack([piece[1], piece[0]]), *piece[1:]], state)
        outputs.append(output[1])
    torch.testing.assert_close(torch.cat(outputs, dim=2), whole)
    torch.testing.assert_close(rule.read(state.tensors, inputs[0])[:, :, -1], whole[:, :, -1])


def test_mesa_is_the_weighted_ridge_solution_at_every_token():
    q, k, v, rate, *_ = inputs = drawn(20)
    output = run(make_rule("mesa", 2, 6, ridge=0.5, block=8).double(), inputs)[0]
    for t in range(20):
        root, prior = rate[..., : t + 1, None].sqrt(), (0.5**0.5 * torch.eye(6)).expand(2, 2, 6, 6)
        keys, values = (
            torch.cat([root * k[:, :, : t + 1], prior], 2),
            torch.cat([root * v[:, :, : t + 1], 0 * prior], 2),
        )
        torch.testing.assert_close(
            output[:, :, t : t + 1], q[:, :, t : t + 1] @ torch.linalg.lstsq(keys, values).solution
        )


def test_mesa_with_decay_weighs_each_pair_by_the_decay_since_it_came():
    q, k, v, rate, log_decay, _ = inputs = drawn(16)
    rule = make_rule("mesa", 2, 6, ridge=1, decay=True, block=8).double()
    weighted = k.mT * (rate * (log_decay.sum(-1, keepdim=True) - log_decay.cumsum(-1)).exp())[:, :, None]
    expected = q @ torch.linalg.solve(weighted @ k + torch.eye(6), weighted @ v)
    torch.testing.assert_close(rule.read(rule.new_block(run(rule, inputs)[1].tensors), q), expected)


def test_polynomial_features_weigh_by_the_squared_inner_product():
    q, k, v, *_ = drawn(9)
    torch.testing.assert_close(make_rule("linear", 2, 6, features="polynomial")(q, k, v)[0], (q @ k.mT).tril() ** 2 @ v)


@pytest.mark.parametrize("huber", [None, 0.3])
@pytest.mark.parametrize("name", ["delta", "titans"])
def test_a_step_goes_down_the_gradient_of_the_loss(name, huber):
    q, k, v, *_ = drawn(1)
    options = {"step": 1, "persistent": 0} if name == "titans" else {}
    rule = make_rule(name, 2, 6, huber=huber, **options).double()
    changes = {key: torch.zeros_like(x, requires_grad=True) for key, x in rule.initial(k).items()}
    lengths = (rule.read(changes, k) - v).norm(dim=-1)
    torch.nn.functional.huber_loss(lengths, 0 * lengths.detach(), "sum", delta=huber or 1e9).backward()
    after = rule(q, k, v)[1].tensors
    for key in ["up", "down"] if name == "titans" else ["fit"]:
        torch.testing.assert_close(after[key], -changes[key].grad)


def test_an_atlas_step_has_singular_values_near_its_size():
    q, k, v, *_ = drawn(12)
    rule = make_rule("atlas", 2, 6, step=1, window=12).double()
    before = rule(*(x[:, :, :11] for x in (q, k, v)))[1].tensors["down"]
    strengths = torch.linalg.svdvals(rule(q, k, v)[1].tensors["down"] - before)[..., :4]
    assert strengths.min() > 0.6 and strengths.max() < 1.3


@every_rule
def test_one_pair_over_and_over_stays_finite_under_autocast(name, options):
    x, rule = normalize(torch.ones(1, 2, 400, 6), dim=-1), make_rule(name, 2, 6, **options)
    with torch.autocast("cpu", torch.bfloat16):
        output = rule(*[x.bfloat16()] * 3)[0]
    assert output.dtype == torch.bfloat16 and output.isfinite().all()


@pytest.mark.parametrize(
    ("name", "options"), [("hebb", {}), ("linear", {"huber": 1}), ("delta", {"huber": 0}), ("mesa", {"decay": "no"})]
)
def test_a_wrong_rule_or_option_is_refused(name, options):
    with pytest.raises(InvalidInput):
        make_rule(name, 2, 6, **options)


@pytest.mark.skipif(not (torch.cuda.is_available() and importlib.util.find_spec("fla")), reason="needs a GPU and fla")
@pytest.mark.parametrize(("name", "options"), [("linear", {"decay": True}), ("delta", {}), ("gated-delta", {})])
def test_the_gpu_kernels_agree_with_the_step_form(name, options):
    inputs, rule = [x.float().cuda() for x in drawn(200, dim=64)], make_rule(name, 2, 64, **options).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        assert rule.fused(inputs[0]) is not None
        torch.testing.assert_close(run(rule, inputs)[0], run(rule.steps, inputs)[0], atol=0.02, rtol=0.02)
