"""Mesa (von Oswald et al. 2023): after every token, the exact ridge regression on all pairs so far."""

import math

import torch
from torch import Tensor, nn

from retro_mem.nn.rules.base import Gates, Rule, Tensors, checked_flag, checked_size, decays


class Mesa(Rule):
    """The output is q·(Σ w kᵀk + λI)⁻¹·Σ w kᵀv, where w is the rate. λ starts at `ridge`, and each head learns it.

    With `decay`, w also has all the decay since its pair came, up to the start of the present block.
    """

    def __init__(self, heads: int, dim: int, ridge: float = 0.25, decay: bool = False, block: int = 64) -> None:
        super().__init__(heads, dim, block)
        self.decay, self._ridge = checked_flag(decay), checked_size(ridge, "ridge")
        self.log_ridge = nn.Parameter(torch.empty(heads, 1, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.log_ridge, math.log(self._ridge))

    def initial(self, k: Tensor) -> Tensors:
        """Σ w kᵀk beside Σ w kᵀv."""
        sums = k.new_zeros(len(k), self.heads, self.dim, 2 * self.dim)
        return {"sums": sums, "decayed": sums} if self.decay else {"sums": sums}

    def new_block(self, state: Tensors) -> Tensors:
        return state | {"sums": state["decayed"]} if self.decay else state

    def read(self, state: Tensors, q: Tensor) -> Tensor:
        fit: Tensor = torch.linalg.solve(self._ridged(state), state["sums"][..., self.dim :])
        return q @ fit

    def write(self, state: Tensors, k: Tensor, v: Tensor, gates: Gates) -> Tensors:
        keys, pairs = (gates.rate[..., None] * k).mT, torch.cat([k, v], dim=-1)
        new = {"sums": state["sums"] + keys @ pairs}
        if self.decay:
            of_start, of_token = (kept[..., -1:, :] for kept in decays(gates.log_decay))
            new["decayed"] = of_start * state["decayed"] + (keys * of_token) @ pairs
        return new

    def chunk(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        """By Woodbury's identity. The leading rows of a Cholesky factor are those of the leading tokens alone."""
        root = gates.rate.clamp(min=1e-12).sqrt()[..., None]
        inverse, keys = torch.linalg.inv(self._ridged(state)), root * k
        fit, gains = inverse @ state["sums"][..., self.dim :], keys @ inverse
        factor = torch.linalg.cholesky(gains @ keys.mT + torch.eye(k.shape[2], dtype=k.dtype, device=k.device))
        both = torch.cat([gains, root * v - keys @ fit], dim=-1)
        gains, news = torch.linalg.solve_triangular(factor, both, upper=False).chunk(2, dim=-1)
        return q @ fit + (q @ gains.mT).tril() @ news, self.write(state, k, v, gates)

    def _ridged(self, state: Tensors) -> Tensor:
        sums = state["sums"][..., : self.dim]
        # Rounding in the sums must never outweigh λ, or they would stop being positive definite.
        least = 4 * torch.finfo(sums.dtype).eps * sums.detach().diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        ridge = torch.maximum(self.log_ridge.to(sums.dtype).exp(), least)
        return sums + ridge * torch.eye(self.dim, dtype=sums.dtype, device=sums.device)
