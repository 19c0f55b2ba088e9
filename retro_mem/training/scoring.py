"""Scores a model on sequences of any length, a piece at a time."""

import math
from typing import Any

import numpy as np
import torch

from retro_mem.kernels.jit import Array
from retro_mem.nn.model import UNSCORED

_LOGITS_AT_ONCE = 1 << 24


@torch.inference_mode()
def score(model: Any, ids: Array, labels: Array) -> dict[str, float]:
    """Perplexity, and accuracy in %, over the labels [B, T] that count. Any model with a cache will do."""
    ids_, labels_ = (torch.from_numpy(x.astype(np.int64)).to(model.device) for x in (ids[:, :-1], labels[:, 1:]))
    step, cache = max(16, _LOGITS_AT_ONCE // (len(ids) * model.config.vocab_size)), None
    loss = right = 0.0
    for some, targets in zip(ids_.split(step, dim=1), labels_.split(step, dim=1), strict=True):
        output, counted = model(input_ids=some, cache=cache, use_cache=True), targets != UNSCORED
        cache, logits = output.cache, output.logits[counted].float()
        loss += float(torch.nn.functional.cross_entropy(logits, targets[counted], reduction="sum"))
        right += int((logits.argmax(-1) == targets[counted]).sum())
    count = int((labels_ != UNSCORED).sum())
    return {"perplexity": round(math.exp(min(loss / count, 700)), 4), "accuracy": round(100 * right / count, 3)}
