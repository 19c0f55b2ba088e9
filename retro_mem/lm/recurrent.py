"""The state that a model's own recurrent layers carry, as in Mamba and the hybrids."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from retro_mem.nn import RetroMemCache, RetroMemConfig


class RecurrentState(DynamicCache):
    """A transformers cache that leaves keys and values to the window. The model changes it in place.

    Mamba's scan ignores the state that it starts from. `stepwise` asks for the state after every token, which sends
    the model down its recurrent path instead.
    """

    def __init__(self, config: Any, stepwise: bool) -> None:
        super().__init__(config=config)
        self._stepwise = stepwise

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return sys.maxsize if self._stepwise else 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for number, layer in enumerate(self.layers):
            for kind in ("conv_states", "recurrent_states"):
                for place, tensor in getattr(layer, kind, {}).items():
                    if tensor is not None:
                        yield f"{kind}.{number}.{place}", tensor

    def load(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        """Into a state that has read something."""
        for name, tensor in self.tensors():
            tensor.copy_(tensors[name])

    def widen(self, rows: int) -> None:
        """One row held so far serves every new row."""
        for _, tensor in self.tensors():
            if len(tensor) != rows:
                tensor.set_(tensor.repeat_interleave(rows, dim=0))  # type: ignore[call-overload]


Recurrent = RecurrentState | RetroMemCache


def is_recurrent(config: Any) -> bool:
    return isinstance(config, RetroMemConfig) or any(
        hasattr(layer, "recurrent_states") for layer in DynamicCache(config=config).layers
    )


def new_recurrent(config: Any, stepwise: bool) -> Recurrent:
    """Our own model's store is kept to a bounded size, since the memory's has the longer past."""
    if isinstance(config, RetroMemConfig):
        return RetroMemCache(config.num_hidden_layers, spills=False)
    return RecurrentState(config, stepwise)
