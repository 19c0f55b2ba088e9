"""The interface of a rule, and the arithmetic that its chunk-parallel forms share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count

Tensors = dict[str, Tensor]


class Gates(NamedTuple):
    """For each token [B, H, T]: how strongly it is written, and the logs of what is kept of the state and momentum."""

    rate: Tensor
    log_decay: Tensor
    log_momentum: Tensor

    @staticmethod
    def constant(k: Tensor, rate: float = 1, decay: float = 1, momentum: float = 0.5) -> "Gates":
        """For keys [B, H, T, D]."""
        return Gates(*(torch.full_like(k[..., 0], value) for value in (rate, math.log(decay), math.log(momentum))))


class State(NamedTuple):
    """Tensors that start [B, H], after `seen` tokens. It is never changed in place."""

    tensors: Tensors
    seen: int = 0


Form = Callable[[Tensors, Tensor, Tensor, Tensor, Gates], tuple[Tensor, Tensors]]


class Rule(nn.Module, ABC):
    """Queries, keys and values are [B, H, T, D]. Queries may have more dimensions in front, and outputs then do too.

    The output at t has seen the pairs up to t. Tokens are counted off in blocks of `block`, which is the chunk of the
    parallel form. What is not linear in the state is taken as it was at the block's start, in both forms alike.
    """

    def __init__(self, heads: int, dim: int, block: int) -> None:
        super().__init__()
        self.heads, self.dim = as_count(heads, "heads", 1024), as_count(dim, "dim", 4096)
        self.block = as_count(block, "block", 4096)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates | None = None, state: State | None = None
    ) -> tuple[Tensor, State]:
        """The chunk-parallel form. Returns the outputs and the state to go on from."""
        return self._run(q, k, v, gates, state, stepwise=False)

    def steps(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates | None = None, state: State | None = None
    ) -> tuple[Tensor, State]:
        """The same, one token at a time."""
        return self._run(q, k, v, gates, state, stepwise=True)

    @abstractmethod
    def initial(self, k: Tensor) -> Tensors:
        """For the rows, dtype and device of some keys."""

    @abstractmethod
    def read(self, state: Tensors, q: Tensor) -> Tensor:
        """The fit's value for each query."""

    @abstractmethod
    def write(self, state: Tensors, k: Tensor, v: Tensor, gates: Gates) -> Tensors:
        """One token: T is 1."""

    @abstractmethod
    def chunk(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        """Tokens of one block."""

    def new_block(self, state: Tensors) -> Tensors:
        return state

    def fused(self, q: Tensor) -> Form | None:
        """A kernel for any number of tokens, if there is one for such queries. It may compute in bfloat16."""
        return None

    def _step(self, state: Tensors, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> tuple[Tensor, Tensors]:
        state = self.write(state, k, v, gates)
        return self.read(state, q), state

    def _run(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates | None, state: State | None, stepwise: bool
    ) -> tuple[Tensor, State]:
        if k.ndim != 4 or (k.shape[1], k.shape[3]) != (self.heads, self.dim) or not q.shape[-4:] == k.shape == v.shape:
            shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
            raise InvalidInput(f"Queries, keys and values must be [B, {self.heads}, T, {self.dim}], not {shapes}.")
        # Sums over many tokens, and solves, need more than 16 bits.
        dtype, given, count = torch.promote_types(v.dtype, torch.float32), v.dtype, k.shape[2]
        halved = given == torch.bfloat16 or (q.is_cuda and torch.is_autocast_enabled("cuda"))
        with torch.autocast(k.device.type, enabled=False):
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
            gates = Gates.constant(k) if gates is None else Gates(*(gate.to(dtype) for gate in gates))
            tensors, seen = state or State(self.initial(k))
            form = self._step if stepwise or count == 1 else self.fused(q) if halved else None
            sizes = [1] * count if stepwise else [count] if form else sizes_within(count, seen, self.block)
            pieces = [x.split(sizes, dim=-2) for x in (q, k, v)] + [gate.split(sizes, dim=-1) for gate in gates]
            outputs = []
            for some_q, some_k, some_v, *some_gates in zip(*pieces, strict=True):
                tensors = tensors if seen % self.block else self.new_block(tensors)
                output, tensors = (form or self.chunk)(tensors, some_q, some_k, some_v, Gates(*some_gates))
                outputs.append(output)
                seen += some_k.shape[2]
        return torch.cat(outputs or [q], dim=-2).to(given), State(tensors, seen)


def sizes_within(count: int, seen: int, period: int) -> list[int]:
    """Cuts `count` tokens, which follow `seen` others, at each multiple of the period."""
    first = min(count, -seen % period)
    whole, rest = divmod(count - first, period)
    return [size for size in [first, *[period] * whole, rest] if size]


def decays(log_kept: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at each t of the start [..., T, 1], and of what came at s [..., T, S]: none if s is later."""
    total, count = log_kept.cumsum(-1)[..., None], log_kept.shape[-1]
    later = torch.full((count, count), -torch.inf, dtype=total.dtype, device=total.device).triu_(1)
    return total.exp(), (total - total.mT + later).exp()


def huber_weights(errors: Tensor, threshold: float) -> Tensor:
    """[..., 1]: the gradient of the Huber loss of an error's length, as a share of that of the L2 loss."""
    return threshold * errors.square().sum(-1, keepdim=True).clamp(min=threshold**2).rsqrt()


def checked_size(value: float, name: str) -> float:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise InvalidInput(f"{name} must be a number above 0, not {value!r}.")
    return value


def checked_huber(threshold: float | None) -> float | None:
    """None is the L2 loss."""
    return None if threshold is None else checked_size(threshold, "huber")


def checked_flag(decay: bool) -> bool:
    if not isinstance(decay, bool):
        raise InvalidInput(f"decay must be true or false, not {decay!r}.")
    return decay
