"""Writes the answer to a question with stock `generate()`, after whatever a stream holds."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from retro_mem.lm.engine import Engine, row
from retro_mem.lm.passages import Passage, Span
from retro_mem.lm.recall import CLOSE_MARGIN
from retro_mem.lm.stream import Stream

_SMALL_MODEL_PARAMETERS = 1_000_000_000
_LARGE_MODEL_PASSAGES = 3
_END_OF_ANSWER = re.compile(r"(?<=[^:\s])\s*\n\s*\n")  # a blank line, unless a colon has promised more


@dataclass(frozen=True)
class Answer:
    """`sources` are the passages that the model saw, best first. With none, it answered from its weights alone."""

    text: str
    sources: list[Passage]


def usual_passages(engine: Engine) -> int:
    """A small model reads one passage better than three."""
    return 1 if engine.model.num_parameters() < _SMALL_MODEL_PARAMETERS else _LARGE_MODEL_PASSAGES


def close_to_best(spans: list[Span]) -> list[Span]:
    return [span for span in spans if span.score >= spans[0].score - CLOSE_MARGIN]


class _Reply(StoppingCriteria):
    """Follows the answer token by token, hands on its text as that settles, and stops where it ends."""

    def __init__(self, tokenizer: Any, prompt_tokens: int, on_text: Callable[[str], object] | None) -> None:
        self._tokenizer, self._prompt_tokens, self._on_text = tokenizer, prompt_tokens, on_text
        self.text = ""

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        ids = input_ids[0, self._prompt_tokens :]
        text = self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        text, *rest = _END_OF_ANSWER.split(text, maxsplit=1)
        text = text.rstrip("\ufffd").strip()  # half of a character waits for the other half
        if len(text) > len(self.text):
            piece, self.text = text[len(self.text) :], text
            if self._on_text is not None:
                self._on_text(piece)
        return torch.tensor([bool(rest)], device=input_ids.device)


def write_answer(
    engine: Engine, stream: Stream, asked: list[int], max_new_tokens: int, on_text: Callable[[str], object] | None
) -> str:
    """`asked` is the rest of the user's turn, after what the stream holds."""
    prompt = row(asked + engine.reply_lead).to(engine.bridge.device)
    reply = _Reply(engine.tokenizer, prompt.shape[1], on_text)
    with stream.fork().attached() as model:
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            repetition_penalty=1.0,  # an answer is meant to repeat its source
            pad_token_id=engine.tokenizer.eos_token_id,
            stopping_criteria=StoppingCriteriaList([reply]),
        )
    return reply.text
