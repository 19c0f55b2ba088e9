"""A loaded model with what reading and answering need of it: its bridge, its encoder and its prompt."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retro_mem.errors import InvalidInput, ModelMismatch
from retro_mem.lm.bridge import Bridge
from retro_mem.lm.fingerprint import fingerprint
from retro_mem.lm.loading import Loaded, choose_window
from retro_mem.lm.stream import Stream
from retro_mem.lm.template import Template
from retro_mem.lm.tokens import Encoder
from retro_mem.storage.contents import PASSAGE_TOKENS
from retro_mem.storage.manifest import Head, ModelRecord

# Small models ramble, or repeat the question, unless the reply is opened for them.
_OPENED_REPLY = "The short answer is:"
_ANSWER_ROOM_TOKENS = 16


def row(ids: Sequence[int] | np.ndarray[Any, Any]) -> Tensor:
    """Token ids as a batch of one."""
    return torch.from_numpy(np.array(ids, np.int64))[None]


class Engine:
    """Every prompt is the prefix, then any passages, then `question_lead`, the question and `reply_lead`."""

    def __init__(self, loaded: Loaded, window: int | None) -> None:
        self.model, self.tokenizer = loaded.model, loaded.tokenizer
        self.encoder = Encoder(self.tokenizer)
        self.bridge = bridge = Bridge(self.model, choose_window(window, self.model.config))
        identity = fingerprint(self.model, self.encoder.vocabulary())
        self.record = ModelRecord(
            loaded.name, loaded.revision, bridge.layers, bridge.kv_heads, bridge.head_dim, identity
        )

        self.template = Template(self.tokenizer, self.encoder)
        self._prefix_ids = self.template.prefix
        self.reply_lead = self.template.to_opened_reply(_OPENED_REPLY)
        self.separator = self.encoder.ids("\n\n")
        self.fits: dict[str, dict[str, Tensor]] = {}  # those that `fitted` has loaded
        self.question_lead = self.encoder.ids("\n\nQuestion:")
        self._lone_question_lead = self.encoder.ids("Question:")

    @cached_property
    def prefix(self) -> Stream:
        """The stream that every other is forked from."""
        return self.new_prefix()

    def new_prefix(self, capacity: int | None = None) -> Stream:
        stream = Stream(self.bridge, capacity)
        stream.read(row(self._prefix_ids))
        return stream

    def require_same(self, built_with: ModelRecord, store: object) -> None:
        if not self.record.is_same(built_with):
            raise ModelMismatch(
                f"{store} was built with {built_with}, not {self.record}. Load that model, or move the store to "
                "this one with `retro-mem rebuild -m`."
            )

    def room_for_passages(self, question: Sequence[int]) -> int:
        """Tokens of the window left by the prefix, the question and the start of its answer."""
        used = len(self._prefix_ids) + len(self.question_lead) + len(question) + len(self.reply_lead)
        return self.bridge.window - used - _ANSWER_ROOM_TOKENS

    def question_ids(self, question: str) -> list[int]:
        limit = self.room_for_passages([]) - PASSAGE_TOKENS
        # No token is this long, so a longer text need not be tokenized to be refused.
        ids = self.encoder.ids(" " + question.strip()[: 128 * self.bridge.window])
        if len(ids) > limit:
            raise InvalidInput(
                f"The question has more than the {max(0, limit):,} tokens that fit beside a passage in a window of "
                f"{self.bridge.window:,}. Shorten it, set a larger window, or add the text as a document."
            )
        return ids

    def queries(self, questions: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
        """Unrotated queries [B, H, T, D] of the questions' [B, T] own tokens, with no passage in the window."""
        lead = row(self._lone_question_lead).expand(len(questions), -1)
        found = self.prefix.queries(torch.cat([lead, questions], dim=1), layers)
        return {layer: queries[:, :, lead.shape[1] :].cpu() for layer, queries in found.items()}

    def head_queries(self, questions: Tensor, heads: Sequence[Head]) -> list[np.ndarray[Any, Any]]:
        """The same for each of some heads, as [B * T, D]."""
        found = self.queries(questions, [head.layer for head in heads])
        return [found[head.layer][:, head.query].flatten(0, 1).numpy() for head in heads]
