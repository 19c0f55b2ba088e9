"""The delta rule (Schlag et al. 2021), and its gated form (Yang et al. 2025): a gradient step for each pair."""

import torch
from torch import Tensor

from retro_mem.nn.rules import fla
from retro_mem.nn.rules.base import Form, Gates, Rule, Tensors, checked_flag, checked_huber, decays, huber_weights
from retro_mem.nn.rules.linear import accumulate


class DeltaRule(Rule):
    """S ← decay · S, then S ← S + rate · kᵀ(v - kS). Keys should be of unit length, and rates at most 1.

    With `huber`, a pair whose error at the block's start is longer than that gets a rate smaller in proportion.
    """

    def __init__(self, heads: int, dim: int, decay: bool = False, huber: float | None = None, block: int = 64) -> None:
        super().__init__(heads, dim, block)
        self.decay, self.huber = checked_flag(decay), checked_huber(huber)

    def initial(self, k: Tensor) -> Tensors:
        return self.new_block({"fit": k.new_zeros(len(k), self.heads, self.dim, self.dim)})

    def new_block(self, state: Tensors) -> Tensors:
        return state if self.huber is None else state | {"anchor": state["fit"]}

    def read(self, state: Tensors, q: Tensor) -> Tensor:
        return q @ state["fit"]

    def write(self, state: Tensors, k: Tensor, v: Tensor, gates: Gates) -> Tensors:
        fit = state["fit"] * gates.log_decay.exp()[..., None] if self.decay else state["fit"]
        return state | {"fit": fit + k.mT @ (self._rates(state, k, v, gates) * (v - k @ fit))}

    def chunk(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        """Each token's correction depends on the earlier ones linearly, so one triangular solve gives them all."""
        rates, kept = self._rates(state, k, v, gates), decays(gates.log_decay) if self.decay else None
        known, overlaps = k @ state["fit"], rates * k @ k.mT
        if kept is not None:
            known, overlaps = kept[0] * known, kept[1] * overlaps
        corrections = torch.linalg.solve_triangular(overlaps, rates * (v - known), upper=False, unitriangular=True)
        output, new = accumulate(state["fit"], q, k, corrections, kept)
        return output, state | new

    def _rates(self, state: Tensors, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
        rates = gates.rate[..., None]
        return rates if self.huber is None else rates * huber_weights(v - k @ state["anchor"], self.huber)

    def fused(self, q: Tensor) -> Form | None:
        return self._on_gpu if self.huber is None and fla.serves(q, self.dim) else None

    def _on_gpu(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        log_decay = gates.log_decay * self.decay
        output, fit = fla.call("gated_delta_rule", state["fit"], q, k, v, g=log_decay, beta=gates.rate)
        return output, {"fit": fit}
