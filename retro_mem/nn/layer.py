"""A layer in place of attention: a rule's fixed state, and a store of the pairs from before each context reset."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, gumbel_softmax, logsigmoid, normalize, rms_norm

from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count
from retro_mem.nn.pairs import Pairs, flushed
from retro_mem.nn.rules import Gates, State, make_rule
from retro_mem.nn.rules.base import sizes_within

RETURNS = "gate", "gumbel", "pairs"
_CONVOLVED = 4  # tokens
_GATES = 4  # rate, decay, momentum, and the store's share


@dataclass(frozen=True)
class Past:
    """What a layer keeps between calls. `waiting` [B, H, T, 2D] is the pairs since the last reset."""

    tail: Tensor | None = None
    state: State | None = None
    waiting: Tensor | None = None
    store: Pairs | None = None
    spills: bool = True
    """Whether the store goes to disk when it outgrows RAM. If not, it drops its oldest pairs."""


class RegressionMemory(nn.Module):
    """[B, T, dim] to the same, and the `Past` to go on from.

    Every `context` tokens, the `flush_share` of their pairs that the state recalls worst goes to the store. A query
    fetches `k` of those, which come back as `store` says: through a "gate", by "gumbel" routing, or as auxiliary
    "pairs" in the regression. With None there is no store.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        rule: str = "gated-delta",
        *,
        store: str | None = "gate",
        context: int = 64,
        k: int = 4,
        flush_share: float = 1.0,
        clears_state: bool = False,
        pairs_in_ram: int = 8192,
        **rule_options: Any,
    ) -> None:
        super().__init__()
        if as_count(dim, "dim", 1 << 16) % as_count(heads, "heads", 1024):
            raise InvalidInput(f"The width of {dim} must be a multiple of the {heads} heads.")
        if store not in (*RETURNS, None):
            raise InvalidInput(f"store must be {', '.join(RETURNS)} or None, not {store!r}.")
        if not 0 < flush_share <= 1:
            raise InvalidInput(f"flush_share must lie in (0, 1], not {flush_share!r}.")
        self.heads, self.store, self.flush_share, self.clears_state = heads, store, flush_share, clears_state
        self.context, self.k = as_count(context, "context", 1 << 24), as_count(k, "k", 1024)
        self.pairs_in_ram = as_count(pairs_in_ram, "pairs_in_ram", 1 << 31)
        self.rule = make_rule(rule, heads, dim // heads, **rule_options)
        self.project, self.output = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.gates = nn.Linear(dim, _GATES * heads)
        self.filters = nn.Parameter(torch.empty(3 * dim, 1, _CONVOLVED))
        # For each head: the log of how sharply cosines are told apart, and the cosine from which a pair is trusted.
        self.log_sharpness, self.trusted = (nn.Parameter(torch.empty(heads, 1, 1)) for _ in range(2))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """It starts as an induction head: a token's query matches the key of whatever followed that token before."""
        q, k, _ = self.project.weight.chunk(3)
        k.copy_(q)
        q, k, v = nn.init.normal_(self.filters, std=0.02).chunk(3)
        q[..., -1] = k[..., -2] = v[..., -1] = 1
        nn.init.normal_(self.gates.weight, std=0.02)
        _, decay, _, _ = nn.init.zeros_(self.gates.bias).chunk(_GATES)
        decay.copy_(torch.linspace(6, 3, self.heads))  # half-lives from 280 tokens down to 14
        nn.init.constant_(self.log_sharpness, math.log(12))
        nn.init.constant_(self.trusted, 0.6)

    def forward(self, x: Tensor, past: Past | None = None) -> tuple[Tensor, Past]:
        past, projected = past or Past(), self.project(x).mT
        tail = projected.new_zeros(*projected.shape[:2], _CONVOLVED - 1) if past.tail is None else past.tail
        projected = torch.cat([tail.to(projected.dtype), projected], dim=2)
        past = replace(past, tail=projected[..., 1 - _CONVOLVED :])
        mixed = conv1d(projected, self.filters, groups=len(self.filters))
        q, k, v = normalize(mixed.unflatten(1, (3, self.heads, -1)).permute(1, 0, 2, 4, 3).contiguous(), dim=-1)
        rate, decay, momentum, share = self.gates(x).unflatten(2, (_GATES, -1)).permute(2, 0, 3, 1)

        seen, outputs = past.state.seen if past.state else 0, []
        resets = self.store is not None or self.clears_state
        sizes = sizes_within(x.shape[1], seen, self.context) if resets else [x.shape[1]]
        parts = q, k, v, share, rate.sigmoid(), logsigmoid(decay), logsigmoid(momentum)
        for q, k, v, share, *gates in zip(*(part.split(sizes, dim=2) for part in parts), strict=True):
            output, state = self._answer(q, k, v, Gates(*gates), share[..., None], past)
            past = self._moved_on(past, state, torch.cat([k, v], dim=-1))
            outputs.append(output)
        return self.output(torch.cat(outputs, dim=2).transpose(1, 2).flatten(2)), past

    def _answer(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, share: Tensor, past: Past) -> tuple[Tensor, State]:
        """For tokens between two resets."""
        if past.store is None:
            fitted, state = self.rule(q, k, v, gates, past.state)
            return _unit(fitted), state
        routed = self._route(share) if self.store == "gumbel" else None
        wanted = None if routed is None or self.training else routed[..., 0] > 0
        keys, values = past.store.nearest(q, self.k, wanted).chunk(2, dim=-1)  # [B, H, T, k, D]
        cosines = (keys * q[..., None, :]).sum(-1)
        logits = self.log_sharpness.exp() * (cosines - self.trusted)
        if self.store == "pairs":
            fitted, state = self.rule(torch.cat([q[None], keys.movedim(3, 0)]), k, v, gates, past.state)
            errors = values - fitted[1:].movedim(0, 3)
            return _unit(fitted[0] + _refitted(cosines, keys, errors, logits + share)), state
        fitted, state = self.rule(q, k, v, gates, past.state)
        recalled = (logits.softmax(-1)[..., None] * values).sum(-2)
        gate = (share + logits.logsumexp(-1, keepdim=True)).sigmoid() if routed is None else routed
        return (1 - gate) * _unit(fitted) + gate * _unit(recalled), state

    def _route(self, share: Tensor) -> Tensor:
        """1 for the store and 0 for the state, chosen before any search. In training it is drawn, with a gradient."""
        if not self.training:
            return (share > 0).to(share.dtype)
        return gumbel_softmax(torch.cat([share, torch.zeros_like(share)], dim=-1), hard=True)[..., :1]

    def _moved_on(self, past: Past, state: State, pairs: Tensor) -> Past:
        waiting = None if self.store is None else pairs if past.waiting is None else torch.cat([past.waiting, pairs], 2)
        if state.seen % self.context:
            return replace(past, state=state, waiting=waiting)
        if waiting is not None:
            past = replace(past, store=flushed(past.store, self._worst(waiting, state), self.pairs_in_ram, past.spills))
        return replace(past, state=None if self.clears_state else state, waiting=None)

    def _worst(self, pairs: Tensor, state: State) -> Tensor:
        if self.flush_share == 1:
            return pairs
        with torch.no_grad(), torch.autocast(pairs.device.type, enabled=False):
            keys, values = pairs.to(torch.promote_types(pairs.dtype, torch.float32)).chunk(2, dim=-1)
            agreement = (normalize(self.rule.read(state.tensors, keys), dim=-1) * values).sum(-1)
        worst = agreement.topk(math.ceil(self.flush_share * pairs.shape[2]), largest=False).indices
        return pairs.take_along_dim(worst[..., None], dim=2)


def _unit(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=1e-4)


def _refitted(cosines: Tensor, keys: Tensor, errors: Tensor, log_weights: Tensor) -> Tensor:
    """What a query's output gains when the fit moves, by weighted ridge regression, to take in its own pairs."""
    with torch.autocast(keys.device.type, enabled=False):
        keys = keys.to(dtype := torch.promote_types(keys.dtype, torch.float32))
        gram = keys @ keys.mT + torch.diag_embed(0.01 + (-log_weights.to(dtype)).clamp(max=20).exp())
        shares: Tensor = torch.linalg.solve(gram, cosines.to(dtype))
    return (shares[..., None].to(errors.dtype) * errors).sum(-2)
