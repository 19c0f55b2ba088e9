"""The most memory that a stretch of work has held."""

import threading
from typing import Self

import psutil
import torch

_EVERY_SECONDS = 0.05


class Peak:
    """Samples the process's RAM, less the files that it maps, which the system can take back at any time."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._process, self._ram_bytes, self._done = psutil.Process(), 0, threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self._gpu is not None:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._watcher.join()

    def so_far(self) -> dict[str, int]:
        self._sample()
        gpu = {} if self._gpu is None else {"peak_gpu_bytes": torch.cuda.max_memory_allocated(self._gpu)}
        return {"peak_ram_bytes": self._ram_bytes, **gpu}

    def _sample(self) -> None:
        held = self._process.memory_info()
        self._ram_bytes = max(self._ram_bytes, held.rss - getattr(held, "shared", 0))

    def _watch(self) -> None:
        while not self._done.wait(_EVERY_SECONDS):
            self._sample()
