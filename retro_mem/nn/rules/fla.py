"""flash-linear-attention's kernels, for a GPU where that package is installed."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_WIDEST = 256


def serves(q: Tensor, width: int) -> bool:
    return q.is_cuda and q.ndim == 4 and width <= _WIDEST and _is_installed()


def call(name: str, state: Tensor, q: Tensor, k: Tensor, v: Tensor, **gates: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs and the final state, with every tensor in our layout."""
    q, k, v = (x.transpose(1, 2).to(torch.bfloat16).contiguous() for x in (q, k, v))
    gates = {gate: x.transpose(1, 2).contiguous() for gate, x in gates.items()}
    output, state = _kernel(name)(q, k, v, **gates, scale=1.0, initial_state=state, output_final_state=True)
    return output.transpose(1, 2).to(state.dtype), state


@cache
def _is_installed() -> bool:
    return find_spec("fla") is not None


def _kernel(name: str) -> Callable[..., Any]:
    kernel: Callable[..., Any] = getattr(import_module(f"fla.ops.{name}"), f"chunk_{name}")
    return kernel
