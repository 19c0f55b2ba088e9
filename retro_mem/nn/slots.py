"""What the memory layers share: queries for each head, and a weighted sum of the values in the slots that they pick."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, embedding_bag

from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count

MOST_SLOTS = 1 << 30


class SlotMemory(nn.Module, ABC):
    """[..., dim] to the same. With `sparse`, the tables' gradients are sparse, which `MixedAdamW` takes."""

    def __init__(self, dim: int, slots: int, k: int, heads: int, key_dim: int, sparse: bool) -> None:
        super().__init__()
        self.dim, self.slots = as_count(dim, "dim", 1 << 16), as_count(slots, "slots", MOST_SLOTS)
        self.k, self.heads = as_count(k, "k", min(slots, 1024)), as_count(heads, "heads", 256)
        self.key_dim, self.sparse = as_count(key_dim, "key_dim", 4096), sparse
        self.query = nn.Linear(dim, heads * key_dim, bias=False)
        self.norm = nn.BatchNorm1d(heads * key_dim, affine=False)  # spreads the queries over the keys
        self.values = nn.Parameter(torch.empty(slots, dim))

    def forward(self, x: Tensor) -> Tensor:
        weights, slots = self.select(x)
        return self._summed(weights, slots).view(x.shape).to(x.dtype)

    def select(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each of N inputs, the weights and the slots that it reads: [N, heads, k], or more after inserts."""
        scores, slots = self._best(self._queries(x, self.training))
        return scores.softmax(-1), slots

    @abstractmethod
    def _best(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Scores and slots [N, heads, k] for queries [N, heads, key_dim]."""

    def _queries(self, x: Tensor, learning: bool) -> Tensor:
        """The batch's statistics only ever reach later batches, so that no token hears of those after it."""
        if x.shape[-1:] != (self.dim,):
            raise InvalidInput(f"The input must have shape [..., {self.dim}], not {list(x.shape)}.")
        raw, norm = self.query(x.reshape(-1, self.dim)), self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        queries = batch_norm(raw, norm.running_mean.clone(), norm.running_var.clone())
        if learning and len(raw) > 1:
            batch_norm(raw.detach(), norm.running_mean, norm.running_var, training=True)
        return queries.unflatten(1, (self.heads, self.key_dim))

    def _summed(self, weights: Tensor, slots: Tensor) -> Tensor:
        weights = weights.flatten(1).to(self.values.dtype)
        return embedding_bag(slots.flatten(1), self.values, per_sample_weights=weights, mode="sum", sparse=self.sparse)
