"""Spreads a lone token's matrix products over every thread. On many processors, torch's BLAS gives them just one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn


def plain_linears(model: nn.Module) -> list[nn.Linear]:
    """Quantized, adapted and sharded layers have their own ways."""
    return [m for m in model.modules() if type(m) is nn.Linear and type(m.weight) is nn.Parameter]


@contextmanager
def threaded(linears: list[nn.Linear]) -> Iterator[None]:
    threads = torch.get_num_threads()
    linears = [linear for linear in linears if "forward" not in vars(linear)] if threads > 1 else []
    try:
        for linear in linears:
            vars(linear)["forward"] = partial(_in_parts, linear, math.gcd(threads, linear.out_features))
        yield
    finally:
        for linear in linears:
            vars(linear).pop("forward", None)


def _in_parts(linear: nn.Linear, parts: int, x: Tensor) -> Tensor:
    weight, bias, width = linear.weight, linear.bias, linear.in_features
    if x.numel() != width or not weight.is_contiguous():
        return nn.functional.linear(x, weight, bias)
    output = torch.bmm(x.reshape(1, 1, width).expand(parts, 1, width), weight.view(parts, -1, width).mT)
    output = output.view(*x.shape[:-1], -1)
    return output if bias is None else output.add_(bias)
