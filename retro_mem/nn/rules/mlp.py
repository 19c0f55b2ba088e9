"""What Titans and ATLAS share: a memory that is a small MLP, changed by gradients with momentum."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from retro_mem.indexers.inputs import as_count
from retro_mem.nn.rules.base import Gates, Rule, Tensors, checked_huber, checked_size, huber_weights

LAYERS = "up", "down"


class MlpRule(Rule):
    """The fit is silu(k·up)·down. The state holds each matrix's change from its learned start, to which it decays.

    `persistent` learned pairs are written before the first token.
    """

    def __init__(
        self, heads: int, dim: int, width: int, step: float, persistent: int, huber: float | None, block: int
    ) -> None:
        super().__init__(heads, dim, block)
        hidden = dim * as_count(width, "width", 64)
        self.step, self.huber = checked_size(step, "step"), checked_huber(huber)
        self.up, self.down = (
            nn.Parameter(torch.empty(heads, dim, hidden)),
            nn.Parameter(torch.empty(heads, hidden, dim)),
        )
        count = persistent and as_count(persistent, "persistent", 1024)
        self.persistent = nn.Parameter(torch.empty(2, 1, heads, count, dim)) if count else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.up)  # for keys of unit length
        nn.init.normal_(self.down, std=0.1 / self.down.shape[1] ** 0.5)
        if self.persistent is not None:
            nn.init.normal_(self.persistent, std=0.1 / self.dim**0.5)

    def initial(self, k: Tensor) -> Tensors:
        state = self._blank(k)
        if self.persistent is not None:
            keys, values = self.persistent.to(k.dtype).expand(2, len(k), -1, -1, -1)
            state = self.chunk(state, keys, keys, values, Gates.constant(keys))[1]
        return state

    def new_block(self, state: Tensors) -> Tensors:
        return state | {f"{layer}_anchor": state[layer] for layer in LAYERS}

    def read(self, state: Tensors, q: Tensor) -> Tensor:
        return self._hidden(q @ (self._start("up", q) + state["up"])) @ (self._start("down", q) + state["down"])

    def _blank(self, k: Tensor) -> Tensors:
        zeros = {layer: k.new_zeros(len(k), *getattr(self, layer).shape) for layer in LAYERS}
        return self.new_block(zeros | {f"{layer}_momentum": zeros[layer] for layer in LAYERS})

    def _start(self, layer: str, like: Tensor) -> Tensor:
        matrix: Tensor = getattr(self, layer)
        return matrix.to(like.dtype)

    def _hidden(self, x: Tensor) -> Tensor:
        """Of about unit length, so that a step means the same at any width."""
        return silu(x) * (3 / x.shape[-1]) ** 0.5

    def _descents(self, state: Tensors, k: Tensor, v: Tensor, rate: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """For each matrix x and g, such that xᵀg is a pair's step down the gradient at the block's start."""
        up, down = (self._start(layer, k) + state[f"{layer}_anchor"] for layer in LAYERS)
        hidden = self._hidden(inner := k @ up)
        errors = v - hidden @ down
        errors = rate[..., None] * (errors if self.huber is None else errors * huber_weights(errors, self.huber))
        slope = (gate := inner.sigmoid()) * (1 + inner * (1 - gate)) * (3 / inner.shape[-1]) ** 0.5
        return {"up": (k, errors @ down.mT * slope), "down": (hidden, errors)}
