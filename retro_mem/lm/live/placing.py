"""Puts chosen passages, and the state, where a live stream's attention will find them."""

import numpy as np
import torch
from torch import Tensor

from retro_mem.lm.engine import Engine, row
from retro_mem.lm.passages import Span
from retro_mem.lm.reading import keys_and_values
from retro_mem.lm.recall import at_hand, in_source_order
from retro_mem.lm.stream import Stream
from retro_mem.lm.window import Window

Part = tuple[list[int], Tensor | None]
"""Token ids, with their keys and values if the model need not read them."""


def front(engine: Engine, pinned: Window, spans: list[Span], slots: tuple[Tensor, Tensor, Tensor] | None) -> Window:
    """What stands before the latest tokens: the state's slots, the pinned tokens, and the passages for a chunk."""
    rotary, stream = engine.bridge.rotary, Stream(engine.bridge)
    stream.window = pinned.copy()
    if spans and rotary is None:
        stream.read(row(np.concatenate([span.ids for span in spans])))
    elif spans:
        stored = torch.cat([_keys_and_values(engine, span) for span in spans])
        stream.splice(stored[None], [len(stored)])
    if slots is not None and rotary is not None:
        (keys, values, biases), position = (part.to(engine.model.dtype) for part in slots), len(stream.window)
        pairs = enumerate(zip(keys[:, None], values[:, None], strict=True))
        stream.window.put_slots([(rotary.put_all_at(layer, k, position), v) for layer, (k, v) in pairs], biases)
    return stream.window


def in_line(engine: Engine, spans: list[Span], conversation: str | None) -> list[Part]:
    """The passages for a question, in source order. The conversation's own turns are marked as such."""
    parts: list[Part] = []
    turns = 0
    for span in in_source_order(spans):
        lead, record = "\n\n" if parts else "", span.files.record
        if record.id == conversation:
            lead, turns = "\nThen I said:\n" if turns else f"{lead}Earlier I said:\n", turns + 1
        before = engine.encoder.ids(lead) if lead else []
        # A turn is short, so reading it with its mark costs no more than reading the mark.
        if engine.bridge.splices and engine.template.prefix and not record.role:
            parts += [(before, None), (span.ids.tolist(), at_hand(engine, span))]
        else:
            parts.append((before + span.ids.tolist(), None))
    return parts


def _keys_and_values(engine: Engine, span: Span) -> Tensor:
    stored = at_hand(engine, span)
    return (keys_and_values(engine, span.ids) if stored is None else stored).float()
