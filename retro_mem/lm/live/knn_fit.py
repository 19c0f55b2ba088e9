"""Fits kNN-LM to a model, on CPython's help topics and the model's own samples."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from retro_mem.indexers import ExactIndex
from retro_mem.lm.calibration import sample_ids
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.fits import fitted
from retro_mem.lm.live.knn import FEATURES, OWN, STORE, Evidence, Gate, Neighbors
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.projection import KEY_DIM, project
from retro_mem.progress import Advance, progress_bar

_VERSION = 1
_CHUNK_TOKENS, _CHUNKS = 256, 16
_SAMPLES, _SAMPLE_TOKENS = 32, 64
_SAMPLE_WEIGHT = 6  # a store is taken to be of little help until a text shows otherwise
_ROUNDS = 40

Scored = tuple[Tensor, Tensor, Tensor]
"""Logits [T, V], final hidden states [T, E], and the tokens that came next [T]."""


def projection_fit(engine: Engine, progress: bool) -> Tensor:
    """For `project`."""
    return fitted(engine, f"projection-{_VERSION}", lambda: _fit_projection(engine, progress))["projection"]


def gate_fit(engine: Engine, progress: bool) -> Tensor:
    """For `Gate`."""
    return fitted(engine, f"gate-{_VERSION}", lambda: _fit_gate(engine, progress))["weights"]


def _fit_projection(engine: Engine, progress: bool) -> dict[str, Tensor]:
    """Centres and whitens, so that no few directions rule every distance, then keeps some directions at random."""
    with progress_bar("Fitting the keys", _SAMPLES * _SAMPLE_TOKENS, progress) as advance:
        hidden = torch.cat([hidden for _, hidden, _ in _samples(engine, advance)]).cpu().double()
    mean = hidden.mean(0)
    strengths, axes = torch.linalg.eigh(hidden.T.cov())
    whitening = axes / (strengths + strengths.mean()).sqrt()
    random = torch.randn(len(mean), len(mean), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    matrix = whitening @ torch.linalg.qr(random)[0][:, :KEY_DIM]
    return {"projection": torch.cat([matrix, -mean[None] @ matrix]).float()}


def _samples(engine: Engine, advance: Advance) -> Iterator[Scored]:
    """Text that the model writes, one token of each sample at a time."""
    stream, generator = engine.prefix.fork(), torch.Generator().manual_seed(0)
    ids = sample_ids(engine, _SAMPLES * _SAMPLE_TOKENS)[::_SAMPLE_TOKENS]
    following = row(ids).T.to(engine.bridge.device)
    for _ in range(_SAMPLE_TOKENS):
        (output,) = stream.outputs(following)
        assert output.logits is not None and output.hidden is not None
        totals = output.logits[:, 0].float().softmax(-1).cumsum(-1)
        drawn = torch.rand(_SAMPLES, 1, generator=generator).to(totals.device) * totals[:, -1:]
        following = torch.searchsorted(totals, drawn)
        yield output.logits[:, 0], output.hidden[:, 0], following[:, 0]
        advance(_SAMPLES)


def _scored(engine: Engine, ids: Tensor, advance: Advance) -> Iterator[Scored]:
    """A text, in chunks."""
    stream, done = engine.prefix.fork(size=2 * _CHUNK_TOKENS), 1
    for chunk in ids[None, :-1].split(_CHUNK_TOKENS, dim=1):
        for output in stream.outputs(chunk):
            assert output.logits is not None and output.hidden is not None
            count = output.logits.shape[1]
            yield output.logits[0], output.hidden[0], ids[done : done + count]
            done += count
            advance(count)


def _fit_gate(engine: Engine, progress: bool) -> dict[str, Tensor]:
    """Later text finds its neighbors in earlier text. The samples do so too, and stand for a store that is no help."""
    projection = projection_fit(engine, progress)
    tiers, start = Tiers(), np.array([[-3, *[0] * (FEATURES - 1), 2.5]] * 2)
    gate, index = Gate(start, tiers), ExactIndex(projection.shape[1], "l2")
    ids = row(sample_ids(engine, _CHUNK_TOKENS * _CHUNKS + 1))[0].to(engine.bridge.device)
    successors = ids[1:].cpu().numpy()

    def observe(logits: Tensor, hidden: Tensor, following: Tensor, sets: tuple[int, ...]) -> None:
        for which in sorted(set(sets)):
            neighbors = Neighbors.none(len(logits), tiers.k)
            neighbors.fill(which, project(hidden, projection), index, successors)
            gate.mix(logits, neighbors, following)
            gate.pending += gate.pending[-1:] * (sets.count(which) - 1)

    with progress_bar("Fitting kNN-LM", len(successors) + _SAMPLES * _SAMPLE_TOKENS, progress) as advance:
        lagging: list[Tensor] = []  # as in a live stream, what is still in the window is no neighbor
        for logits, hidden, following in _scored(engine, ids, advance):
            observe(logits, hidden, following, (STORE, OWN))
            lagging.append(hidden)
            if len(lagging) > 1:
                index.add(project(lagging.pop(0), projection))
        for logits, hidden, following in _samples(engine, advance):
            observe(logits, hidden, following, (STORE,) * _SAMPLE_WEIGHT)

    seen = Evidence.joined(gate.pending)
    for _ in range(_ROUNDS):
        gradients = gate.gradients(seen)
        gate.step(0.5 * (gradients.sum(0) - (gate.weights - start).ravel()), gradients.T @ gradients)
    return {"weights": torch.from_numpy(gate.weights).float()}
