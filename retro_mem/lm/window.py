"""What the model attends to."""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from retro_mem.kernels.attention import BYTES_A_THREAD, add_weighted, logits_of
from retro_mem.kernels.jit import Array, in_parallel
from retro_mem.kernels.simd import LANES
from retro_mem.lm.recurrent import Recurrent

# The CPU kernel computes masked scores too. In tiles, the early queries are spared the later keys.
_CPU_QUERIES_AT_ONCE = 192
_SPARE_TOKENS = 128
_KERNEL_PLACES = 512  # the least for which our kernel pays


@dataclass
class _Room:
    """Keys and values with places to spare. Of the windows that share them, the first to need a place gets it."""

    k: Tensor
    v: Tensor
    used: int

    @property
    def suits_kernel(self) -> bool:
        fits = self.k.is_cpu and self.k.dtype in (torch.float32, torch.bfloat16) and not self.k.shape[3] % LANES
        return fits and self.used >= _KERNEL_PLACES

    @cached_property
    def _arrays(self) -> list[Array]:
        return [
            (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).flatten(0, 1).numpy() for x in (self.k, self.v)
        ]

    def attend(self, q: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """For each group's queries [B, G, R, D]."""
        (k, v), queries = self._arrays, (q.float() * scale).flatten(0, 1).contiguous().numpy()
        least = BYTES_A_THREAD // (self.used * k[0, 0].nbytes) + 1
        logits, output = np.empty((*queries.shape[:2], self.used), np.float32), np.zeros_like(queries)
        in_parallel(lambda a, b: logits_of(queries[a:b], k[a:b], logits[a:b]), len(k), least)
        weights = torch.from_numpy(logits).unflatten(0, q.shape[:2])
        shares = (weights if mask is None else weights.add_(mask)).softmax(-1).flatten(0, 1).numpy()
        in_parallel(lambda a, b: add_weighted(shares[a:b], v[a:b], output[a:b]), len(k), least)
        return torch.from_numpy(output).to(q.dtype)


class Window:
    """Rotated keys and values [B, G, S, D] of each attention layer. What is held never changes, so copies share it.

    The first `slots` places are the state's. They have no position, and `biases` [layers, H, slots] is added to their
    logits. `present` [B, S'] marks which of the first S' places hold a token, when rows of a batch differ in length.
    `emphasis` [S'] is added to the logits of the first S' places.
    """

    def __init__(self, layers: int, recurrent: Recurrent | None) -> None:
        self._held: list[tuple[Tensor, Tensor] | None] = [None] * layers
        self._rooms: list[_Room | None] = [None] * layers
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}  # of the pass under way
        self.recurrent = recurrent
        self.present: Tensor | None = None
        self.biases: Tensor | None = None
        self.emphasis: Tensor | None = None
        self.slots = 0

    def __len__(self) -> int:
        return self._held[0][0].shape[2] - self.slots if self._held and self._held[0] else 0

    def tokens(self, layer: int, start: int = 0, stop: int | None = None) -> tuple[Tensor, Tensor]:
        """The keys and values at some positions."""
        held = self._held[layer]
        assert held is not None, "the layer has read nothing"
        return held[0][:, :, self.slots :][:, :, start:stop], held[1][:, :, self.slots :][:, :, start:stop]

    def copy(self) -> "Window":
        twin = copy.copy(self)
        twin._held, twin._rooms, twin._masks = list(self._held), list(self._rooms), {}
        if self.recurrent is not None:
            with torch.inference_mode():
                twin.recurrent = copy.deepcopy(self.recurrent)
        return twin

    def head(self, count: int) -> "Window":
        """The first tokens alone, without slots or recurrent state."""
        twin = Window(len(self._held), None)
        for layer in range(len(self._held)) if count else ():
            twin.append(layer, *(x.clone() for x in self.tokens(layer, 0, count)))
        return twin

    def put_slots(self, slots: list[tuple[Tensor, Tensor]], biases: Tensor) -> None:
        """Puts each layer's slots before the tokens of a window that has none."""
        for layer, new in enumerate(slots):
            k, v = (torch.cat(pair, dim=2) for pair in zip(new, self.tokens(layer), strict=True))
            self._held[layer], self._rooms[layer] = (k, v), None
        self.biases, self.slots = biases, biases.shape[2]

    def next_positions(self, ids: Tensor) -> Tensor:
        """Positions [B or 1, T] at which ids [B, T] would be read."""
        positions = torch.arange(len(self), len(self) + ids.shape[1], device=ids.device)[None]
        return positions if self.present is None else positions - (~self.present).sum(1, keepdim=True)

    def append(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds keys and values to a layer, and returns all that it holds. One row held so far serves every new row."""
        held = self._held[layer]
        if held is not None and k.shape[2] == 1 and len(k) == len(held[0]) and torch.is_inference_mode_enabled():
            return self._append_one(layer, held, k, v)
        if held is not None:
            k, v = (
                torch.cat([old.expand(len(new), -1, -1, -1), new], dim=2) for old, new in zip(held, (k, v), strict=True)
            )
        self._held[layer], self._rooms[layer] = (k, v), None
        return k, v

    def _append_one(self, layer: int, held: tuple[Tensor, Tensor], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Copying the window for each token would take longer than attending to it."""
        room, used = self._rooms[layer], held[0].shape[2]
        if room is None or room.used != used or used == room.k.shape[2]:
            spare = 0, 0, 0, _SPARE_TOKENS
            room = self._rooms[layer] = _Room(pad(held[0], spare).contiguous(), pad(held[1], spare).contiguous(), used)
        room.k.narrow(2, used, 1).copy_(k)
        room.v.narrow(2, used, 1).copy_(v)
        room.used += 1
        held = self._held[layer] = room.k.narrow(2, 0, used + 1), room.v.narrow(2, 0, used + 1)
        return held

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
        """Appends k and v, then attends causally. A sliding layer sees only the last `reach` places."""
        if layer == 0:
            self._masks.clear()
        k, v = self.append(layer, k, v)
        rows, heads, count, dim = q.shape
        if count == 1:  # as queries of one head, the heads of a group read their keys once
            mask, groups = self._mask(layer, q, k.shape[2], reach), k.shape[1]
            if mask is not None and mask.shape[1] > 1:
                mask = mask.view(len(mask), groups, heads // groups, -1)
            grouped, room = q.reshape(rows, groups, -1, dim), self._rooms[layer]
            if room is not None and room.suits_kernel:
                return room.attend(grouped, mask, scale or dim**-0.5).view(q.shape)
            return scaled_dot_product_attention(grouped, k, v, mask, scale=scale).reshape(q.shape)
        past, step, outputs = k.shape[2] - count, _CPU_QUERIES_AT_ONCE if q.is_cpu else count, []
        if not q.is_cpu:  # none of CUDA's fused kernels takes both a mask and shared keys
            k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        for start in range(0, count, step):
            some = q[:, :, start : start + step]
            seen = past + start + some.shape[2]
            mask = self._mask(layer, some, seen, reach)
            outputs.append(
                scaled_dot_product_attention(
                    some, k[:, :, :seen], v[:, :, :seen], mask, scale=scale, enable_gqa=q.is_cpu
                )
            )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)

    def _mask(self, layer: int, q: Tensor, places: int, reach: int | None) -> Tensor | None:
        """What is added to the logits [B or 1, H or 1, T, places] of the queries at the last places. None for 0."""
        _, heads, count, _ = q.shape
        plain = self.present is None and self.biases is None and self.emphasis is None
        if count == 1 and plain and places <= (reach or places):
            return None
        if (count, places, reach) not in self._masks:
            seen = torch.ones(1, 1, count, places, dtype=torch.bool, device=q.device).tril_(places - count)
            if reach is not None:
                seen.triu_(places - count - reach + 1)
            if self.present is not None:
                seen = seen & pad(self.present, (0, places - self.present.shape[1]), value=True)[:, None, None]
            mask = torch.zeros_like(seen, dtype=q.dtype).masked_fill_(~seen, -torch.inf)
            if self.emphasis is not None:
                mask[..., : len(self.emphasis)] += self.emphasis[:places].to(mask)
            self._masks[count, places, reach] = mask if self.biases is None else mask.repeat(1, heads, 1, 1)
        mask = self._masks[count, places, reach]
        if self.biases is not None:
            mask[..., : self.slots] = self.biases[layer, :, None]
        return mask
