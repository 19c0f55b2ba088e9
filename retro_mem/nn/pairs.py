"""The pairs that a layer has flushed, for each row and head: in tensors at first, then on disk under tree indexes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro_mem.indexers import TreeIndex
from retro_mem.storage.scratch import ScratchArray, ScratchFolder

_SCORES_AT_ONCE = 1 << 24


class PairsInTensors(NamedTuple):
    """Keys beside their values [B, H, N, 2D]. The search is exact, and gradients reach what it finds."""

    pairs: Tensor

    def nearest(self, q: Tensor, k: int, wanted: Tensor | None) -> Tensor:
        """[B, H, T, k, 2D] for queries [B, H, T, D]. Those that are not `wanted` [B, H, T] get any pairs."""
        (rows, heads, count, width), k = self.pairs.shape, min(k, self.pairs.shape[2])
        keys = self.pairs[..., : width // 2].detach().float()
        found = torch.zeros(*q.shape[:3], k, dtype=torch.long, device=q.device)
        asked = (
            torch.arange(q.shape[2], device=q.device) if wanted is None else wanted.flatten(0, 1).any(0).nonzero()[:, 0]
        )
        for some in asked.split(max(1, _SCORES_AT_ONCE // (rows * heads * count))):
            with torch.autocast(q.device.type, enabled=False):
                found[:, :, some] = (q.detach()[:, :, some].float() @ keys.mT).topk(k, sorted=False).indices
        found += count * torch.arange(rows * heads, device=q.device).view(rows, heads, 1, 1)
        return self.pairs.flatten(0, 2).index_select(0, found.flatten()).view(*found.shape, width)


class PairsOnDisk:
    """In nameless files, so that RAM stays flat. It changes in place, so it cannot be copied."""

    def __init__(self, pairs: Tensor) -> None:
        lanes, width = pairs.shape[0] * pairs.shape[1], pairs.shape[3]
        self._indexes = [TreeIndex(width // 2, "cosine").keep_in(ScratchFolder()) for _ in range(lanes)]
        self._pairs = ScratchArray(np.float32, (lanes, width))
        self.append(pairs)

    def append(self, pairs: Tensor) -> None:
        lanes = pairs.flatten(0, 1).float().nan_to_num(0, 0, 0).cpu().numpy()
        self._pairs.append(lanes.swapaxes(0, 1))
        for index, own in zip(self._indexes, lanes, strict=True):
            index.add(own[:, : index.dim])

    def nearest(self, q: Tensor, k: int, wanted: Tensor | None) -> Tensor:
        """As in tensors, and only the wanted queries are searched for."""
        lanes, k = q.detach().flatten(0, 1).float().nan_to_num(0, 0, 0).cpu().numpy(), min(k, len(self._pairs))
        asked = np.ones(lanes.shape[:2], np.bool_) if wanted is None else wanted.flatten(0, 1).cpu().numpy()
        found = np.zeros((*lanes.shape[:2], k), np.int64)
        for lane in np.flatnonzero(asked.any(1)):
            found[lane, asked[lane]] = self._indexes[lane].search(lanes[lane, asked[lane]], k).ids
        pairs = self._pairs.data[found, np.arange(len(lanes))[:, None, None]]
        return torch.from_numpy(pairs).to(q).unflatten(0, q.shape[:2])


Pairs = PairsInTensors | PairsOnDisk


def flushed(held: Pairs | None, new: Tensor, in_ram: int, spills: bool) -> Pairs:
    """With pairs [B, H, T, 2D] added. Past `in_ram` they go to disk, or the oldest are dropped; but not in training."""
    if isinstance(held, PairsOnDisk):
        held.append(new.detach())
        return held
    pairs = new if held is None else torch.cat([held.pairs, new], dim=2)
    if pairs.shape[2] <= in_ram or pairs.requires_grad:
        return PairsInTensors(pairs)
    return PairsOnDisk(pairs) if spills else PairsInTensors(pairs[:, :, -in_ram:])
