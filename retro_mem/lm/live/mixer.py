"""Finds a live stream's neighbors, in the store and in its overlay, and mixes them into its logits."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from retro_mem.kernels.jit import Array
from retro_mem.lm.engine import Engine
from retro_mem.lm.live.knn import OWN, STORE, Gate, Neighbors
from retro_mem.lm.live.knn_fit import gate_fit, projection_fit
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.live.trail import Trail
from retro_mem.lm.projection import project, projection_of
from retro_mem.lm.scope import Scope
from retro_mem.store import Snapshot, Store


class Mixer:
    """Nothing is fitted until there is a neighbor."""

    def __init__(self, engine: Engine, store: Store, tiers: Tiers, progress: bool) -> None:
        self._engine, self._store, self._tiers, self._progress = engine, store, tiers, progress
        self._gate: Gate | None = None

    @cached_property
    def _projection(self) -> Tensor:
        stored = projection_of(self._store.manifest, self._engine.bridge.device)
        return projection_fit(self._engine, self._progress) if stored is None else stored

    def keys(self, hidden: Tensor) -> Array:
        return project(hidden, self._projection)

    def learn(self) -> None:
        if self._gate is not None:
            self._gate.learn()

    def mix(self, scope: Scope, logits: Tensor, hidden: Tensor, following: Tensor, trail: Trail | None) -> Tensor:
        """logits [T, V] for hidden states [T, E]. `following` is the token after each but the last."""
        if scope.overlay is None and not self._store.manifest.key_dim:
            return logits
        keys = self.keys(hidden)

        def in_store(snapshot: Snapshot) -> Neighbors:
            found, indexes = Neighbors.none(len(keys), self._tiers.k), snapshot.indexes
            if indexes.hidden is not None:
                found.fill(STORE, keys, indexes.hidden, indexes.successors, _spans(scope, snapshot))
            return found

        neighbors = self._store.read(in_store)
        if scope.overlay is not None and scope.overlay.hidden is not None:
            neighbors.fill(OWN, keys, scope.overlay.hidden, scope.overlay.successors)
        if (neighbors.addresses[..., 0] < 0).all():
            return logits
        if self._gate is None:
            self._gate = Gate(gate_fit(self._engine, self._progress).cpu().numpy(), self._tiers)
        with torch.inference_mode():
            mixed = self._gate.mix(logits, neighbors, following)
        if trail is not None:
            tokens = neighbors.tokens[-1, STORE]
            gains = (mixed[-1, tokens] - logits[-1, tokens]).cpu().numpy()
            trail.foretold(neighbors.addresses[-1, STORE], tokens, gains)
        return mixed


def _spans(scope: Scope, snapshot: Snapshot) -> Array | None:
    if scope.documents is None:
        return None
    records = filter(None, map(snapshot.contents.by_id, set(scope.documents)))
    return np.array(sorted((r.address, r.address + r.tokens) for r in records), np.int64).reshape(-1, 2)
