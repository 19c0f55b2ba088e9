"""Pairs a store with its model: makes the one for the other, or loads the model that a store was made with."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from retro_mem.lm.calibration import profile_for
from retro_mem.lm.engine import Engine
from retro_mem.lm.live.knn_fit import projection_fit
from retro_mem.lm.loading import canonical_name
from retro_mem.storage.manifest import Manifest


def create_store(engine: Engine, path: Path, knn_lm: bool, progress: bool) -> None:
    projection = projection_fit(engine, progress).cpu().numpy() if knn_lm else None
    Manifest(engine.record, profile_for(engine, progress), projection).create(path)
    engine.require_same(Manifest.read(path).model, path)  # another process may have been first


def engine_for(path: Path, model: Any, load: Callable[[Any, str | None], Engine]) -> Engine:
    """With no `model`, the store's own. `load` takes a model and its revision."""
    built_with = Manifest.read(path).model
    model = built_with.name if model is None else model
    same_name = isinstance(model, str | os.PathLike) and canonical_name(model) == built_with.name
    engine = load(model, built_with.revision if same_name else None)
    engine.require_same(built_with, path)
    return engine
