"""What the kernels compute, in plain PyTorch. The tests hold the kernels to these."""

import torch
from torch import Tensor

from retro_mem.kernels.codes import FIELDS, SCALE
from retro_mem.kernels.votes import SATURATION


def scan(entries: Tensor, point: Tensor, field: int) -> Tensor:
    """The score of each of entries [N, words] for a point [D], which is rounded to 7 bits."""
    codes, fields = entries[:, :-FIELDS].contiguous().view(torch.uint8).float() - 128, entries.view(torch.float32)
    step = point.abs().max() / 63
    return codes @ (point / step).round() * step * fields[:, SCALE] + fields[:, field]


def spread_votes(places: Tensor, addresses: Tensor, weights: Tensor, bell: Tensor, best_only: bool) -> Tensor:
    """For voters with equally many hits: addresses and weights [voters, hits]."""
    distances = (places[:, None, None] - addresses).abs()
    shares = torch.where(distances < len(bell), bell[distances.clamp(max=len(bell) - 1)], 0)
    if best_only:
        return (shares * weights).amax(2).sum(1)
    counts = shares.sum(2)
    return (weights[:, 0] * counts * (SATURATION + 1) / (counts + SATURATION)).sum(1)
