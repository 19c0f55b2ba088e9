"""What the model keeps between calls."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache

from retro_mem.errors import InvalidInput
from retro_mem.nn.layer import Past
from retro_mem.nn.pairs import PairsInTensors, PairsOnDisk
from retro_mem.nn.rules import State

_PARTS = "tail", "waiting"


class RetroMemCache(DynamicCache):
    """Each layer's `Past`. Without `spills`, a store keeps only its newest pairs, and the whole has a bounded size.

    Padding would shift the resets, so the rows of a padded batch go their own ways, in `rows`.
    """

    def __init__(self, layers: int, spills: bool = True) -> None:
        super().__init__()
        self.pasts, self.seen = [Past(spills=spills)] * layers, 0
        self.rows: list[RetroMemCache] | None = None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def split(self, count: int) -> "list[RetroMemCache]":
        if self.rows is None:
            self.rows = [self._changed(lambda x, row=row: x[row : row + 1]) for row in range(count)]  # type: ignore[misc]
        return self.rows

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.rows is not None:
            self.rows = [copy.deepcopy(self.rows[row]) for row in beam_idx.tolist()]
        else:
            self.pasts = self._changed(lambda x: x[beam_idx.to(x.device)]).pasts

    def widen(self, rows: int) -> None:
        """One row held so far serves every new row."""
        self.pasts = self._changed(lambda x: x.expand(rows, *x.shape[1:])).pasts

    def crop(self, *_: Any) -> NoReturn:
        raise InvalidInput("A recurrent model cannot rewind, as assisted decoding needs. Decode without an assistant.")

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """For `load`. None shares its memory with another."""
        for number, past in enumerate(self.pasts):
            parts = {name: getattr(past, name) for name in _PARTS} | {"store": _in_ram(past)}
            if past.state is not None:
                parts |= {"seen": torch.tensor(past.state.seen)}
                parts |= {f"state.{name}": tensor for name, tensor in past.state.tensors.items()}
            yield from ((f"past.{number}.{name}", x.clone()) for name, x in parts.items() if x is not None)

    def load(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): x.to(device) for name, x in tensors.items() if name.startswith(prefix)}

        for number, past in enumerate(self.pasts):
            own = under(f"past.{number}.")
            state = State(under(f"past.{number}.state."), int(own["seen"])) if "seen" in own else None
            store = PairsInTensors(own["store"]) if "store" in own else None
            self.pasts[number] = Past(own.get("tail"), state, own.get("waiting"), store, past.spills)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RetroMemCache":
        twin = self._changed(lambda x: x)  # no tensor is ever changed in place
        twin.rows = copy.deepcopy(self.rows, memo)
        return twin

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "RetroMemCache":
        def changed(past: Past) -> Past:
            store, state = _in_ram(past), past.state
            return replace(
                past,
                tail=None if past.tail is None else change(past.tail),
                waiting=None if past.waiting is None else change(past.waiting),
                state=state and State({name: change(x) for name, x in state.tensors.items()}, state.seen),
                store=None if store is None else PairsInTensors(change(store)),
            )

        twin = copy.copy(self)
        twin.pasts = list(map(changed, self.pasts))
        return twin


def _in_ram(past: Past) -> Tensor | None:
    if isinstance(past.store, PairsOnDisk):
        raise InvalidInput(
            "The store has moved to disk, where it cannot be copied, as beam search needs. Decode greedily or sample, "
            "or raise pairs_in_ram."
        )
    return None if past.store is None else past.store.pairs
