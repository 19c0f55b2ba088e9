"""kNN-LM as its paper has it (Khandelwal et al. 2020): the stock model on sliding windows, and raw keys."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retro_mem.errors import InvalidInput, ModelError
from retro_mem.evaluation.peak import Peak
from retro_mem.evaluation.questions import digest_of
from retro_mem.evaluation.tiers import by_position
from retro_mem.evaluation.workspace import Workspace
from retro_mem.indexers import Index
from retro_mem.indexers.backends import make_index
from retro_mem.kernels.jit import Array
from retro_mem.lm.bridge import StopForward
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.live.tiers import Tiers
from retro_mem.progress import progress_bar
from retro_mem.storage.creating import is_vacant

KEYS = "mlp", "hidden"
_SAVED_TOKENS = 65_536
_MLP_NAMES = "mlp", "feed_forward", "ffn"


@dataclass(frozen=True)
class Protocol:
    context: int
    stride: int
    keys: str
    metric: str
    index: str
    k: int
    weight: float
    temperature: float

    def __post_init__(self) -> None:
        Tiers(knn_weight=self.weight, knn_temperature=self.temperature, k=self.k)
        make_index(self.index, 64, self.metric)
        if self.keys not in KEYS:
            raise InvalidInput(f"Keys come from {' or '.join(KEYS)}, not {self.keys!r}.")
        if not 1 <= self.stride <= self.context:
            raise InvalidInput(f"The stride must be from 1 to the context of {self.context:,}, not {self.stride:,}.")


def score_knn_lm(work: Workspace, datastore: Array, ids: Array, protocol: Protocol) -> dict[str, dict[str, Any]]:
    """The model alone, and with neighbors. Both the datastore and the scoring resume."""
    name = digest_of((datastore.tobytes(), astuple(protocol)[:5]))
    journal, job, parts = work.journal("knn-lm"), digest_of((name, ids.tobytes(), astuple(protocol))), []
    with Peak(work.engine.bridge.device) as peak, closing(_filled(work, name, datastore, protocol)) as index:
        with progress_bar("Scoring", len(ids) - 1, work.progress) as advance:
            for stop, count in _windows(len(ids), protocol):
                if journal.get(key := f"{job}/{stop}") is None:
                    journal.put(key, _score(work.engine, index, datastore, ids, stop, count, protocol))
                parts.append(journal.get(key))
                advance(count)
        memory = peak.so_far()
    return {
        method: {
            **by_position(np.concatenate([part[method]["losses"] for part in parts])),
            "seconds": sum(part[method]["seconds"] for part in parts),
            **memory,
        }
        for method in ("model", "knn-lm")
    }


def _windows(tokens: int, protocol: Protocol) -> Iterator[tuple[int, int]]:
    """Where each window's input stops, and how many of its last positions predict a token that no earlier one did."""
    done = 0
    while done < tokens - 1:
        stop = min(tokens - 1, max(protocol.context, done + protocol.stride))
        yield stop, stop - done
        done = stop


def _filled(work: Workspace, name: str, ids: Array, protocol: Protocol) -> Index:
    """An index in which the key at each position has that position as its id."""
    engine, path = work.engine, work.path / f"{name}.index"
    index = make_index(protocol.index, engine.model.get_input_embeddings().weight.shape[1], protocol.metric)
    if is_vacant(path):
        index.save(path)
    index = type(index).load(path)
    saved = len(index)
    with progress_bar("Filling the datastore", len(ids) - 1 - saved, work.progress) as advance:
        for stop, count in _windows(len(ids), protocol):
            if stop > saved:
                index.add(_run(engine, ids, stop, count, protocol, logits=False)[0], range(stop - count, stop))
                advance(count)
            if stop - saved >= _SAVED_TOKENS or saved < stop == len(ids) - 1:
                index.save(path)
                saved = stop
    return index


def _run(engine: Engine, ids: Array, stop: int, count: int, protocol: Protocol, logits: bool) -> tuple[Tensor, Tensor]:
    """Keys [count, E] of a window's last positions, and their logits if wanted."""
    keys: list[Tensor] = []

    def keep(_: Any, inputs: tuple[Tensor, ...]) -> None:
        keys.append(inputs[0][0, -count:].float())
        if not logits:
            raise StopForward

    window = row(ids[max(0, stop - protocol.context) : stop]).to(engine.bridge.device)
    with engine.bridge.running(), _key_module(engine, protocol.keys).register_forward_pre_hook(keep):
        try:
            output = engine.bridge.stock_forward(input_ids=window, use_cache=False, logits_to_keep=count)
        except StopForward:
            return keys[0], torch.empty(0)
    return keys[0], output.logits[0, -count:].float()


def _key_module(engine: Engine, keys: str) -> Any:
    """The one whose input is the key."""
    if keys == "hidden":
        return engine.model.get_output_embeddings()
    found = [module for name, module in engine.model.named_modules() if name.rpartition(".")[2] in _MLP_NAMES]
    if not found:
        raise ModelError(f"{engine.record.name} has no MLP to take keys from. Use the keys 'hidden'.")
    return found[-1]


def _score(
    engine: Engine, index: Index, datastore: Array, ids: Array, stop: int, count: int, protocol: Protocol
) -> dict[str, Any]:
    start, targets = time.perf_counter(), row(ids[stop - count + 1 : stop + 1]).T
    keys, logits = _run(engine, ids, stop, count, protocol, logits=True)
    model = logits.log_softmax(-1).gather(1, targets.to(logits.device))[:, 0].cpu()
    middle = time.perf_counter()
    scores, found = index.search(keys.cpu(), protocol.k)
    hits = torch.from_numpy(datastore[found.numpy() + 1].astype(np.int64)) == targets
    votes = ((scores / protocol.temperature).softmax(-1) * hits).sum(1)
    mixed = torch.logaddexp(model + math.log1p(-protocol.weight), (protocol.weight * votes).log())
    return {
        "model": {"losses": (-model).tolist(), "seconds": middle - start},
        "knn-lm": {"losses": (-mixed).tolist(), "seconds": time.perf_counter() - start},
    }
