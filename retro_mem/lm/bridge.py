"""Runs a stock transformers model with its attention handed to a function of ours."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AttentionInterface

from retro_mem.errors import ModelError
from retro_mem.lm.rotary import Rotary
from retro_mem.lm.window import Window

_IMPLEMENTATION = "retro_mem"
_PROBE_TOKENS = 8


class Attend(Protocol):
    """Attention for one layer: rotated queries [B, H, T, D], keys and values [B, G, T, D] to [B, H, T, D]."""

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None
    ) -> Tensor: ...


class StopForward(Exception):
    """Raised by an `Attend` that needs no later layer."""


_attend: ContextVar[Attend] = ContextVar("attend")
_locks: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise NotImplementedError("it has learned attention sinks")
    output = _attend.get()(module.layer_idx, q, k, v, options.get("scaling"), options.get("sliding_window"))
    return output.transpose(1, 2).contiguous(), None


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Bridge:
    """A model, with the facts about it that a few probe tokens reveal. Between calls the model is untouched.

    `rotary` is None when stored keys cannot be moved to other positions, as with learned position embeddings.
    """

    def __init__(self, model: Any, window: int) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        self.model = model
        self.window = window
        self.lock = _locks.setdefault(model, threading.RLock())
        self._config = model.config.get_text_config(decoder=True)
        self._forward = model.forward
        self.layers: int = self._config.num_hidden_layers
        try:
            with self.running():
                first = self._probe(position=0)
                self._check_against_stock()
                self.rotary = self._find_rotary(first)
        except Exception as error:
            raise ModelError(
                f"{type(model).__name__} is not supported: {' '.join(str(error).split())}. "
                "Use a decoder with softmax attention in every layer."
            ) from error
        _, self.kv_heads, _, self.head_dim = first[0].shape

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device

    @contextmanager
    def running(self) -> Iterator[None]:
        """Holds the model for this thread, with dropout and gradients off."""
        with self.lock, torch.inference_mode(), ExitStack() as stack:
            if self.model.training:
                stack.callback(self.model.train)
                self.model.eval()
            yield

    def run(self, ids: Tensor, positions: Tensor, attend: Attend, logits_to_keep: int = 1) -> Tensor | None:
        """Logits [B, logits_to_keep, V] (0 keeps all) for ids [B, T], or None if `attend` stopped the pass."""
        token = _attend.set(attend)
        try:
            with self.running(), _setting(self._config, "_attn_implementation", _IMPLEMENTATION), suppress(StopForward):
                output = self._forward(
                    input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=logits_to_keep
                )
                logits: Tensor = output.logits
                return logits
            return None
        finally:
            _attend.reset(token)

    def _probe(self, position: int | Tensor) -> list[Tensor]:
        """Each layer's key for one lone token. With rotary positions, only its rotation depends on `position`."""
        keys: dict[int, Tensor] = {}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
            if k.shape != v.shape:
                raise NotImplementedError("its keys and values differ in size")
            keys[layer] = k
            return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)

        positions = torch.as_tensor(position, device=self.device).reshape(1, -1)
        self.run(self._probe_ids()[:, :1], positions, attend)
        if sorted(keys) != list(range(self.layers)):
            raise NotImplementedError(f"{len(keys)} of its {self.layers} layers use transformers' attention interface")
        if len({key.shape for key in keys.values()}) > 1:
            raise NotImplementedError("its layers differ in the number or size of their heads")
        return [keys[layer] for layer in range(self.layers)]

    def _probe_ids(self) -> Tensor:
        # Mid-vocabulary tokens are ordinary text; both ends hold padding and other special tokens.
        return torch.arange(_PROBE_TOKENS, device=self.device)[None] + self._config.vocab_size // 2

    def _check_against_stock(self) -> None:
        """Reading in two chunks must match the stock pass. It does not if state lives outside attention."""
        ids = self._probe_ids()
        stock = self._forward(input_ids=ids, use_cache=False).logits.float()
        window, ours = Window(self.layers), []
        for chunk in ids.chunk(2, dim=1):
            logits = self.run(chunk, window.next_positions(chunk), window.attend, logits_to_keep=0)
            assert logits is not None
            ours.append(logits.float())
        if not self._close(torch.cat(ours, dim=1), stock):
            raise NotImplementedError("reading in chunks changes its logits")

    def _close(self, found: Tensor, expected: Tensor) -> bool:
        tolerance = max(1e-4, 16 * torch.finfo(self.model.dtype).eps)
        return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())

    def _find_rotary(self, unrotated: list[Tensor]) -> Rotary | None:
        modules = [m for m in self.model.modules() if hasattr(m, "layer_idx") and "Attention" in type(m).__name__]
        apply: Callable[..., Any] | None = getattr(
            sys.modules[type(modules[0]).__module__], "apply_rotary_pos_emb", None
        )
        if apply is None:
            return None
        tables = self._rotary_tables(modules)
        last = self.window - 1
        moved = self._probe(position=last)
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
        """The cos and sin that the model hands each layer, for every position of the window."""
        tables = {}

        def capture(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if kwargs.get("position_embeddings") is not None:
                cos, sin = tables[module.layer_idx] = kwargs["position_embeddings"]
                kwargs["position_embeddings"] = cos[:, :1], sin[:, :1]
            return args, kwargs

        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(capture, with_kwargs=True))
            self._probe(position=torch.arange(self.window))
        return tables
