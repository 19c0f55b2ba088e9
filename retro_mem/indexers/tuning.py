"""Finds the least search effort that meets a recall target."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from retro_mem.kernels.jit import Array

MAX_SAMPLE = 1024


@dataclass(frozen=True)
class Target:
    """The share of each query's best k keys to find, on average."""

    queries: Array
    k: int
    recall: float


def recalls(scores: Array, truth: Array) -> Array:
    """Each query's recall, given the exact scores [Q, k] of what was found and of the best. A tie counts as found."""
    shares: Array = (scores >= truth[:, -1:]).mean(1)
    return shares


def assured(shares: Array) -> float:
    """The mean recall, less two standard errors, so that other queries like these reach it too."""
    return float(shares.mean() - 2 * shares.std() / np.sqrt(len(shares)))


def least_effort(suffices: Callable[[int], bool], low: int, high: int) -> int | None:
    """The least effort in [low, high] that suffices, to within 3%, or None. Small efforts are tried first."""
    failed, effort = low - 1, low
    while not suffices(effort):
        if effort >= high:
            return None
        failed, effort = effort, min(high, 2 * effort)
    while effort - failed > max(1, effort // 32):
        middle = (failed + effort) // 2
        failed, effort = (failed, middle) if suffices(middle) else (middle, effort)
    return effort
