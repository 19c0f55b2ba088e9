"""ATLAS (Behrouz et al. 2025): an MLP memory fitted to a sliding window of pairs, by Muon steps."""

import torch
from torch import Tensor

from retro_mem.indexers.inputs import as_count
from retro_mem.nn.rules.base import Gates, Tensors, decays
from retro_mem.nn.rules.mlp import LAYERS, MlpRule

_NEWTON_SCHULZ, _ROUNDS = (3.4445, -4.775, 2.0315), 5


def orthogonalized(x: Tensor) -> Tensor:
    """Matrices with their singular values brought near 1 (Jordan et al. 2024). Zero stays zero."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalized(x.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = x * (x.square().sum((-2, -1), keepdim=True) + 1e-6).rsqrt()
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Atlas(MlpRule):
    """M ← momentum · M - the gradient over the last `window` pairs, each by its rate; W ← decay · W + step · NS(M)."""

    def __init__(
        self,
        heads: int,
        dim: int,
        width: int = 2,
        step: float = 0.05,
        window: int = 4,
        persistent: int = 0,
        huber: float | None = None,
        block: int = 16,
    ) -> None:
        super().__init__(heads, dim, width, step, persistent, huber, block)
        self.window = as_count(window, "window", 1024)

    def _blank(self, k: Tensor) -> Tensors:
        return super()._blank(k) | {"pairs": k.new_zeros(len(k), self.heads, self.window - 1, 2 * self.dim + 1)}

    def _windowed(
        self, state: Tensors, k: Tensor, v: Tensor, gates: Gates
    ) -> tuple[dict[str, tuple[Tensor, Tensor]], Tensors]:
        """The descents of the window's older pairs and the new ones, and the state with its window moved on."""
        pairs = torch.cat([state["pairs"], torch.cat([k, v, gates.rate[..., None]], dim=-1)], dim=2)
        keys, values, rate = pairs.split(self.dim, dim=-1)
        return self._descents(state, keys, values, rate[..., 0]), state | {"pairs": pairs[:, :, k.shape[2] :]}

    def write(self, state: Tensors, k: Tensor, v: Tensor, gates: Gates) -> Tensors:
        descents, state = self._windowed(state, k, v, gates)
        for layer, (x, g) in descents.items():
            momentum = gates.log_momentum.exp()[..., None] * state[f"{layer}_momentum"] + x.mT @ g
            state[f"{layer}_momentum"] = momentum
            state[layer] = gates.log_decay.exp()[..., None] * state[layer] + self.step * orthogonalized(momentum)
        return state

    def chunk(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        """Each token's momentum is formed, and all are orthogonalized at once."""
        (descents, state), count = self._windowed(state, k, v, gates), k.shape[2]
        (of_weights, carried), (of_momentum, moved) = decays(gates.log_decay), decays(gates.log_momentum)
        in_window = k.new_ones(count, count + self.window - 1).triu().tril(self.window - 1)
        for layer in LAYERS:
            (x, g), weights = descents[layer], state[layer][:, :, None]
            momenta = (x.mT[:, :, None] * (moved @ in_window)[..., None, :]) @ g[:, :, None]  # [B, H, T, in, out]
            momenta = momenta + of_momentum[..., None] * state[f"{layer}_momentum"][:, :, None]
            steps = (carried @ orthogonalized(momenta).flatten(-2)).view_as(momenta)
            weights = of_weights[..., None] * weights + self.step * steps
            q = self._hidden(q) if layer == "down" else q
            q = q @ self._start(layer, q) + (q[..., None, :] @ weights)[..., 0, :]
            state |= {layer: weights[:, :, -1], f"{layer}_momentum": momenta[:, :, -1]}
        return q, state
