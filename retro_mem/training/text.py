"""Text to train on: its tokenizer, and windows of its tokens."""

from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from retro_mem.errors import InvalidInput
from retro_mem.kernels.jit import Array

_END = "<|endoftext|>"
_PIECE_CHARACTERS = 16_384
_HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS = 0.05, 32_768


def new_tokenizer(text: str, vocab_size: int) -> Any:
    """Byte-level BPE, so that any text can be spelled."""
    core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(
        (text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS)), trainer
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=_END, eos_token=_END, pad_token=_END)


def held_out_apart(ids: Array, longest: int) -> tuple[Array, Array]:
    """The tokens to train on, and those at the end that are kept for the perplexity."""
    cut = len(ids) - max(2, min(_MOST_HELD_OUT_TOKENS, int(_HELD_OUT_SHARE * len(ids))))
    if cut < longest:
        raise InvalidInput(f"The text has {len(ids):,} tokens, too few for a length of {longest:,}. Give more text.")
    return ids[:cut], ids[cut:]


def window(ids: Array, length: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Token ids from anywhere in the text, which are their own labels."""
    drawn = ids[random.integers(len(ids) - length + 1) :][:length].astype(np.int64)
    return drawn, drawn
