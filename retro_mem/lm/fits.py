"""What calibration has fitted to a model: kept in the user's cache, or shipped with the package."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from torch import Tensor

from retro_mem.lm.engine import Engine
from retro_mem.storage.scratch import cache_folder

_T = TypeVar("_T")


def cached(engine: Engine, suffix: str, make: Callable[[], bytes], parse: Callable[[bytes], _T], force: bool) -> _T:
    """The suffix names what is fitted, and the version of its method."""
    name = f"{engine.record.fingerprint.signs[:32]}-{suffix}"
    path = cache_folder() / "profiles" / name
    for known in () if force else (path, Path(__file__).parent / "profiles" / name):
        with suppress(OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
            return parse(known.read_bytes())
    made = make()
    with suppress(OSError):  # with no cache, the next process fits it again
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(made)
        os.replace(file.name, path)
    return parse(made)


def fitted(engine: Engine, name: str, fit: Callable[[], dict[str, Tensor]], force: bool = False) -> dict[str, Tensor]:
    """Tensors in float32, on the model's device."""

    def make() -> bytes:
        return safetensors.torch.save({key: tensor.cpu().contiguous() for key, tensor in fit().items()})

    with engine.bridge.lock:
        if force or name not in engine.fits:
            tensors = cached(engine, f"{name}.safetensors", make, safetensors.torch.load, force)
            engine.fits[name] = {key: part.to(engine.bridge.device, torch.float32) for key, part in tensors.items()}
        return engine.fits[name]
