"""What the kernels compute, in plain PyTorch. The tests hold the kernels to these."""

import torch
from torch import Tensor

from retro_mem.kernels.codes import FIELDS, REFERENCE, SCALE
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


def scores_in(pages: Tensor, table: Tensor, point: Tensor, nodes: Tensor, field: int) -> tuple[Tensor, Tensor]:
    """The scores and references [N, capacity] of the entries of some nodes, with -inf and -1 past each one's count."""
    entries = pages[table[nodes, 0]].transpose(2, 3).flatten(0, 2)
    present = (torch.arange(len(entries) // len(nodes), device=pages.device) < table[nodes, 1:]) & (nodes >= 0)[:, None]
    scores, references = scan(entries, point, field).view(present.shape), entries[:, REFERENCE].view(present.shape)
    return scores.where(present, -torch.inf), references.where(present, -1)


def rescore(queries: Tensor, keys: Tensor, rows: Tensor, l2: bool) -> Tensor:
    scores = -(queries[:, None] - keys[rows]).square().sum(2) if l2 else (queries[:, None] * keys[rows]).sum(2)
    return scores.where(rows >= 0, -torch.inf)


def follow(points: Tensor, label: Tensor, bias: Tensor, ema: float, balance: float, usual: float) -> list[Tensor]:
    """One node's new label, bias and variance, from its entries' points."""
    variance, room = points.var(0, correction=0).sum(), (len(points) < usual) - (len(points) > usual)
    return [label.lerp(points.mean(0), ema), bias + balance * variance * room, variance]
