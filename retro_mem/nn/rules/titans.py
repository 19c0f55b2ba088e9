"""Titans (Behrouz et al. 2024): an MLP memory that follows its surprise, with momentum and forgetting."""

from torch import Tensor

from retro_mem.nn.rules.base import Gates, Tensors, decays
from retro_mem.nn.rules.mlp import LAYERS, MlpRule


class Titans(MlpRule):
    """M ← momentum · M - step · rate · gradient, then W ← decay · W + M."""

    def __init__(
        self,
        heads: int,
        dim: int,
        width: int = 2,
        step: float = 0.1,
        persistent: int = 4,
        huber: float | None = None,
        block: int = 16,
    ) -> None:
        super().__init__(heads, dim, width, step, persistent, huber, block)

    def write(self, state: Tensors, k: Tensor, v: Tensor, gates: Gates) -> Tensors:
        state = dict(state)
        for layer, (x, g) in self._descents(state, k, v, self.step * gates.rate).items():
            momentum = gates.log_momentum.exp()[..., None] * state[f"{layer}_momentum"] + x.mT @ g
            state[f"{layer}_momentum"] = momentum
            state[layer] = gates.log_decay.exp()[..., None] * state[layer] + momentum
        return state

    def chunk(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        """Every step has rank one, so no token's weights need be formed to read them."""
        descents, new = self._descents(state, k, v, self.step * gates.rate), dict(state)
        (of_weights, carried), (of_momentum, moved) = decays(gates.log_decay), decays(gates.log_momentum)
        from_momentum, from_steps = carried @ of_momentum, carried @ moved
        for layer in LAYERS:
            (x, g), weights, momentum = descents[layer], state[layer], state[f"{layer}_momentum"]
            q = self._hidden(q) if layer == "down" else q
            before = q @ self._start(layer, q) + of_weights * (q @ weights) + from_momentum * (q @ momentum)
            q = before + (q @ x.mT * from_steps) @ g
            kept = of_weights[..., -1:, :] * weights + from_momentum[..., -1:, :] * momentum
            new[layer] = kept + (x.mT * from_steps[..., -1:, :]) @ g
            new[f"{layer}_momentum"] = of_momentum[..., -1:, :] * momentum + (x.mT * moved[..., -1:, :]) @ g
        return q, new
