"""Text of any length through a bounded window."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from retro_mem.errors import InvalidInput
from retro_mem.lm.bridge import Bridge, StopForward
from retro_mem.lm.window import Window

Flush = Callable[[Tensor], None]
"""Takes the unrotated keys and values [T, layers, 2, G, D] of the next T tokens."""


class Stream:
    """A sequence that the model reads, scores or continues.

    The window is a pinned prefix and up to `size` later tokens. When those are used up the context resets: tokens
    not yet flushed go to `flush`, the last `keep` stay, and positions restart after the prefix.
    With a `depth`, only that many layers get keys and values, and there are no logits.
    """

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.window = Window(bridge.layers)
        self._pinned = self.window.copy()
        self._recent = torch.empty(1, 0, dtype=torch.long, device=bridge.device)
        self._flushed = 0
        self._size = bridge.window
        self._keep: int | None = None
        self._depth: int | None = None
        self._flush: Flush | None = None

    def fork(
        self, *, size: int | None = None, keep: int | None = None, depth: int | None = None, flush: Flush | None = None
    ) -> "Stream":
        """A stream that has all of this one's window as its pinned prefix. This one is left as it is."""
        twin = copy.copy(self)
        twin.window, twin._pinned = self.window.copy(), self.window.copy()
        twin._recent, twin._flushed = self._recent[:1, :0], 0
        twin._size = min(size or self.room, self.room)
        twin._keep, twin._depth, twin._flush = keep, depth, flush
        return twin

    @property
    def room(self) -> int:
        """Tokens that fit in the model's window after those now in it."""
        return self.bridge.window - len(self.window)

    def read(self, ids: Tensor, *, flush: bool = True) -> None:
        """Reads ids [B, T] and computes no logits. Without `flush` they are context only."""
        for chunk in self._chunks(ids):
            self._step(chunk, depth=self._depth or self.bridge.layers)
            if not flush:
                self._flushed = self._recent.shape[1]

    def logits(self, ids: Tensor, last: int = 0) -> Tensor:
        """Reads ids [B, T] and returns logits [B, last, V] for the last positions, or for all if `last` is 0."""
        parts, left = [], ids.shape[1]
        for chunk in self._chunks(ids):
            left -= chunk.shape[1]
            wanted = min(chunk.shape[1], (last or ids.shape[1]) - left)
            logits = self._step(chunk, depth=None if wanted > 0 else self.bridge.layers, logits_to_keep=wanted)
            if logits is not None:
                parts.append(logits)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def queries(self, ids: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
        """Unrotated queries [B, H, T, D] of some layers, in units of attention logits. The stream does not advance."""
        found = {}
        window, start = self.window.copy(), len(self.window)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
            if layer in layers:
                found[layer] = self._unrotated(layer, q, start).float() * (scale or q.shape[-1] ** -0.5)
            if len(found) == len(set(layers)):
                raise StopForward
            return window.attend(layer, q, k, v, scale, reach)

        self.bridge.run(ids, window.next_positions(ids), attend)
        return found

    def splice(self, stored: Tensor, lengths: Sequence[int]) -> None:
        """Appends flushed tokens at the next positions, without running the model. Fork before reading on.

        `stored` is unrotated keys and values [layers, 2, B, G, T, D]; row b counts up to `lengths[b]`. If the model's
        keys cannot be moved, they must have been read at these positions.
        """
        rotary, start = self.bridge.rotary, len(self.window)
        for layer in range(self.bridge.layers):
            k, v = stored[layer].to(self.bridge.device, self.bridge.model.dtype)
            self.window.append(layer, k if rotary is None else rotary.rotate(layer, k, start), v)
        if min(lengths) < max(lengths):
            ends = start + torch.tensor(lengths, device=self.bridge.device)
            self.window.present = torch.arange(len(self.window), device=ends.device) < ends[:, None]

    def flush(self) -> None:
        """Hands on every token that has not been flushed yet."""
        start = len(self._pinned) + self._flushed
        if self._flush is not None and start < len(self.window):
            parts = []
            for layer in range(self._depth or self.bridge.layers):
                k, v = (x[:, :, start:] for x in self.window[layer])
                parts += [self._unrotated(layer, k, start)[0].transpose(0, 1), v[0].transpose(0, 1)]
            self._flush(torch.stack(parts, dim=1).unflatten(1, (-1, 2)))
        self._flushed = self._recent.shape[1]

    @contextmanager
    def attached(self) -> Iterator[Any]:
        """The stock model, whose `forward`, and so `generate()`, continues this stream. Rows must be unpadded."""
        model = self.bridge.model
        with self.bridge.running():
            own = vars(model).get("forward")

            @functools.wraps(model.forward)  # generate() reads the signature
            def forward(input_ids: Tensor, logits_to_keep: int = 0, **_: Any) -> CausalLMOutputWithPast:
                logits: Any = self.logits(input_ids, logits_to_keep)
                return CausalLMOutputWithPast(logits=logits)

            model.forward = forward
            try:
                yield model
            finally:
                del model.forward
                if own is not None:
                    model.forward = own

    def _chunks(self, ids: Tensor) -> Iterator[Tensor]:
        """Cuts ids into pieces that fit, with a reset before each piece that finds the window full."""
        if self._size < 1:
            raise InvalidInput(f"The prompt fills the window of {self.bridge.window} tokens. Set a larger window.")
        ids = ids.to(self.bridge.device)
        while ids.shape[1]:
            if self._recent.shape[1] == self._size:
                self._reset()
            free = self._size - self._recent.shape[1]
            yield ids[:, :free]
            ids = ids[:, free:]

    def _step(self, ids: Tensor, depth: int | None, logits_to_keep: int = 1) -> Tensor | None:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
            if layer + 1 == depth:
                self.window.append(layer, k, v)
                raise StopForward
            return self.window.attend(layer, q, k, v, scale, reach)

        self._recent = torch.cat([self._recent.expand(len(ids), -1), ids], dim=1)
        return self.bridge.run(ids, self.window.next_positions(ids), attend, logits_to_keep)

    def _reset(self) -> None:
        self.flush()
        keep = min(self._size // 2, self._size if self._keep is None else self._keep)
        rotary, old, start = self.bridge.rotary, self.window, len(self.window) - keep
        kept = self._recent[:, self._size - keep :]
        self.window = self._pinned.copy()
        if rotary is None:
            self._recent = kept[:, :0]
            self.read(kept)
        else:
            self._recent = kept
            for layer in range(self._depth or self.bridge.layers):
                k, v = (x[:, :, start:] for x in old[layer])
                self.window.append(layer, rotary.rotate(layer, rotary.undo(layer, k, start), len(self._pinned)), v)
        self._flushed = keep

    def _unrotated(self, layer: int, x: Tensor, start: int) -> Tensor:
        return x if self.bridge.rotary is None else self.bridge.rotary.undo(layer, x, start)
