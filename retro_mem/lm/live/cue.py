"""The retrieval heads' queries for a stream's latest tokens, kept as the model makes them."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from retro_mem.kernels.jit import Array
from retro_mem.storage.manifest import Head

CUE_TOKENS = 32


class Cue:
    def __init__(self, heads: Sequence[Head]) -> None:
        self._heads = heads
        self._steps: dict[int, deque[tuple[Tensor, int, float | None]]] = {head.layer: deque() for head in heads}

    def note(self, layer: int, q: Tensor, start: int, scale: float | None) -> None:
        """Rotated queries [1, H, T, D], from the position `start` on."""
        if (steps := self._steps.get(layer)) is not None:
            skipped = max(0, q.shape[2] - CUE_TOKENS)
            steps.append((q[:, :, skipped:].clone(), start + skipped, scale))
            while sum(step[0].shape[2] for step in steps) - steps[0][0].shape[2] >= CUE_TOKENS:
                steps.popleft()

    def queries(self, unrotated: Callable[[int, Tensor, int, float | None], Tensor]) -> list[Array]:
        """Each head's [T, D]. Empty before the first token."""
        if not all(self._steps.values()):
            return []
        found = {
            layer: torch.cat([unrotated(layer, *step) for step in steps], dim=2)[0, :, -CUE_TOKENS:].cpu().numpy()
            for layer, steps in self._steps.items()
        }
        return [found[head.layer][head.query] for head in self._heads]
