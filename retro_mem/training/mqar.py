"""Multi-query associative recall (Arora et al. 2023): pairs of a key and a value, then each key again."""

import numpy as np

from retro_mem.errors import InvalidInput
from retro_mem.kernels.jit import Array
from retro_mem.nn.model import UNSCORED

VALUES = 256  # the first tokens of the vocabulary; the rest are keys
TOKENS_A_PAIR = 4


def mqar(length: int, vocab_size: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Token ids, and labels that score only the value after each key's second time. The keys come back shuffled."""
    pairs = length // TOKENS_A_PAIR
    if not 0 < pairs <= vocab_size - VALUES:
        raise InvalidInput(
            f"A length of {length:,} has {pairs:,} pairs, and a vocabulary of {vocab_size:,} allows 1 to "
            f"{max(0, vocab_size - VALUES):,}. Change the length, or train with a larger vocabulary."
        )
    keys = VALUES + random.choice(vocab_size - VALUES, pairs, replace=False)
    told = np.stack([keys, random.integers(VALUES, size=pairs)], axis=1)
    ids = np.concatenate([told, random.permutation(told)]).ravel()
    labels = np.full_like(ids, UNSCORED)
    labels[2 * pairs + 1 :: 2] = ids[2 * pairs + 1 :: 2]
    return ids, labels
