"""Checks what callers hand an index, and hands results back in the same kind of array."""

import operator
import sys
from typing import Any

import numpy as np

from retro_mem.errors import InvalidInput
from retro_mem.kernels.jit import Array
from retro_mem.kernels.select import first_unusable_row

_INTEGERS = int, np.integer
LARGEST_VALUE = 1e15  # squares must stay finite in float32


def _is_tensor(value: Any) -> bool:
    return type(value) is not np.ndarray and "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_vectors(values: Any, dim: int, what: str) -> Array:
    """A contiguous float32 array [N, dim]."""
    try:
        if _is_tensor(values):
            values = values.detach().cpu().float().numpy()
        vectors = np.ascontiguousarray(values, dtype=np.float32)
    except (TypeError, ValueError) as error:
        lengths = [np.size(row) for row in values] if isinstance(values, list | tuple) else []
        odd = next((f"row {n} has {size} values" for n, size in enumerate(lengths) if size != dim), str(error))
        raise InvalidInput(f"The {what} must be numbers of shape [N, {dim}], but {odd}.") from error
    if vectors.ndim != 2 or vectors.shape[1] != dim:
        raise InvalidInput(f"The {what} must have shape [N, {dim}], not {list(vectors.shape)}.")
    if not vectors.flags.writeable:  # Numba would compile every kernel again for a read-only array
        vectors = vectors.copy()
    row = first_unusable_row(vectors, LARGEST_VALUE)
    if row >= 0:
        raise InvalidInput(f"Row {row} of the {what} holds NaN, infinity or a value beyond {LARGEST_VALUE:g}.")
    return vectors


def as_ids(values: Any) -> Array:
    """A flat int64 array."""
    if _is_tensor(values):
        values = values.cpu().numpy()
    elif isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    ids = np.asarray(list(values) if isinstance(values, set | frozenset) else values).reshape(-1)
    if len(ids) and ids.dtype.kind not in "iu":
        raise InvalidInput(f"Ids must be integers, not {ids.dtype}.")
    return ids.astype(np.int64)


def as_count(value: Any, name: str, most: int) -> int:
    if isinstance(value, _INTEGERS) and 1 <= value <= most:
        return operator.index(value)
    raise InvalidInput(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")


def like(given: Any, array: Array) -> Any:
    """A tensor on the same device if `given` is one, else the array itself."""
    return sys.modules["torch"].from_numpy(array).to(given.device) if _is_tensor(given) else array
