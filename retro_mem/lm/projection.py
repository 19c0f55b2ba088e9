"""From a final hidden state to the key by which kNN-LM finds it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retro_mem.storage.manifest import Manifest

KEY_DIM = 256


def projection_of(manifest: Manifest, device: torch.device) -> Tensor | None:
    return None if manifest.projection is None else torch.from_numpy(manifest.projection).to(device)


def projected(hidden: Tensor, projection: Tensor) -> Tensor:
    """Keys [..., K] of unit length for hidden states [..., E]. The projection [E + 1, K] ends with its offset."""
    keys = torch.nn.functional.linear(hidden.float(), projection[:-1].T, projection[-1])
    return torch.nn.functional.normalize(keys.nan_to_num(0, 0, 0), dim=-1)


def project(hidden: Tensor, projection: Tensor) -> NDArray[np.float32]:
    return projected(hidden, projection).cpu().numpy()
