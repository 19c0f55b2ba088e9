"""The tokens that the model attends to exactly."""

import copy

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

# The CPU kernel computes masked scores too. In tiles, the early queries are spared the later keys.
_CPU_QUERIES_AT_ONCE = 192


class Window:
    """Rotated keys and values [B, G, S, D] of each layer. Tensors are replaced, never changed, so copies are free.

    `present` [B, S'] marks which of the first S' slots hold a token, when rows of a batch differ in length.
    """

    def __init__(self, layers: int) -> None:
        self._held: list[tuple[Tensor, Tensor] | None] = [None] * layers
        self.present: Tensor | None = None

    def __len__(self) -> int:
        return 0 if self._held[0] is None else self._held[0][0].shape[2]

    def __getitem__(self, layer: int) -> tuple[Tensor, Tensor]:
        held = self._held[layer]
        assert held is not None, "the layer has read nothing"
        return held

    def __setitem__(self, layer: int, held: tuple[Tensor, Tensor]) -> None:
        self._held[layer] = held

    def copy(self) -> "Window":
        twin = copy.copy(self)
        twin._held = list(self._held)
        return twin

    def next_positions(self, ids: Tensor) -> Tensor:
        """Positions [B or 1, T] at which ids [B, T] would be read."""
        positions = torch.arange(len(self), len(self) + ids.shape[1], device=ids.device)[None]
        return positions if self.present is None else positions - (~self.present).sum(1, keepdim=True)

    def append(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds keys and values to a layer, and returns all that it holds. One row held so far serves every new row."""
        if self._held[layer] is not None:
            k, v = (
                torch.cat([old.expand(len(new), -1, -1, -1), new], dim=2)
                for old, new in zip(self[layer], (k, v), strict=True)
            )
        self[layer] = k, v
        return k, v

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
        """Appends k and v, then attends causally. A sliding layer sees only the last `reach` slots."""
        k, v = self.append(layer, k, v)
        past, step = k.shape[2] - q.shape[2], _CPU_QUERIES_AT_ONCE if q.is_cpu else q.shape[2]
        outputs = []
        for start in range(0, q.shape[2], step):
            some = q[:, :, start : start + step]
            seen = past + start + some.shape[2]
            mask = self._mask(some.shape[2], seen, reach, q.device)
            outputs.append(
                scaled_dot_product_attention(some, k[:, :, :seen], v[:, :, :seen], mask, scale=scale, enable_gqa=True)
            )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)

    def _mask(self, queries: int, slots: int, reach: int | None, device: torch.device) -> Tensor | None:
        """Which slots each of the last `queries` slots may see. None if it is all of them."""
        if queries == 1 and self.present is None and slots <= (reach or slots):
            return None
        mask = torch.ones(queries, slots, dtype=torch.bool, device=device).tril_(slots - queries)
        if reach is not None:
            mask.triu_(slots - queries - reach + 1)
        if self.present is not None:
            mask = mask & pad(self.present, (0, slots - self.present.shape[1]), value=True)[:, None, None]
        return mask
