"""A lone token's matrix products on the CPU, where torch's own fall well short of the speed of memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from retro_mem.kernels.attention import BYTES_A_THREAD, logits_of
from retro_mem.kernels.jit import in_parallel
from retro_mem.kernels.simd import LANES

_MOST_KERNEL_THREADS = 4  # Python starts them one by one


def plain_linears(model: nn.Module) -> list[nn.Linear]:
    """Quantized, adapted and sharded layers have their own ways."""
    return [m for m in model.modules() if type(m) is nn.Linear and type(m.weight) is nn.Parameter]


@contextmanager
def for_a_lone_token(linears: list[nn.Linear], dtype: torch.dtype) -> Iterator[None]:
    threads = torch.get_num_threads()
    pays = threads > 1 if dtype == torch.float32 else dtype == torch.bfloat16 and threads <= _MOST_KERNEL_THREADS
    linears = [linear for linear in linears if "forward" not in vars(linear)] if pays else []
    try:
        for linear in linears:
            vars(linear)["forward"] = partial(_forward, linear, threads)
        yield
    finally:
        for linear in linears:
            vars(linear).pop("forward", None)


def _forward(linear: nn.Linear, threads: int, x: Tensor) -> Tensor:
    weight, bias, width = linear.weight, linear.bias, linear.in_features
    if x.numel() != width or width % LANES or x.dtype != weight.dtype or not (weight.is_cpu and weight.is_contiguous()):
        return nn.functional.linear(x, weight, bias)
    output = _by_kernel(weight, x) if x.dtype == torch.bfloat16 else _in_parts(weight, x, threads)
    return (output if bias is None else output.add_(bias)).to(x.dtype).view(*x.shape[:-1], -1)


def _in_parts(weight: Tensor, x: Tensor, threads: int) -> Tensor:
    """On many processors, torch's BLAS would give the product just one thread."""
    parts = math.gcd(threads, len(weight))
    return torch.bmm(x.reshape(1, 1, -1).expand(parts, 1, -1), weight.view(parts, -1, x.numel()).mT).view(-1)


def _by_kernel(weight: Tensor, x: Tensor) -> Tensor:
    rows, point = weight.detach().view(torch.int16).numpy(), x.float().contiguous().numpy().reshape(1, 1, -1)
    sums, least = np.empty(len(rows), np.float32), BYTES_A_THREAD // rows[0].nbytes + 1
    in_parallel(lambda a, b: logits_of(point, rows[None, a:b], sums[None, None, a:b]), len(rows), least)
    return torch.from_numpy(sums)
