"""Finds the cheapest search that meets a recall target."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from retro_mem.kernels.jit import Array

_RESCORED = (1.125, 1.25, 1.5, 2, 3, 4, 6, 8, 16, 64)


@dataclass(frozen=True)
class Target:
    """The share of each query's best k keys to find, on average."""

    queries: Array
    k: int
    recall: float


@dataclass(frozen=True)
class Effort:
    """How widely to look (leaves, lists or graph nodes), and how many times k of the finds get an exact score."""

    beam: int
    rescored: float


EXACT = Effort(0, 1)
"""Every key is scored, since no approximate search meets the target."""


def sample_size(dim: int) -> int:
    """Most queries to tune on. Each costs an exact search, which is dearer for wide keys."""
    return 1024 if dim <= 128 else 384


def recalls(scores: Array, truth: Array) -> Array:
    """Each query's recall, given the exact scores [Q, k] of what was found and of the best. A tie counts as found."""
    shares: Array = (scores >= truth[:, -1:]).mean(1)
    return shares


def assured(shares: Array) -> float:
    """The mean recall, less two standard errors, so that other queries like these reach it too."""
    return float(shares.mean() - 2 * shares.std() / np.sqrt(len(shares)))


def cheapest_effort(
    suffices: Callable[[Effort], bool], cost: Callable[[Effort], float], guess: Effort, widest: int
) -> Effort | None:
    """Walks from the guess's amount of rescoring, down and then up, for as long as that lowers the cost."""
    best = least_beam(suffices, guess.rescored, guess.beam, widest)
    less, more = [r for r in _RESCORED[::-1] if r < guess.rescored], [r for r in _RESCORED if r > guess.rescored]
    for steps in (less if best else [], more):
        for rescored in steps:
            if best is None:
                best = least_beam(suffices, rescored, widest, widest)
                continue
            affordable = [
                beam for beam in range(1, min(widest, 2 * best.beam) + 1) if cost(Effort(beam, rescored)) < cost(best)
            ]
            found = affordable and least_beam(suffices, rescored, min(best.beam, affordable[-1]), affordable[-1])
            if not found:
                break
            best = found
    return best


def least_beam(suffices: Callable[[Effort], bool], rescored: float, guess: int, widest: int) -> Effort | None:
    """To within 3%. Strides away from the guess lengthen until they pass the answer, which is then bisected."""
    fails, works, beam, stride = 0, widest + 1, max(1, min(guess, widest)), 0.06
    while works - fails > max(1, works // 32) or (works > widest > fails):
        fails, works = (fails, beam) if suffices(Effort(beam, rescored)) else (beam, works)
        if works > widest:
            beam = min(widest, int(beam * (1 + stride)) + 1)
        else:
            beam = (fails + works) // 2 if fails else max(1, int(beam / (1 + stride)))
        stride = min(1, 2 * stride)
    return Effort(works, rescored) if works <= widest else None
