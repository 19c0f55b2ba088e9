"""Linear attention (Katharopoulos et al. 2020): least squares, as if the keys' features were orthonormal."""

import torch
from torch import Tensor

from retro_mem.errors import InvalidInput
from retro_mem.nn.rules import fla
from retro_mem.nn.rules.base import Form, Gates, Rule, Tensors, checked_flag, decays


def _products(x: Tensor) -> Tensor:
    """Features whose inner product is the square of the vectors' own."""
    rows, columns = torch.triu_indices(x.shape[-1], x.shape[-1], 1, device=x.device)
    picks = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)  # indexing x would have a slow gradient
    return torch.cat([x.square(), (2**0.5 * x @ picks[rows].T) * (x @ picks[columns].T)], dim=-1)


FEATURES = {"identity": lambda x: x, "relu": torch.relu, "polynomial": _products}


class LinearAttention(Rule):
    """S ← decay · S + rate · φ(k)ᵀv, and the output is φ(q)·S."""

    def __init__(self, heads: int, dim: int, features: str = "identity", decay: bool = False, block: int = 64) -> None:
        super().__init__(heads, dim, block)
        if features not in FEATURES:
            raise InvalidInput(f"There are no features {features!r}. Use one of {', '.join(FEATURES)}.")
        self.features, self.decay = features, checked_flag(decay)
        self._width = dim * (dim + 1) // 2 if features == "polynomial" else dim

    def _phi(self, x: Tensor) -> Tensor:
        features: Tensor = FEATURES[self.features](x)
        return features

    def initial(self, k: Tensor) -> Tensors:
        return {"fit": k.new_zeros(len(k), self.heads, self._width, self.dim)}

    def read(self, state: Tensors, q: Tensor) -> Tensor:
        return self._phi(q) @ state["fit"]

    def write(self, state: Tensors, k: Tensor, v: Tensor, gates: Gates) -> Tensors:
        fit = state["fit"] * gates.log_decay.exp()[..., None] if self.decay else state["fit"]
        return {"fit": fit + self._phi(k).mT @ (gates.rate[..., None] * v)}

    def chunk(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        return accumulate(state["fit"], self._phi(q), self._phi(k), gates.rate[..., None] * v, self._kept(gates))

    def _kept(self, gates: Gates) -> tuple[Tensor, Tensor] | None:
        return decays(gates.log_decay) if self.decay else None

    def fused(self, q: Tensor) -> Form | None:
        return self._on_gpu if fla.serves(q, self._width) else None

    def _on_gpu(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        inputs = state["fit"], self._phi(q), self._phi(k), gates.rate[..., None] * v
        output, fit = fla.call("simple_gla", *inputs, g=gates.log_decay * self.decay)
        return output, {"fit": fit}


def accumulate(
    fit: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensors]:
    """Adds kᵀv for each token of a chunk, and reads after each. `kept` is from `decays`."""
    if kept is None:
        return q @ fit + (q @ k.mT).tril() @ v, {"fit": fit + k.mT @ v}
    of_start, of_token = kept
    output = of_start * (q @ fit) + (q @ k.mT * of_token) @ v
    return output, {"fit": of_start[..., -1:, :] * fit + (k.mT * of_token[..., -1:, :]) @ v}
