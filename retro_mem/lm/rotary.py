"""Puts rotary positions on keys and takes them off, with the model's own function and tables."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Rotary:
    """`tables` holds each layer's cos and sin [1, positions, R], or None for a layer without positions."""

    def __init__(self, apply: Callable[..., Any] | None, tables: list[tuple[Tensor, Tensor] | None]) -> None:
        self._apply = apply
        self._tables = tables

    def rotate(self, layer: int, x: Tensor, start: int) -> Tensor:
        """Unrotated x [B, H, T, D], placed at positions start, start + 1, ..."""
        return self._turn(layer, x, slice(start, start + x.shape[2]), lambda cos, sin: (cos, sin))

    def undo(self, layer: int, x: Tensor, start: int) -> Tensor:
        """The inverse of `rotate`."""

        def inverse(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
            gain = cos * cos + sin * sin  # not 1 under YaRN and LongRoPE
            return cos / gain, -sin / gain

        return self._turn(layer, x, slice(start, start + x.shape[2]), inverse)

    def put_all_at(self, layer: int, x: Tensor, position: int) -> Tensor:
        """Unrotated x, all placed at one position."""
        return self._turn(layer, x, slice(position, position + 1), lambda cos, sin: (cos, sin))

    def shift(self, layer: int, x: Tensor, by: int) -> Tensor:
        """Rotated x, moved on by some positions, or back. It is rounded once only, as a key may be moved often."""

        def unit(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
            size = cos.float().hypot(sin.float())
            return cos / size, sin / (size if by > 0 else -size)

        return self._turn(layer, x, slice(abs(by), abs(by) + 1), unit) if by else x

    def blurred(self, layer: int, x: Tensor, distance: int) -> Tensor:
        """The mean of x moved back by each distance up to this one. Dimensions that turn fast fade out."""

        def mean(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
            size = cos.float().hypot(sin.float())
            return (cos / size).mean(1, keepdim=True), -(sin / size).mean(1, keepdim=True)

        return self._turn(layer, x, slice(distance), mean)

    def _turn(
        self, layer: int, x: Tensor, positions: slice, angles: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        table = self._tables[layer]
        if table is None or self._apply is None:
            return x
        cos, sin = angles(table[0][:, positions], table[1][:, positions])
        # The model's function turns queries and keys together. No heads stand in for the queries.
        turned: Tensor = self._apply(x[:, :0], x, cos, sin)[1]
        return turned.to(x.dtype)
