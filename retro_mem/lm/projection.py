"""From a final hidden state to the key by which kNN-LM finds it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KEY_DIM = 256


def project(hidden: Tensor, projection: Tensor) -> NDArray[np.float32]:
    """Keys [T, K] of unit length for hidden states [T, E]. The projection [E + 1, K] ends with its offset."""
    keys = torch.addmm(projection[-1], hidden.float(), projection[:-1])
    return torch.nn.functional.normalize(keys.nan_to_num(0, 0, 0), dim=1).cpu().numpy()
