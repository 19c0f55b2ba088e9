"""Keys and values in 8 bits.

A block is a uint8 array with one column for each channel. Its first four rows hold every channel's lowest value and
step as float16; each later row is a token. Ranges are per channel because a few channels of a key dwarf the rest.
"""

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 64
RANGE_ROWS = 4


def rows_for(tokens: int) -> int:
    return tokens + RANGE_ROWS * -(-tokens // BLOCK_TOKENS)


def encode_block(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """values [T, W] to a block [4 + T, W]."""
    largest = float(np.finfo(np.float16).max)
    low = values.min(0).clip(-largest, largest).astype(np.float16)
    step = ((values.max(0) - low) / 255).clip(2.0**-14, largest).astype(np.float16)
    codes = values - low.astype(np.float32)
    codes /= step.astype(np.float32)
    block = np.empty((RANGE_ROWS + len(values), values.shape[1]), np.uint8)
    block[:RANGE_ROWS] = np.stack([low, step]).view(np.uint8).reshape(RANGE_ROWS, -1)
    block[RANGE_ROWS:] = np.rint(codes, out=codes).clip(0, 255, out=codes)
    return block


def decode_block(block: NDArray[np.uint8], tokens: slice, out: NDArray[np.float32]) -> None:
    """Writes the values of some of a block's tokens to `out`."""
    low, step = block[:RANGE_ROWS].reshape(2, -1).view(np.float16).astype(np.float32)
    np.multiply(block[RANGE_ROWS:][tokens], step, out=out)
    out += low
