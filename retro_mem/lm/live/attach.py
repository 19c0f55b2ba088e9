"""Sends a stock model's own `forward`, and so `generate()`, pipelines and the loss, through the memory."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from retro_mem.errors import InvalidInput
from retro_mem.lm.bridge import Bridge
from retro_mem.lm.engine import row
from retro_mem.lm.live.stream import LiveStream

_NOT_GIVEN = "inputs_embeds", "pixel_values"
_NOT_RETURNED = "output_attentions", "output_hidden_states"


def _refuse(what: str, instead: str) -> NoReturn:
    raise InvalidInput(f"A model with a memory attached cannot {what}. {instead}")


class Rows(DynamicCache):
    """Stands in for the cache: a stream for each row of the batch. Its length counts tokens seen, not tokens held."""

    def __init__(self, streams: list[LiveStream]) -> None:
        super().__init__()
        self.streams, self.seen = streams, 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def _cannot_copy(self, *_: Any, **__: Any) -> NoReturn:
        _refuse(
            "copy or rewind what it has read, as beam search and assisted decoding do", "Decode greedily or sample."
        )

    reorder_cache = crop = batch_repeat_interleave = batch_select_indices = __deepcopy__ = _cannot_copy


@contextmanager
def attached(bridge: Bridge, new_stream: Callable[[], LiveStream]) -> Iterator[Any]:
    model, stock = bridge.model, bridge.stock_forward
    names = [name for name in inspect.signature(stock).parameters if name != "kwargs"]

    @functools.wraps(stock)  # generate() reads the signature
    def forward(*args: Any, **options: Any) -> Any:
        return _forward(bridge, new_stream, **dict(zip(names, args, strict=False)), **options)

    forward.stock = stock  # type: ignore[attr-defined]
    with bridge.lock:
        if hasattr(model.forward, "stock"):
            raise InvalidInput("This model already has a memory attached. Leave that block first.")
        own, model.forward = vars(model).get("forward"), forward
    try:
        yield model
    finally:
        with bridge.lock:
            del model.forward
            if own is not None:
                model.forward = own


def _forward(
    bridge: Bridge,
    new_stream: Callable[[], LiveStream],
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    use_cache: bool | None = None,
    return_dict: bool | None = None,
    **options: Any,
) -> Any:
    """Positions are the memory's own, so any that are given are ignored."""
    if input_ids is None or any(options.get(name) is not None for name in _NOT_GIVEN):
        _refuse("read embeddings or images", "Pass input_ids.")
    if any(options.get(name) for name in _NOT_RETURNED):
        _refuse("return attentions or hidden states", "Call it outside the block.")
    rows = options.get("cache") if options.get("cache") is not None else options.get("past_key_values")
    if isinstance(rows, StaticCache) or (attention_mask is not None and getattr(attention_mask, "ndim", None) != 2):
        _refuse("use a static cache or a custom mask", "Use the default cache, and a mask of shape [batch, tokens].")
    if not isinstance(rows, Rows):
        if rows is not None and rows.get_seq_length():
            _refuse("go on from a cache that was filled without it", "Pass the whole text.")
        rows = Rows([new_stream() for _ in input_ids])
    if len(rows.streams) != len(input_ids):
        _refuse(f"go on with {len(input_ids)} rows after {len(rows.streams)}", "Start without the cache.")

    ids = input_ids.to(bridge.device)
    real = (
        torch.ones_like(ids, dtype=torch.bool) if attention_mask is None else attention_mask[:, -ids.shape[1] :].bool()
    )
    last = logits_to_keep if isinstance(logits_to_keep, int) and labels is None else 0
    logits = _logits(rows, ids, real.to(ids.device), min(last, ids.shape[1]))
    rows.seen += ids.shape[1]

    loss = None
    if labels is not None:
        shaping = {name: options[name] for name in ("num_items_in_batch", "shift_labels") if name in options}
        loss = bridge.model.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **shaping)
    logits = logits[:, -logits_to_keep:] if isinstance(logits_to_keep, int) else logits[:, logits_to_keep]
    output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=None if use_cache is False else rows)
    return output.to_tuple() if return_dict is False else output


def _logits(rows: Rows, ids: Tensor, real: Tensor, last: int) -> Tensor:
    """For the last positions, or all. Padding is not read, and its logits are 0."""
    if rows.seen and ids.shape[1] == 1 < len(ids) and real.all():
        return LiveStream.step_together(rows.streams, ids).clone()
    # Wanting the last logits alone marks a prompt. Its passages may depend on all of it, as no earlier logit is seen.
    is_prompt, logits = last == 1 and (ids.shape[1] > 1 or not rows.seen), None
    for number, stream in enumerate(rows.streams):
        text, places = ids[number, real[number]].tolist(), real[number, -last:].nonzero()[:, 0]
        if not len(places):
            stream.read(row(text))
            continue
        for output in stream.outputs(row(stream.prepare(text) if is_prompt else text), len(places)):
            if output.logits is not None:
                if logits is None:
                    shape = len(ids), last or ids.shape[1], output.logits.shape[-1]
                    logits = torch.zeros(shape, dtype=output.logits.dtype, device=ids.device)
                logits[number, places[: output.logits.shape[1]]] = output.logits[0].to(logits.dtype)
                places = places[output.logits.shape[1] :]
    if logits is None:
        _refuse("give logits for padding alone", "Pad on the left.")
    return logits
