"""Product-key memory (Lample et al. 2019): each key is a pair of half keys, so the best of N cost O(√N)."""

import math

import torch
from torch import Tensor, nn

from retro_mem.errors import InvalidInput
from retro_mem.nn.slots import SlotMemory


class ProductKeyMemory(SlotMemory):
    """The search is exact. Unless `slots` is a square, the last few pairs of halves share the first slots' values."""

    def __init__(
        self, dim: int, slots: int, k: int = 16, heads: int = 4, key_dim: int = 32, sparse: bool = True
    ) -> None:
        super().__init__(dim, slots, k, heads, key_dim, sparse)
        if key_dim % 2:
            raise InvalidInput(f"key_dim must be even, not {key_dim}.")
        self.halves = nn.Parameter(torch.empty(2 * heads, key_dim // 2, math.isqrt(slots - 1) + 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.halves, std=(2 / self.key_dim) ** 0.5)
        nn.init.normal_(self.values, std=self.dim**-0.5)

    def _best(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        k = min(self.k, side := self.halves.shape[2])
        scores = queries.reshape(len(queries), 2 * self.heads, self.key_dim // 2).transpose(0, 1) @ self.halves
        scores, halves = (x.transpose(0, 1).unflatten(1, (self.heads, 2)) for x in scores.topk(k))
        # Of two sorted lists, the pair of ranks i and j can be among the best k only if (i + 1)(j + 1) <= k.
        ranks = torch.arange(1, k + 1, device=queries.device)
        rows, columns = (ranks[:, None] * ranks <= self.k).nonzero().T
        best, pairs = (scores[:, :, 0, rows] + scores[:, :, 1, columns]).topk(self.k, sorted=False)
        slots = halves[:, :, 0].gather(2, rows[pairs]) * side + halves[:, :, 1].gather(2, columns[pairs])
        return best, slots % self.slots
