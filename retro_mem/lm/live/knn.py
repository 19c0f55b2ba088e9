"""kNN-LM: mixes the model's prediction with the tokens that followed similar hidden states.

There are two sets of neighbors, the store's and the stream's own. A small gate gives each its share of every token.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from retro_mem.indexers import Index
from retro_mem.kernels.jit import Array
from retro_mem.lm.live.tiers import Tiers
from retro_mem.storage.successors import Successors

STORE, OWN = 0, 1
FEATURES = 7
_MEMORY_TOKENS = 16_384  # how long the gate's evidence lasts
_LARGEST_STEP = 1.0
_PRIOR = 4.0
_MOST_FILTERED, _MOST_FETCHED = 16_384, 4096
_NONE = -9.0  # the cosine of a neighbor that is not there


@dataclass(frozen=True)
class Neighbors:
    """For T tokens, each set's nearest keys [T, 2, k], best first: their cosines, addresses and next tokens."""

    cosines: Array
    addresses: Array
    tokens: Array

    @staticmethod
    def none(count: int, k: int) -> "Neighbors":
        shape = count, 2, k
        return Neighbors(np.full(shape, _NONE, np.float32), np.full(shape, -1), np.zeros(shape, np.int64))

    def fill(
        self, which: int, keys: Array, index: Index, successors: Array | Successors, spans: Array | None = None
    ) -> None:
        """With `spans`, from those sorted ranges of addresses [N, 2] only."""
        if len(index):
            k = self.cosines.shape[2]
            scores, found = index.search(keys, k) if spans is None else _search_within(index, keys, k, spans)
            self.cosines[:, which] = np.maximum(1 + scores / 2, _NONE)  # the keys are of unit length
            self.addresses[:, which], self.tokens[:, which] = found, successors[found] * (found >= 0)


def _search_within(index: Index, keys: Array, k: int, spans: Array) -> tuple[Array, Array]:
    """An index's filter costs its size at every call, so many keys are searched with the rest and sifted after."""
    count = int(np.diff(spans).sum())
    if count <= _MOST_FILTERED:
        return index.search(keys, k, ids=np.concatenate([np.arange(*span) for span in [(0, 0), *spans]]))
    scores, found = index.search(keys, min(_MOST_FETCHED, 2 * k * len(index) // count) + k)
    inside = spans.ravel().searchsorted(found, "right") % 2 == 1
    best = np.argsort(~inside, axis=1, kind="stable")[:, :k]
    scores, found = np.where(inside, scores, -np.inf), np.where(inside, found, -1)
    return np.take_along_axis(scores, best, 1), np.take_along_axis(found, best, 1)


@dataclass(frozen=True)
class Evidence:
    """What the gate saw for T tokens, and how the model and each neighbor then did on the token that came."""

    features: Array
    cosines: Array
    hits: Array
    model_probabilities: Array

    @staticmethod
    def joined(parts: "list[Evidence]") -> "Evidence":
        return Evidence(
            *(np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True))
        )


class Gate:
    """`weights` [2, FEATURES + 1] give each set's log odds against the model, then the log of 1 / its temperature.

    They start from calibration. Text that is scored moves them on by natural gradient, after it has been scored.
    """

    def __init__(self, weights: Array, tiers: Tiers) -> None:
        self.weights, self._tiers = weights.astype(np.float64), tiers
        self._information = np.zeros((weights.size, weights.size))
        self.pending: list[Evidence] = []

    def mix(self, logits: Tensor, neighbors: Neighbors, following: Tensor) -> Tensor:
        """logits [T, V] with the neighbors mixed in. `following` is the next token of the first rows, where known."""
        logits, device = logits.float(), logits.device
        tokens = torch.from_numpy(neighbors.tokens).flatten(1).to(device)
        total, best = logits.logsumexp(1, keepdim=True), logits.amax(1, keepdim=True)
        chances = logits.gather(1, tokens) - total
        features = _features(
            neighbors, chances.view(neighbors.tokens.shape).cpu().numpy(), (best - total).cpu().numpy()
        )
        if known := len(following):
            probabilities = (logits[:known].gather(1, following[:, None]) - total[:known])[:, 0].cpu().double().exp()
            hits = neighbors.tokens[:known] == following.cpu().numpy()[:, None, None]
            self.pending.append(Evidence(features[:known], neighbors.cosines[:known], hits, probabilities.numpy()))

        shares, closeness = self._shares(features, neighbors.cosines)
        rest = torch.from_numpy(np.log(np.maximum(1 - shares.sum(1, keepdims=True), 1e-12))).float().to(device)
        votes = torch.from_numpy((shares[..., None] * closeness).reshape(tokens.shape)).float().to(device)
        # Only the neighbors' tokens need more than a shift. Their places serve first to add up their votes.
        mixed = logits + rest
        votes = mixed.scatter_(1, tokens, 0).scatter_add_(1, tokens, votes).gather(1, tokens)
        return mixed.scatter_(1, tokens, torch.logaddexp(chances + rest, votes.log()) + total)

    def learn(self) -> None:
        if self.pending:
            gradients, self.pending = self.gradients(Evidence.joined(self.pending)), []
            self._information *= np.exp(-len(gradients) / _MEMORY_TOKENS)
            self._information += gradients.T @ gradients
            self.step(gradients.sum(0), self._information)

    def step(self, gradient: Array, information: Array) -> None:
        step = np.linalg.solve(information + _PRIOR * np.eye(len(gradient)), gradient)
        self.weights += (step / max(1, np.abs(step).max() / _LARGEST_STEP)).reshape(2, -1)
        self.weights[:, -1] = self.weights[:, -1].clip(0, 6)

    def gradients(self, seen: Evidence) -> Array:
        """Of each token's log probability [T, weights]."""
        shares, closeness = self._shares(seen.features, seen.cosines)
        right = shares[..., None] * closeness * seen.hits
        right /= ((1 - shares.sum(1)) * seen.model_probabilities + right.sum((1, 2)) + 1e-300)[:, None, None]
        leads = seen.cosines - (closeness * seen.cosines).sum(2, keepdims=True)
        by_odds = (right.sum(2) - shares)[..., None] * seen.features * (self._tiers.knn_weight is None)
        by_temperature = (right * leads).sum(2) * np.exp(self.weights[:, -1]) * (self._tiers.knn_temperature is None)
        return np.nan_to_num(np.concatenate([by_odds, by_temperature[..., None]], axis=2)).reshape(len(shares), -1)

    def _shares(self, features: Array, cosines: Array) -> tuple[Array, Array]:
        """Each set's share of the probability [T, 2], and each neighbor's share of that [T, 2, k]."""
        weight, temperature = self._tiers.knn_weight, self._tiers.knn_temperature
        sharpness = np.exp(self.weights[:, -1:]) if temperature is None else 1 / temperature
        closeness = np.exp((cosines - cosines[..., :1]) * sharpness) * (cosines > _NONE)
        odds = np.exp((features * self.weights[:, :-1]).sum(2).clip(-30, 10)) * (cosines[..., 0] > _NONE)
        total = odds.sum(1, keepdims=True)
        shares = odds / (1 + total) if weight is None else weight * odds / (total + 1e-300)
        return shares, closeness / np.maximum(closeness.sum(2, keepdims=True), 1)


def _features(neighbors: Neighbors, chances: Array, confidence: Array) -> Array:
    """[T, 2, FEATURES], each of about unit size. `chances` and `confidence` are log probabilities under the model."""
    cosines, nearest = neighbors.cosines.clip(-1, 1), neighbors.cosines[..., 0].clip(-1, 1)
    distance = np.log(1.01 - nearest)
    columns = (
        np.ones_like(nearest),
        -1.2 - distance,
        4 * (nearest - 0.7),
        np.log(1.01 - cosines[..., :8].mean(2)) - distance,
        2 * (neighbors.tokens[..., :8] == neighbors.tokens[..., :1]).mean(2) - 1,
        np.broadcast_to(confidence + 1, nearest.shape),
        chances[..., 0].clip(min=-12) / 3 + 1,
    )
    return np.nan_to_num(np.stack(columns, axis=2))
