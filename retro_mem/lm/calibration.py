"""Finds a model's retrieval heads, with no labels and none of the user's text.

The model reads a text. Eight shuffled words of one block make a question, and the heads whose queries then vote for
that block are the ones that retrieve.
"""

import json
import random
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retro_mem.lm.engine import Engine, row
from retro_mem.lm.fits import cached
from retro_mem.lm.reading import stream_through
from retro_mem.lm.stream import Flushed
from retro_mem.progress import progress_bar
from retro_mem.storage.manifest import Head, Profile
from retro_mem.storage.quantized import BLOCK_TOKENS

_VERSION = 1  # of the method: a change makes cached profiles stale
_BLOCKS = 96
_QUESTION_WORDS = 8
_QUESTION_TOKENS = 10
_QUESTIONS_AT_ONCE = 16
_VOTING_KEYS = 32
_MOST_HEADS = 5
_SAMPLE_QUESTIONS = 12


def sample_text() -> str:
    """The prose of CPython's help topics, which every Python has, with no paragraph twice."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraph for paragraph in paragraphs if len(paragraph) > 200))


def profile_for(engine: Engine, progress: bool, force: bool = False) -> Profile:
    """The cached or shipped profile of the model, or else a new one, which is then cached."""

    def make() -> bytes:
        return json.dumps({"model": engine.record.name, **asdict(calibrate(engine, progress))}).encode()

    return cached(engine, f"{_VERSION}.json", make, lambda raw: Profile.from_json(json.loads(raw)), force)


def calibrate(engine: Engine, progress: bool) -> Profile:
    if not engine.bridge.layers:
        return Profile(())
    ids = sample_ids(engine, _BLOCKS * BLOCK_TOKENS)
    questions, layers = _questions(engine, ids), engine.bridge.layers
    flushed: list[Tensor] = []
    with progress_bar("Calibrating", len(ids) + questions.numel(), progress) as advance:

        def flush(part: Flushed) -> None:
            flushed.append(part.kv[0, :, :, 0].cpu().clone())
            advance(len(flushed[-1]))

        stream_through(engine, row(ids), layers, flush)
        asked = []
        for batch in questions.split(_QUESTIONS_AT_ONCE):
            asked.append(engine.queries(batch, range(layers)))
            advance(batch.numel())
        tried = []
        for layer in range(layers):
            keys = torch.cat([part[:, layer] for part in flushed]).float()  # [N, G, D]
            queries = torch.cat([part[layer] for part in asked])  # [blocks, H, T, D]
            for head in range(queries.shape[1]):
                key = head * keys.shape[1] // queries.shape[1]
                accuracy, lead = _try_head(queries[:, head], keys[:, key])
                tried.append((accuracy, Head(layer, head, key, round(accuracy / max(lead, 1e-3), 4))))
    tried.sort(key=lambda pair: -pair[0])
    return Profile(tuple(head for accuracy, head in tried[:_MOST_HEADS] if accuracy >= tried[0][0] / 2))


def sample_queries(engine: Engine, profile: Profile) -> list[NDArray[Any]]:
    """Queries for a new store to tune each of its indexes on."""
    questions = _questions(engine, sample_ids(engine, _SAMPLE_QUESTIONS * BLOCK_TOKENS))
    found = list(zip(profile.heads, engine.head_queries(questions, profile.heads), strict=True))
    return [
        np.concatenate([queries for head, queries in found if (head.layer, head.key) == key_head])
        for key_head in profile.key_heads
    ]


def _try_head(queries: Tensor, keys: Tensor) -> tuple[float, float]:
    """The mean reciprocal rank of block b under question b's queries [blocks, T, D], and the best key's mean lead."""
    scores = queries @ keys.T
    floor = scores.topk(_VOTING_KEYS).values[..., -1:]
    leads = (scores.unflatten(-1, (-1, BLOCK_TOKENS)).amax(-1) - floor).clamp(min=0)  # [questions, T, blocks]
    votes = leads.sum(1)
    ranks = (votes >= votes.diagonal()[:, None]).sum(1)
    return float((1 / ranks).mean()), float(leads.amax(-1).mean())


def sample_ids(engine: Engine, tokens: int) -> NDArray[Any]:
    return engine.encoder.tokens(sample_text()[: 8 * tokens]).ids[:tokens]


def _questions(engine: Engine, ids: NDArray[Any]) -> Tensor:
    """One for each block [blocks, T]."""
    shuffler, questions = random.Random(0), []
    for block in ids.reshape(-1, BLOCK_TOKENS):
        words = engine.tokenizer.decode(block.tolist()).split()
        question = engine.encoder.ids(" " + " ".join(shuffler.sample(words, min(len(words), _QUESTION_WORDS))))
        questions.append(np.resize(question, _QUESTION_TOKENS))
    return torch.from_numpy(np.stack(questions))
