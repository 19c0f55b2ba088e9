"""Continues a stream with stock `generate()`."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import regex
import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.stream import Stream

MAX_NEW_TOKENS = 1 << 24
_ENDING_CHARACTERS = 64  # how far back an ending may start
_MOST_STOPS, _STOP_CHARACTERS = 16, 1024
_NEXT_SPEAKER = regex.compile(r"\s*\n(User|Assistant):")  # a model with no chat template writes both parts

OnText = Callable[[str], object] | None


@dataclass(frozen=True)
class Sampling:
    """Greedy at a temperature of 0. The words mean what they do in transformers."""

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        as_count(self.max_new_tokens, "max_new_tokens", MAX_NEW_TOKENS)
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise InvalidInput(f"temperature must be 0 or more, not {self.temperature!r}.")
        if self.top_k is not None:
            as_count(self.top_k, "top_k", 1 << 24)
        if self.top_p is not None and not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise InvalidInput(f"top_p must lie in (0, 1], not {self.top_p!r}.")
        if self.seed is not None and not (isinstance(self.seed, int) and 0 <= self.seed < 1 << 63):
            raise InvalidInput(f"seed must be a whole number from 0 to 2^63 - 1, not {self.seed!r}.")
        if not self.temperature and (self.top_k or self.top_p):
            raise InvalidInput("top_k and top_p shape sampling, so they need a temperature above 0.")
        if len(self.stops) > _MOST_STOPS or not all(
            isinstance(s, str) and 0 < len(s) <= _STOP_CHARACTERS for s in self.stops
        ):
            raise InvalidInput(f"stop must be up to {_MOST_STOPS} strings of 1 to {_STOP_CHARACTERS:,} characters.")

    @property
    def stops(self) -> list[str]:
        return list(self.stop) if isinstance(self.stop, list | tuple) else [self.stop]  # type: ignore[list-item]

    @property
    def options(self) -> dict[str, Any]:
        shape = {"temperature": float(self.temperature), "top_k": self.top_k or 0, "top_p": self.top_p or 1.0}
        return {"max_new_tokens": self.max_new_tokens, "do_sample": self.temperature > 0} | (
            shape if self.temperature else {}
        )


@dataclass(frozen=True)
class Usage:
    """`cut_short` if the text ended only because `max_new_tokens` was reached."""

    prompt_tokens: int
    new_tokens: int
    cut_short: bool


class Writer(StoppingCriteria):
    """Follows the output token by token, hands on its text as that settles, and stops where `ending` matches.

    A reply is trimmed of the space around it. `ends` counts the characters written after each token, before that.
    """

    def __init__(
        self,
        on_text: OnText,
        reply: bool,
        ending: regex.Pattern[str] | None = None,
        on_token: Callable[[int], object] = int,
    ) -> None:
        self._on_text, self._reply, self._ending, self._on_token = on_text, reply, ending, on_token
        self._decode: Callable[[int], str] = str
        self._pieces: list[str] = []
        self._waiting = self._before = ""
        self._end_tokens: list[int] = []
        self.ends: list[int] = []
        self.ended = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def write(self, engine: Engine, stream: Stream, prompt: list[int], sampling: Sampling) -> str:
        """`prompt` is what the stream has yet to read."""
        self.begin(engine, prompt)
        if endings := [*map(regex.escape, sampling.stops), *([self._ending.pattern] if self._ending else [])]:
            self._ending = regex.compile("|".join(endings))
        ids, device = row(prompt).to(engine.bridge.device), engine.bridge.device
        with torch.random.fork_rng(
            [device] * (device.type != "cpu"), sampling.seed is not None, device_type=device.type
        ):
            if sampling.seed is not None:
                torch.manual_seed(sampling.seed)
            continuing(stream).generate(
                ids,
                attention_mask=torch.ones_like(ids),
                num_beams=1,
                num_return_sequences=1,
                use_cache=True,
                cache_implementation=None,
                disable_compile=True,
                repetition_penalty=1.0,  # the output is meant to repeat its source
                pad_token_id=engine.tokenizer.eos_token_id,
                stopping_criteria=StoppingCriteriaList([self]),
                **sampling.options,
            )
        return self.finish()

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        return torch.tensor([self.take(int(input_ids[0, -1]))], device=input_ids.device)

    def begin(self, engine: Engine, prompt: list[int]) -> None:
        self._decode = engine.encoder.decoder(after=prompt[-8:])
        ends = engine.model.generation_config.eos_token_id
        self._end_tokens = ends if isinstance(ends, list) else [ends]

    def usage(self, prompt_tokens: int) -> Usage:
        return Usage(prompt_tokens, len(self.ends), not self.ended)

    def finish(self) -> str:
        self._hand_on(self._waiting.rstrip() if self._reply else self._waiting)
        return self.text

    def take(self, token: int) -> bool:
        """Returns whether the text has come to its end."""
        self._on_token(token)
        piece = self._decode(token)
        self.ends.append(len(piece) + (self.ends[-1] if self.ends else 0))
        self._waiting += piece
        # What may yet turn out to be an ending waits.
        ending = self._ending and self._ending.search(self._before + self._waiting, len(self._before), partial=True)
        settled = self._waiting[: ending.start() - len(self._before)] if ending else self._waiting
        if ended := bool(ending and not ending.partial):
            self._waiting = settled
        self._hand_on(settled.rstrip() if self._reply else settled)
        self.ended = ended or token in self._end_tokens
        return self.ended

    def _hand_on(self, settled: str) -> None:
        self._waiting = self._waiting[len(settled) :]
        if piece := settled.lstrip() if self._reply and not self._pieces else settled:
            self._pieces.append(piece)
            self._before = (self._before + piece)[-_ENDING_CHARACTERS:]
            if self._on_text is not None:
                self._on_text(piece)


def reply_writer(engine: Engine, on_text: OnText, on_token: Callable[[int], object]) -> Writer:
    return Writer(on_text, reply=True, ending=None if engine.template.is_chat else _NEXT_SPEAKER, on_token=on_token)


def continuing(stream: Stream) -> Any:
    """A twin of the model, on the same weights, whose `forward` reads on in the stream. Rows must be unpadded."""
    twin = copy.copy(stream.bridge.model)

    @functools.wraps(stream.bridge.stock_forward)  # generate() reads the signature
    def forward(input_ids: Tensor, logits_to_keep: int = 1, **_: Any) -> CausalLMOutputWithPast:
        logits: Any = stream.logits(input_ids, logits_to_keep)
        return CausalLMOutputWithPast(logits=logits)

    twin.forward = forward
    return twin
