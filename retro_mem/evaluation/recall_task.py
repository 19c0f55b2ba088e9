"""Multi-query associative recall, by length, with the model's store and without it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from retro_mem.nn import RegressionMemory
from retro_mem.progress import progress_bar
from retro_mem.training.mqar import TOKENS_A_PAIR, mqar
from retro_mem.training.scoring import score

_TOKENS_AT_ONCE = 32_768


def score_mqar(model: Any, lengths: Sequence[int], queries: int, seed: int, progress: bool) -> dict[str, Any]:
    """As many sequences of each length as hold that many queries."""
    random, methods = np.random.default_rng([seed, 0, 1]), {}  # no training example has such a seed
    drawn = {
        length: np.stack([mqar(length, model.config.vocab_size, random) for _ in range(_rows(length, queries))], axis=1)
        for length in lengths
    }
    layers = [part for part in model.modules() if isinstance(part, RegressionMemory) and part.store is not None]
    for name, silenced in {"model": [], **({"store off": layers} if layers else {})}.items():
        total = sum(ids.size for ids, _ in drawn.values())
        with _without_stores(silenced), progress_bar(name, total, progress) as advance:
            start, by_length = time.perf_counter(), []
            for length, (ids, labels) in drawn.items():
                right, step = 0.0, max(1, _TOKENS_AT_ONCE // length)
                for at in range(0, len(ids), step):
                    right += score(model, some := ids[at : at + step], labels[at : at + step])["accuracy"] * len(some)
                    advance(some.size)
                pairs = length // TOKENS_A_PAIR
                by_length.append(
                    {
                        "length": length,
                        "pairs": pairs,
                        "queries": pairs * len(ids),
                        "accuracy": round(right / len(ids), 3),
                    }
                )
        methods[name] = {"by_length": by_length, "seconds": round(time.perf_counter() - start, 2)}
    return {"methods": methods}


def _rows(length: int, queries: int) -> int:
    return -(-queries // max(1, length // TOKENS_A_PAIR))


@contextmanager
def _without_stores(layers: list[RegressionMemory]) -> Iterator[None]:
    before = [layer.store for layer in layers]
    try:
        for layer in layers:
            layer.store = None
        yield
    finally:
        for layer, store in zip(layers, before, strict=True):
            layer.store = store
