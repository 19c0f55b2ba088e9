"""Keys and values in 8 bits.

A block is a uint8 array with one column for each channel. Its first four rows hold every channel's lowest value and
step as float16; each later row is a token. Ranges are per channel because a few channels of a key dwarf the rest.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

BLOCK_TOKENS = 64
RANGE_ROWS = 4


def rows_for(tokens: int) -> int:
    return tokens + RANGE_ROWS * -(-tokens // BLOCK_TOKENS)


def encode_blocks(values: "Tensor") -> "Tensor":
    """values [T, W] to blocks, one after another [rows_for(T), W], on their own device."""
    import torch

    whole, width, largest = len(values) - len(values) % BLOCK_TOKENS, values.shape[1], torch.finfo(torch.float16).max
    encoded = torch.empty(rows_for(len(values)), width, dtype=torch.uint8, device=values.device)
    parts = values[:whole].reshape(whole // BLOCK_TOKENS, BLOCK_TOKENS, width), values[None, whole:]
    for part, out in zip(parts, encoded.tensor_split([rows_for(whole)]), strict=True):
        if len(out):
            codes, blocks = part.to(torch.float32, copy=True), out.view(len(part), -1, width)
            low = codes.amin(1, keepdim=True).clamp_(-largest, largest).half()
            step = (codes.sub_(low.float()).amax(1, keepdim=True) / 255).clamp_(2.0**-14, largest).half()
            blocks[:, :RANGE_ROWS] = torch.cat([low, step], dim=1).view(torch.uint8).view(-1, RANGE_ROWS, width)
            blocks[:, RANGE_ROWS:] = codes.div_(step.float()).round_().clamp_(0, 255)
    return encoded


def decode_block(block: NDArray[np.uint8], tokens: slice, out: NDArray[np.float32]) -> None:
    """Writes the values of some of a block's tokens to `out`."""
    low, step = block[:RANGE_ROWS].reshape(2, -1).view(np.float16).astype(np.float32)
    np.multiply(block[RANGE_ROWS:][tokens], step, out=out)
    out += low
