"""Text to the terms of the lexical index: stems, and pairs of adjacent stems, each as a 64-bit hash."""

import hashlib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import regex
import Stemmer

from retro_mem.kernels.jit import Array

# Scripts without spaces count a character as a word, and their pairs do the work of words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.V1)
_WORDS_AT_ONCE = 16_384

# Questions are full of these and prose is not, so their rarity would pass for meaning. They still count in pairs.
_FUNCTION_WORDS = frozenset(
    regex.findall(
        r"\w+",
        """a about after again all also am an and any are as at be because been before being between both but by can
        could did do does doing during each for from had has have having he her here hers him his how i if in into is
        it its me more most my no nor not of off on once only or other our out over own s same she should so some such
        t than that the their them then there these they this those through to too under until up very was we were
        what when where which while who whom whose why will with would you your""",
    )
)


@dataclass(frozen=True)
class Terms:
    """hashes[i] occurs at character places[i]."""

    hashes: Array
    places: Array


def _hash(stem: str) -> int:
    return int.from_bytes(hashlib.blake2b(stem.encode(), digest_size=8).digest(), "little")


def _words(text: str) -> Iterator[tuple[Array, Array, Array]]:
    """Batches of each word's hash, place, and whether it is a content word."""
    stemmer, matches = Stemmer.Stemmer("english"), _WORD.finditer(text)
    while batch := list(islice(matches, _WORDS_AT_ONCE)):
        words = [match[0] for match in batch]
        folded = {word: unicodedata.normalize("NFKC", word).casefold() for word in set(words)}
        hashes = {word: _hash(stemmer.stemWord(fold)) for word, fold in folded.items()}
        yield (
            np.array([hashes[word] for word in words], np.uint64),
            np.array([match.start() for match in batch], np.uint32),
            np.array([folded[word] not in _FUNCTION_WORDS for word in words]),
        )


def find_terms(text: str) -> tuple[Terms, Terms]:
    """The content words, and all pairs of adjacent words."""
    nothing = np.empty(0, np.uint64), np.empty(0, np.uint32), np.empty(0, np.bool_)
    hashes, places, content = (np.concatenate(part) for part in zip(nothing, *_words(text), strict=True))
    pairs = hashes[:-1] * np.uint64(0x9E3779B97F4A7C15) + hashes[1:]
    return Terms(hashes[content], places[content]), Terms(pairs, places[:-1])
