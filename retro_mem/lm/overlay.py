"""What a live stream has flushed: on disk in nameless files, and searched together with the store."""

import sqlite3
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retro_mem.indexers import Index, TreeIndex
from retro_mem.indexers.terms import find_terms
from retro_mem.kernels.jit import Array
from retro_mem.lm.tokens import Encoder
from retro_mem.storage.contents import DEFAULT_CACHE_BYTES
from retro_mem.storage.documents import Record
from retro_mem.storage.quantized import BLOCK_TOKENS, encode_blocks, rows_for
from retro_mem.storage.scratch import ScratchArray, ScratchFolder, scratch_file, scratch_free_bytes

OVERLAY_ADDRESS = 1 << 50  # past any store's
_MOST_OCCURRENCES = 256  # the latest of a term, so that a search costs the same however long the stream


class Overlay:
    """It reads as one document that grows. Keys and values of `channels` channels are kept for its newest blocks."""

    def __init__(
        self, encoder: Encoder, key_heads: list[tuple[int, int]], head_dim: int, key_dim: int, channels: int
    ) -> None:
        self._key_heads, self._decode = key_heads, encoder.decoder()
        self.indexes: list[Index] = [TreeIndex(head_dim).keep_in(ScratchFolder()) for _ in key_heads]
        self.hidden = TreeIndex(key_dim, "l2").keep_in(ScratchFolder()) if key_dim else None
        self._tokens, self._characters = ScratchArray(np.uint32), ScratchArray("<u4")
        self._successors, self._starts = ScratchArray(np.uint32), ScratchArray(np.int64)
        self._starts.extend(1)[:] = 0
        self._searchable = 0  # characters whose terms are indexed
        self._terms = sqlite3.connect("", check_same_thread=False)  # with no name, it is a temporary file
        self._terms.execute("CREATE TABLE terms (term, address, PRIMARY KEY (term, address)) WITHOUT ROWID")
        weakref.finalize(self, self._terms.close)
        self._channels, self._block_bytes = channels, rows_for(BLOCK_TOKENS) * channels
        self._file = scratch_file(self)
        budget_bytes = min(DEFAULT_CACHE_BYTES, scratch_free_bytes() // 4)
        self._most_blocks = budget_bytes // self._block_bytes if channels else 0
        self._open_block = torch.empty(0, channels, dtype=torch.float32)

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def record(self) -> Record:
        return Record("", OVERLAY_ADDRESS, len(self), "", 0, [])

    @property
    def tokens(self) -> Array:
        return self._tokens.data

    @property
    def successors(self) -> Array:
        return self._successors.data

    @property
    def starts(self) -> Array:
        return self._starts.data

    def text(self, start: int, end: int) -> str:
        return self._characters.data[start:end].tobytes().decode("utf-32-le")

    def take(self, ids: Array, successors: Array, kv: Tensor, hidden_keys: Array) -> None:
        """The next tokens, the token after each, their keys and values [T, layers, 2, G, D] and kNN-LM keys."""
        positions = np.arange(len(self), len(self) + len(ids))
        for index, (layer, head) in zip(self.indexes, self._key_heads, strict=True):
            index.add(kv[:, layer, 0, head].numpy(), OVERLAY_ADDRESS + positions)
        if self.hidden is not None:
            self.hidden.add(hidden_keys, positions)
        if self._most_blocks:
            self._cache(kv.reshape(len(ids), -1))
        self._tokens.append(ids)
        self._successors.append(successors)
        pieces = [self._decode(id) for id in ids.tolist()]
        self._starts.append(len(self._characters) + np.cumsum([len(piece) for piece in pieces]))
        self._characters.append(np.frombuffer("".join(pieces).encode("utf-32-le"), "<u4"))
        self._index_terms()

    def occurrences(self, term: int) -> Array:
        query = "SELECT address FROM terms WHERE term = ? ORDER BY address DESC LIMIT ?"
        found = self._terms.execute(query, (term >> 1, _MOST_OCCURRENCES)).fetchall()
        return np.array(found[::-1], np.int64).reshape(-1)

    def is_cached(self, position: int) -> bool:
        return position // BLOCK_TOKENS > (len(self) - 1) // BLOCK_TOKENS - self._most_blocks

    def block(self, number: int, width: int) -> NDArray[np.uint8]:
        self._file.seek(number % self._most_blocks * self._block_bytes)
        return np.frombuffer(self._file.read(self._block_bytes), np.uint8).reshape(-1, width)

    def _cache(self, rows: Tensor) -> None:
        """A block that is not full is written too, and again when it has more."""
        first, rows = len(self) // BLOCK_TOKENS, torch.cat([self._open_block, rows])
        for number, start in enumerate(range(0, len(rows), BLOCK_TOKENS), first):
            self._file.seek(number % self._most_blocks * self._block_bytes)
            self._file.write(encode_blocks(rows[start : start + BLOCK_TOKENS]).numpy().data)
        self._open_block = rows[len(rows) - len(rows) % BLOCK_TOKENS :].clone()

    def _index_terms(self) -> None:
        """The last word may go on in the next flush, so the last pair of words is read again then."""
        words, pairs = find_terms(self.text(self._searchable, len(self._characters)))
        hashes, places = np.concatenate([words.hashes, pairs.hashes]), np.concatenate([words.places, pairs.places])
        addresses = self.starts.searchsorted(self._searchable + places.astype(np.int64), "right") + OVERLAY_ADDRESS - 1
        rows = zip((hashes >> np.uint64(1)).tolist(), addresses.tolist(), strict=True)  # SQLite's integers are signed
        with self._terms:
            self._terms.executemany("INSERT OR IGNORE INTO terms VALUES (?, ?)", rows)
        self._searchable = self._searchable + int(pairs.places[-1]) if len(pairs.places) else len(self._characters)
