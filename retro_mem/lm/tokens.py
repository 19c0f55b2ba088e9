"""Users' text to tokens. A string that looks like a special token stays text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from retro_mem.errors import ModelError

_PIECE_CHARACTERS = 16_384
_LAST_WORD_END = regex.compile(r"(?r)\S(?= )")


@dataclass(frozen=True)
class Tokens:
    """ids [N], and the character at which each starts [N + 1]. The last start is the text's length."""

    ids: NDArray[np.uint32]
    starts: NDArray[np.uint32]


class Encoder:
    """A private copy of the tokenizer's core, so that its settings and the user's never meet."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} gives no character offsets. Use the model's fast tokenizer.")
        self._core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._core.no_truncation()
        self._core.no_padding()
        self._core.encode_special_tokens = True

    def vocabulary(self) -> dict[str, int]:
        vocabulary: dict[str, int] = self._core.get_vocab(with_added_tokens=False)
        return vocabulary

    def ids(self, text: str) -> list[int]:
        ids: list[int] = self._core.encode(text, add_special_tokens=False).ids
        return ids

    def text(self, ids: Sequence[int]) -> str:
        return str(self._core.decode(list(ids), skip_special_tokens=True))

    def decoder(self, after: Sequence[int] = ()) -> Callable[[int], str]:
        """Gives the text that each next token adds. Half of a character waits for the other half."""
        stream = DecodeStream(skip_special_tokens=True)
        for id in after:
            stream.step(self._core, id)
        return lambda id: stream.step(self._core, id) or ""

    def tokens(self, text: str) -> Tokens:
        ids, starts = [np.empty(0, np.uint32)], []
        for start, end in _pieces(text):
            encoding = self._core.encode(text[start:end], add_special_tokens=False)
            ids.append(np.array(encoding.ids, np.uint32))
            starts.append(np.array([start + first for first, _ in encoding.offsets], np.uint32))
        places = np.maximum.accumulate(np.concatenate([*starts, np.array([len(text)], np.uint32)]))
        places[0] = 0
        return Tokens(np.concatenate(ids), places)


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    """The tokenizer needs hundreds of bytes a token, so it gets pieces, cut where a token would end anyway."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        word_end = _LAST_WORD_END.search(text, start, end) if end < len(text) else None
        end = word_end.end() if word_end else end
        yield start, end
        start = end
