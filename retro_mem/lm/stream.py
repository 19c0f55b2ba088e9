"""Text of any length through a bounded window."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from retro_mem.errors import InvalidInput
from retro_mem.lm.bridge import Attend, Bridge, Output, StopForward
from retro_mem.lm.window import Window


class Flushed(NamedTuple):
    """Unrotated keys and values [B, T, layers, 2, G, D] of the next tokens, and their final hidden states [B, T, E]."""

    kv: Tensor
    hidden: Tensor | None


Flush = Callable[[Flushed], None]


class Stream:
    """A sequence that the model reads, scores or continues.

    The window is a pinned prefix and up to `size` later tokens. When those are used up the context resets: tokens
    not yet flushed go to `flush`, the last `keep` stay, and positions restart after the prefix.
    With a `depth`, only that many layers get keys and values, and there are no logits or hidden states.
    """

    def __init__(self, bridge: Bridge, capacity: int | None = None) -> None:
        """`capacity` stands in for the model's window. A stream with a larger one must not outgrow it."""
        self.bridge = bridge
        self.window = bridge.new_window()
        self._pinned = self.window.head(0)
        self._recent = torch.empty(1, 0, dtype=torch.long, device=bridge.device)
        self._hidden: list[Tensor] = []  # of the tokens not yet flushed
        self._flushed = 0
        self._size = self._capacity = capacity or bridge.window
        self._keep: int | None = None
        self._depth: int | None = None
        self._flush: Flush | None = None

    def fork(
        self, *, size: int | None = None, keep: int | None = None, depth: int | None = None, flush: Flush | None = None
    ) -> "Stream":
        """A stream that has all of this one's window as its pinned prefix. This one is left as it is."""
        twin = copy.copy(self)
        twin.window, twin._pinned = self.window.copy(), self.window.copy()
        twin._recent, twin._hidden, twin._flushed = self._recent[:1, :0], [], 0
        twin._size = min(size or self.room, self.room)
        twin._keep, twin._depth, twin._flush = keep, depth, flush
        return twin

    @property
    def room(self) -> int:
        """Tokens that fit in the model's window after those now in it."""
        return self._capacity - len(self.window)

    def read(self, ids: Tensor) -> None:
        """Reads ids [B, T] and computes no logits."""
        for chunk in self._chunks(ids):
            self._step(chunk, last=0)

    def logits(self, ids: Tensor, last: int = 0) -> Tensor:
        """Reads ids [B, T] and returns logits [B, last, V] for the last positions, or for all if `last` is 0."""
        parts = [output.logits for output in self.outputs(ids, last) if output.logits is not None]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def outputs(self, ids: Tensor, last: int = 0) -> Iterator[Output]:
        """The same, a chunk at a time."""
        left = ids.shape[1]
        for chunk in self._chunks(ids):
            left -= chunk.shape[1]
            yield self._step(chunk, max(0, min(chunk.shape[1], (last or ids.shape[1]) - left)))

    @staticmethod
    def step_together(streams: Sequence["Stream"], ids: Tensor) -> Tensor:
        """Logits [B, 1, V] after one more token [B, 1] for each stream: in one pass, unless the model is recurrent."""
        bridge = streams[0].bridge
        if bridge.recurrent or len(streams) == 1:
            return torch.cat([stream.logits(id) for stream, id in zip(streams, ids.split(1), strict=True)])
        for stream in streams:
            stream._make_room()
        ids, attends = ids.to(bridge.device), [stream._attend(None) for stream in streams]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
            rows = zip(attends, q.split(1), k.split(1), v.split(1), strict=True)
            return torch.cat([own(layer, q, k, v, scale, reach) for own, q, k, v in rows])

        positions = torch.cat([stream.window.next_positions(ids) for stream in streams])
        output = bridge.run(ids, positions, attend, None, last=1)
        assert output.logits is not None and output.hidden is not None
        rows = zip(streams, ids.split(1), output.logits.split(1), output.hidden.split(1), strict=True)
        outputs = [stream._took(id, Output(logits, hidden)) for stream, id, logits, hidden in rows]
        return torch.cat([output.logits for output in outputs if output.logits is not None])

    def queries(self, ids: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
        """Unrotated queries [B, H, T, D] of some layers, in units of attention logits. The stream does not advance."""
        found: dict[int, Tensor] = {}
        ids, window, start = ids.to(self.bridge.device), self.window.copy(), len(self.window)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
            if layer in layers:
                found[layer] = self._asking(layer, q, start, scale)
            if len(found) == len(set(layers)):
                raise StopForward
            return window.attend(layer, q, k, v, scale, reach)

        if layers:
            self.bridge.run(ids, window.next_positions(ids), attend, window.recurrent, last=0)
        return found

    def insert(self, ids: Tensor, stored: Tensor) -> None:
        """Goes on with a recalled passage, from its keys and values [T, layers, 2, G, D]."""
        self.splice(stored[None], [len(stored)])
        self._recent = torch.cat([self._recent, ids.to(self._recent.device)], dim=1)

    def splice(self, stored: Tensor, lengths: Sequence[int]) -> None:
        """Appends flushed tokens at the next positions, without running the model. Fork before reading on.

        `stored` is unrotated keys and values [B, T, layers, 2, G, D]; row b counts up to `lengths[b]`. If the model's
        keys cannot be moved, they must have been read at these positions.
        """
        rotary, start = self.bridge.rotary, len(self.window)
        for layer, (k, v) in enumerate(
            stored.to(self.bridge.device, self.bridge.model.dtype).permute(2, 3, 0, 4, 1, 5)
        ):
            self.window.append(layer, k if rotary is None else rotary.rotate(layer, k, start), v)
        if min(lengths) < max(lengths):
            ends = start + torch.tensor(lengths, device=self.bridge.device)
            self.window.present = torch.arange(len(self.window), device=ends.device) < ends[:, None]

    def flush(self) -> None:
        """Hands on every token that has not been flushed yet."""
        count = self._recent.shape[1] - self._flushed
        if self._flush is not None and count:
            hidden = torch.cat(self._hidden, dim=1) if self._hidden else None
            self._flush(Flushed(self._keys_and_values(len(self.window) - count, count), hidden))
        self._hidden, self._flushed = [], self._recent.shape[1]

    def _chunks(self, ids: Tensor) -> Iterator[Tensor]:
        """Cuts ids into pieces that fit, with a reset before each piece that needs one."""
        ids = ids.to(self.bridge.device)
        while ids.shape[1]:
            free = self._make_room()
            yield ids[:, :free]
            ids = ids[:, free:]

    def _make_room(self) -> int:
        """Returns how many tokens may now be read."""
        if self._size < 1:
            raise InvalidInput(f"The prompt fills the window of {self.bridge.window} tokens. Set a larger window.")
        if self._recent.shape[1] >= self._size:
            self.flush()
            self._flushed = min(self._size // 2, self._size if self._keep is None else self._keep)
            self._restart(self._pinned.copy(), keep=self._flushed)
        return self._size - self._recent.shape[1]

    def _step(self, ids: Tensor, last: int) -> Output:
        return self._took(ids, self._run(ids, self._attend(self._depth), last))

    def _took(self, ids: Tensor, output: Output) -> Output:
        """Notes that ids [B, T] have been read."""
        self._recent = torch.cat([self._recent.expand(len(ids), -1), ids], dim=1)
        if self._flush is not None and output.hidden is not None:
            self._hidden.append(output.hidden)
        return output

    def _run(self, ids: Tensor, attend: Attend, last: int = 0) -> Output:
        return self.bridge.run(ids, self.window.next_positions(ids), attend, self.window.recurrent, last)

    def _attend(self, depth: int | None) -> Attend:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
            if layer + 1 == depth:
                self.window.append(layer, k, v)
                raise StopForward
            return self.window.attend(layer, q, k, v, scale, reach)

        return attend

    def _restart(self, front: Window, keep: int) -> None:
        """Goes on from `front`, with the last `keep` tokens after it. Recurrent layers carry on as they were."""
        rotary, old, depth = self.bridge.rotary, self.window, self._depth or self.bridge.layers
        start, shift = len(old) - keep, len(front) - len(old) + keep
        self.window, front.recurrent = front, old.recurrent
        self._recent = self._recent[:, self._recent.shape[1] - keep :]
        if keep and rotary is None:
            self._run(self._recent, self._attend(depth))
        elif keep and rotary is not None:
            for layer in range(depth):
                k, v = old.tokens(layer, start)
                front.append(layer, rotary.shift(layer, k, shift), v)

    def _keys_and_values(self, start: int, count: int) -> Tensor:
        """Unrotated, [B, count, layers, 2, G, D], from a position of the window."""
        parts = []
        for layer in range(self._depth or self.bridge.layers):
            k, v = self.window.tokens(layer, start, start + count)
            parts += [self._unrotated(layer, k, start).transpose(1, 2), v.transpose(1, 2)]
        if not parts:
            return torch.empty(len(self._recent), count, 0, 2, 0, 0, device=self.bridge.device)
        return torch.stack(parts, dim=2).unflatten(2, (-1, 2))

    def _asking(self, layer: int, q: Tensor, start: int, scale: float | None) -> Tensor:
        return self._unrotated(layer, q, start).float() * (scale or q.shape[-1] ** -0.5)

    def _unrotated(self, layer: int, x: Tensor, start: int) -> Tensor:
        return x if self.bridge.rotary is None else self.bridge.rotary.undo(layer, x, start)
