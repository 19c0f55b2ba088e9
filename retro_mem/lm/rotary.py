"""Puts rotary positions on keys and takes them off, with the model's own function and tables."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Rotary:
    """`tables` holds each layer's cos and sin [1, window, R], or None for a layer without positions."""

    def __init__(self, apply: Callable[..., Any], tables: list[tuple[Tensor, Tensor] | None]) -> None:
        self._apply = apply
        self._tables = tables

    def rotate(self, layer: int, x: Tensor, start: int) -> Tensor:
        """Unrotated x [B, H, T, D], placed at positions start, start + 1, ..."""
        return self._turn(layer, x, start, inverse=False)

    def undo(self, layer: int, x: Tensor, start: int) -> Tensor:
        """The inverse of `rotate`."""
        return self._turn(layer, x, start, inverse=True)

    def _turn(self, layer: int, x: Tensor, start: int, inverse: bool) -> Tensor:
        table = self._tables[layer]
        if table is None:
            return x
        cos, sin = (part[:, start : start + x.shape[2]] for part in table)
        if inverse:
            gain = cos * cos + sin * sin  # not 1 under YaRN and LongRoPE
            cos, sin = cos / gain, -sin / gain
        # The model's function turns queries and keys together. No heads stand in for the queries.
        turned: Tensor = self._apply(x[:, :0], x, cos, sin)[1]
        return turned
