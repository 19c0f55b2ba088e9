"""How kernels are compiled, and spread over threads."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

from numba import njit
from numpy.typing import NDArray

Array = NDArray[Any]
_F = TypeVar("_F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"nogil": True, "cache": True, "error_model": "numpy"}


def kernel(function: _F) -> _F:
    return njit(**_OPTIONS)(function)


def inner(function: _F) -> _F:
    """For a kernel that allocates nothing. It then pays for no reference counts."""
    return njit(_nrt=False, **_OPTIONS)(function)


def summing(function: _F) -> _F:
    """An `inner` kernel whose sums may be reordered, which lets LLVM vectorize them."""
    return njit(_nrt=False, fastmath={"reassoc", "contract", "nsz"}, **_OPTIONS)(function)


def thread_count() -> int:
    """torch's setting, without importing torch for it."""
    if "torch" in sys.modules:
        return int(sys.modules["torch"].get_num_threads())
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    # Numba's own pool would reset torch's thread count and kill forked children. A child gets a pool of its own.
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="retro-mem")


def in_parallel(work: Callable[[int, int], object], count: int, least: int) -> None:
    """Calls work(start, stop) over range(count), on as many threads as can have `least` items each."""
    threads = 1 if count < 2 * least else min(thread_count(), count // least)
    if threads == 1:
        work(0, count)
        return
    ends = [count * i // threads for i in range(threads + 1)]
    others = [_pool(os.getpid()).submit(work, ends[i], ends[i + 1]) for i in range(1, threads)]
    try:
        work(0, ends[1])
    finally:
        wait(others)
    for other in others:
        other.result()
