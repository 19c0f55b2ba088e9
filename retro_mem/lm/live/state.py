"""The state tier of a softmax model: all that has left the window, summed into a fixed number of slots.

As in linear attention, each key head keeps S += φ(k)·[k, v, 1]. The feature map φ picks one slot, and follows the
text: the slots are a running clustering of the keys. So a rare key keeps a slot to itself, and common ones share.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SLOTS = 128
DECAY_TOKENS = 2048  # after this many, a token counts 1/e; so the counts never sum to more
_FOLDED_AT_ONCE = 64


@dataclass(frozen=True)
class State:
    """Each slot's mean key and value [..., G, slots, 2D], and how many tokens it counts for [..., G, slots]."""

    means: Tensor
    counts: Tensor

    @staticmethod
    def empty(like: Tensor) -> "State":
        """For tokens like [..., G, T, 2D]."""
        return State(like[..., :0, :], like[..., :0, 0])

    def folded(self, tokens: Tensor, metric: Tensor) -> "State":
        """With unrotated keys and values [..., G, T, 2D] added. Keys are compared through `metric` [..., G, D, D]."""
        state = self
        for part in tokens.nan_to_num(0, 0, 0).split(_FOLDED_AT_ONCE, dim=-2):
            decayed = (state.counts * math.exp(-part.shape[-2] / DECAY_TOKENS)).clamp_(min=1e-6)
            state = State(torch.cat([state.means, part], -2), torch.cat([decayed, torch.ones_like(part[..., 0])], -1))
            if state.counts.shape[-1] > SLOTS:
                state = state._merged(metric)
        return state

    def _merged(self, metric: Tensor) -> "State":
        """Slots that lie near a heavier one are cheap to merge. The dearest stay, and take in the rest."""
        counts, order = self.counts.sort(descending=True, stable=True)
        means = _rows(self.means, order)
        points = means[..., : metric.shape[-2]] @ metric
        points = points - points[..., :1, :]
        half_norms = 0.5 * points.square().sum(-1)
        nearness = (points @ points.mT).sub_(half_norms[..., None, :])  # half_norms less half the squared distance
        lighter = torch.full(nearness.shape[-2:], -torch.inf, device=points.device).triu_()
        costs = counts * (half_norms - (nearness + lighter).amax(-1))
        kept = costs.topk(SLOTS, sorted=False).indices
        homes = (points @ _rows(points, kept).mT).sub_(half_norms.gather(-1, kept)[..., None, :]).max(-1).indices
        homes.scatter_(-1, kept, torch.arange(SLOTS, device=kept.device).expand_as(kept))
        totals = torch.zeros_like(kept, dtype=counts.dtype).scatter_add_(-1, homes, counts)
        sums = means.new_zeros(*kept.shape, means.shape[-1])
        sums.view(-1, means.shape[-1]).index_add_(0, _flat(homes, SLOTS), (means * counts[..., None]).flatten(0, -2))
        return State(sums / totals[..., None], totals)

    def slots(self, fit: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Unrotated keys and values [..., G, slots, D], and each query head's biases [..., H, slots]."""
        keys, values = self.means.chunk(2, dim=-1)
        biases = fit["count_weights"][..., None] * self.counts.log()[..., None, :] + fit["offsets"][..., None]
        return keys @ fit["key_map"], values, biases.flatten(-3, -2)


def _flat(indices: Tensor, rows: int) -> Tensor:
    """Indices [..., N] into each matrix's rows, as indices into the rows of all."""
    indices = indices.flatten(0, -2)
    return (indices + rows * torch.arange(len(indices), device=indices.device)[:, None]).flatten()


def _rows(matrices: Tensor, indices: Tensor) -> Tensor:
    return matrices.flatten(0, -2).index_select(0, _flat(indices, matrices.shape[-2])).view(*indices.shape, -1)
