"""Runs a stock transformers model with its attention handed to a function of ours."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AttentionInterface

from retro_mem.errors import ModelError
from retro_mem.lm.linear import for_a_lone_token, plain_linears
from retro_mem.lm.loading import context_tokens
from retro_mem.lm.recurrent import Recurrent, is_recurrent, new_recurrent
from retro_mem.lm.rotary import Rotary
from retro_mem.lm.window import Window

_IMPLEMENTATION = "retro_mem"
_PROBE_TOKENS = 8
_POSITIONS_PAST_WINDOW = 4096  # for recalled passages, and for fitting the state


class Attend(Protocol):
    """Attention for one layer: rotated queries [B, H, T, D], keys and values [B, G, T, D] to [B, H, T, D]."""

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None
    ) -> Tensor: ...


class StopForward(Exception):
    """Raised by an `Attend` that needs no later layer."""


@dataclass
class Output:
    """logits [B, last, V] and final hidden states [B, T, E], as far as the pass went."""

    logits: Tensor | None = None
    hidden: Tensor | None = None


_attend: ContextVar[tuple[Attend, dict[int, int]]] = ContextVar("attend")
_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)
_locks: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise NotImplementedError("it has learned attention sinks")
    attend, numbers = _attend.get()
    layer = numbers.setdefault(module.layer_idx, len(numbers))
    output = attend(layer, q, k, v, options.get("scaling"), options.get("sliding_window"))
    return output.transpose(1, 2).contiguous(), None


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """With dropout and gradients off."""
    with torch.inference_mode(), ExitStack() as stack:
        if model.training:
            stack.callback(model.train)
            model.eval()
        yield


@contextmanager
def interruptible(check: Callable[[], None]) -> Iterator[None]:
    """Has this thread call `check`, which may raise, before each pass through a model."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


class Bridge:
    """A model, with the facts about it that a few probe tokens reveal. Between calls the model is untouched.

    Layers are counted among those with attention. `rotary` is None when stored keys cannot be moved to other
    positions, as with learned position embeddings. No stream uses more than `positions` of them. `reach` is how far
    back the furthest-seeing layer looks, or None if one sees all.
    """

    def __init__(self, model: Any, window: int) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        self.model = model
        self.window = window
        self.lock = _locks.setdefault(model, threading.RLock())
        self._config = model.config.get_text_config(decoder=True)
        self.stock_forward = getattr(model.forward, "stock", model.forward)  # another memory may be attached
        self._numbers: dict[int, int] = {}  # of the attention layers, by the model's own
        self._stepwise = False
        self._linears = plain_linears(model)
        self.positions = min(context_tokens(model.config) or sys.maxsize, window + _POSITIONS_PAST_WINDOW)
        try:
            self.recurrent = is_recurrent(self._config)
            with self.running():
                first = self._probe(position=0)
                self.layers = len(first)
                matches = self._matches_stock()
                self._stepwise = self.recurrent and not matches
                if not (matches or (self._stepwise and self._matches_stock())):
                    raise NotImplementedError("reading in chunks changes its logits")
                self.rotary = self._find_rotary(first)
            if self.recurrent and self.rotary is None:
                raise NotImplementedError("it has recurrent layers, and keys that cannot be moved")
        except Exception as error:
            raise ModelError(
                f"{type(model).__name__} is not supported: {' '.join(str(error).split()).rstrip('.')}. "
                "Use a decoder with softmax attention, recurrent layers or both."
            ) from error
        _, self.kv_heads, _, self.head_dim = first[0].shape if first else (0, 0, 0, 0)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device

    @property
    def splices(self) -> bool:
        """Whether a passage's keys and values, from wherever it was read, can stand in for reading it."""
        return self.rotary is not None and not self.recurrent

    def new_window(self) -> Window:
        return Window(self.layers, self._new_recurrent())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Holds the model for this thread, with dropout and gradients off."""
        with self.lock, evaluating(self.model):
            yield

    def run(self, ids: Tensor, positions: Tensor, attend: Attend, recurrent: Recurrent | None, last: int) -> Output:
        """Reads ids [B, T], with logits for the `last` positions. `recurrent` moves on."""
        _check.get()()
        output = Output()

        def before_logits(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            output.hidden = inputs[0]
            if not last:
                raise StopForward
            return inputs[0][:, -last:]

        lone = ids.numel() == 1 and ids.is_cpu
        token = _attend.set((attend, self._numbers))
        try:
            with (
                self.running(),
                _setting(self._config, "_attn_implementation", _IMPLEMENTATION),
                self.model.get_output_embeddings().register_forward_pre_hook(before_logits),
                for_a_lone_token(self._linears if lone else [], self.model.dtype),
                suppress(StopForward),
            ):
                options: dict[str, Any] = {"use_cache": False}
                if recurrent is not None:
                    recurrent.widen(len(ids))
                    options = {"use_cache": True, "cache": recurrent}
                output.logits = self.stock_forward(input_ids=ids, position_ids=positions, **options).logits
            return output
        finally:
            _attend.reset(token)

    def _new_recurrent(self) -> Recurrent | None:
        return new_recurrent(self._config, self._stepwise) if self.recurrent else None

    def _probe(self, position: int | Tensor) -> list[Tensor]:
        """Each layer's key for one lone token. With rotary positions, only its rotation depends on `position`."""
        keys: list[Tensor] = []
        reaches: list[int] = []

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
            if k.shape != v.shape:
                raise NotImplementedError("its keys and values differ in size")
            if layer != len(keys):
                raise NotImplementedError("it runs a layer more than once")
            keys.append(k)
            reaches.append(reach or 0)
            return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)

        positions = torch.as_tensor(position, device=self.device).reshape(1, -1)
        if self.run(self._probe_ids()[:, :1], positions, attend, self._new_recurrent(), last=0).hidden is None:
            raise NotImplementedError("its logits do not come from its output embeddings")
        if not self.recurrent and len(keys) != self._config.num_hidden_layers:
            raise NotImplementedError(
                f"{len(keys)} of its {self._config.num_hidden_layers} layers use transformers' attention interface"
            )
        if len({key.shape for key in keys}) > 1:
            raise NotImplementedError("its layers differ in the number or size of their heads")
        self.reach = max(reaches) if reaches and all(reaches) else None
        return keys

    def _probe_ids(self) -> Tensor:
        # Mid-vocabulary tokens are ordinary text; both ends hold padding and other special tokens.
        return torch.arange(_PROBE_TOKENS, device=self.device)[None] + self._config.vocab_size // 2

    def _matches_stock(self) -> bool:
        """Reading in chunks must match the stock pass. It does not if the model has state that we do not carry."""
        ids = self._probe_ids()
        stock = self.stock_forward(input_ids=ids, use_cache=False).logits.float()
        window, ours = self.new_window(), []
        for chunk in ids.split([4, 1, 3], dim=1):
            output = self.run(chunk, window.next_positions(chunk), window.attend, window.recurrent, chunk.shape[1])
            assert output.logits is not None
            ours.append(output.logits.float())
        return self._close(torch.cat(ours, dim=1), stock)

    def _close(self, found: Tensor, expected: Tensor) -> bool:
        # A GPU may round float32 products to TF32.
        tolerance = max(1e-4 if self.device.type == "cpu" else 1e-2, 16 * torch.finfo(self.model.dtype).eps)
        return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())

    def _find_rotary(self, unrotated: list[Tensor]) -> Rotary | None:
        last = self.positions - 1
        moved = self._probe(position=last)
        if all(map(torch.equal, unrotated, moved)):
            return Rotary(None, [None] * self.layers)
        modules = [
            module
            for module in self.model.modules()
            if getattr(module, "layer_idx", None) in self._numbers and "Attention" in type(module).__name__
        ]
        apply: Callable[..., Any] | None = getattr(
            sys.modules[type(modules[0]).__module__], "apply_rotary_pos_emb", None
        )
        if apply is None:
            return None
        tables = self._rotary_tables(modules)
        # A layer without positions may be handed a table that it ignores.
        rotary = Rotary(
            apply,
            [
                None if torch.equal(a, b) else tables.get(i)
                for i, (a, b) in enumerate(zip(unrotated, moved, strict=True))
            ],
        )
        for layer in range(self.layers):
            if not self._close(rotary.undo(layer, moved[layer], last), rotary.undo(layer, unrotated[layer], 0)):
                return None
        return rotary

    def _rotary_tables(self, modules: list[Any]) -> dict[int, tuple[Tensor, Tensor]]:
        """The cos and sin that the model hands each layer, for every position."""
        tables = {}

        def capture(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if kwargs.get("position_embeddings") is not None:
                cos, sin = tables[self._numbers[module.layer_idx]] = kwargs["position_embeddings"]
                kwargs["position_embeddings"] = cos[:, :1], sin[:, :1]
            return args, kwargs

        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(capture, with_kwargs=True))
            self._probe(position=torch.arange(self.positions))
        return tables
