"""A document on its way into a store: its files fill as the model reads, and nobody else sees them yet."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from retro_mem.storage.documents import PART_TOKENS, part_name
from retro_mem.storage.files import PRIVATE_FOLDER, durable, private
from retro_mem.storage.quantized import BLOCK_TOKENS, encode_block

HIDDEN = "hidden"
_KEYS_AT_ONCE = 16_384


class Draft:
    """Takes the flushes of `tokens` tokens. It keeps the keys of `key_heads`, and the keys and values of `parts`."""

    def __init__(self, folder: Path, tokens: int, key_heads: list[tuple[int, int]], parts: range) -> None:
        folder.mkdir(PRIVATE_FOLDER)
        self.folder, self.parts = folder, parts
        self._tokens, self._key_heads = tokens, key_heads
        self._taken = 0
        self._unwritten: NDArray[np.float32] | None = None
        self._open_part = ExitStack()
        self._part: BinaryIO | None = None

    @property
    def first_cached(self) -> int:
        """Flushes from this token on must hold every layer."""
        return min(self._tokens, self.parts.start * PART_TOKENS)

    def take(self, flushed: NDArray[np.float32], hidden_keys: NDArray[np.float32] | None) -> None:
        """The next tokens' keys and values [T, layers, 2, G, D], all on one side of `first_cached`, and kNN-LM keys."""
        for number, (layer, head) in enumerate(self._key_heads):
            self._append(number, flushed[:, layer, 0, head])
        if hidden_keys is not None:
            self._append(HIDDEN, hidden_keys)
        self._taken += len(flushed)
        if self._taken > self.first_cached and self.parts:
            self._cache(flushed.reshape(len(flushed), -1))

    def keys(self, name: int | str, dim: int, count: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """The first `count` keys of key_heads[name], or HIDDEN, in batches, each with the position of its first."""
        for start in range(0, count, _KEYS_AT_ONCE):
            values = min(_KEYS_AT_ONCE, count - start) * dim
            yield start, np.fromfile(self._keys_path(name), np.float32, values, offset=4 * start * dim).reshape(-1, dim)

    def close(self) -> None:
        self._open_part.close()

    def _cache(self, rows: NDArray[np.float32]) -> None:
        if self._unwritten is not None:
            rows = np.concatenate([self._unwritten, rows])
        while len(rows) >= BLOCK_TOKENS or (len(rows) and self._taken == self._tokens):
            part, place = divmod(self._taken - len(rows), PART_TOKENS)
            if place == 0:
                self._open_part.close()
                self._part = self._open_part.enter_context(durable(self.folder / part_name(part)))
            assert self._part is not None
            self._part.write(encode_block(rows[:BLOCK_TOKENS]).data)
            rows = rows[BLOCK_TOKENS:]
        self._unwritten = rows if len(rows) else None

    def _append(self, name: int | str, keys: NDArray[np.float32]) -> None:
        with open(self._keys_path(name), "ab", opener=private) as file:
            file.write(keys.tobytes())

    def _keys_path(self, name: int | str) -> Path:
        return self.folder / f"keys-{name}"
