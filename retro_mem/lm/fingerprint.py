"""Tells one model from another, whatever its dtype, device or name."""

import hashlib
import json
from typing import Any

import torch

from retro_mem.storage.manifest import Fingerprint

_SAMPLED_VALUES = 16_384


def fingerprint(model: Any, vocabulary: dict[str, int]) -> Fingerprint:
    """Rounding to another dtype keeps every sign, while even light fine-tuning flips some.

    Parameters count by value alone, since transformers renames and reorders them between releases.
    """
    parameters = []
    for parameter in model.parameters():
        sample = parameter.detach().reshape(-1)[:: parameter.numel() // _SAMPLED_VALUES | 1].float().cpu()
        signs = hashlib.sha256(torch.signbit(sample).numpy().tobytes()).digest()
        parameters.append((signs, float(f"{sample.abs().mean():.4g}")))
    parameters.sort()
    return Fingerprint(
        signs=hashlib.sha256(b"".join(signs for signs, _ in parameters)).hexdigest(),
        magnitudes=[magnitude for _, magnitude in parameters],
        tokenizer=hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest(),
    )
