"""Gives back the RAM that finished requests have left behind."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_EVERY_SECONDS = 5


@contextmanager
def tidying() -> Iterator[None]:
    """Python's collector counts objects, not a tensor's bytes, and glibc keeps what each thread has freed."""
    done, trim = threading.Event(), ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else int

    def tidy() -> None:
        while not done.wait(_EVERY_SECONDS):
            gc.collect()
            trim(0)

    gc.freeze()  # the libraries' and the model's objects would make each collection slow
    threading.Thread(target=tidy, name="retro-mem-tidy", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        gc.unfreeze()
