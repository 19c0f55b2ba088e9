"""What a client may send."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request

from retro_mem.server.refusals import Refusal
from retro_mem.server.settings import MAX_BODY_BYTES, MAX_PROMPT_CHARACTERS, MAX_TOKENS

_BODY_SECONDS = 120
# OpenAI's options that would change the answer, with any true value at which one does not.
_UNSUPPORTED = {"n": 1, "best_of": 1, "response_format": {"type": "text"}} | dict.fromkeys(
    ("tools", "functions", "logprobs", "logit_bias", "echo", "suffix", "audio", "frequency_penalty", "presence_penalty")
)

_Name = Annotated[str, Field(min_length=1, max_length=4096)]
_Ids = Annotated[list[_Name], Field(max_length=10_000)]
_Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class _Ours(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Add(_Ours):
    text: str
    id: _Name | None = None


class Search(_Ours):
    query: str
    k: int = 5
    documents: _Ids | None = None


class Forget(_Ours):
    ids: _Ids = []
    conversation: _Name | None = None
    user: str | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Writing(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    documents: _Ids | None = None

    def sampling(self, characters: int) -> dict[str, Any]:
        """As keywords of `Memory.generate`, for a prompt of so many characters."""
        if characters > MAX_PROMPT_CHARACTERS:
            raise Refusal(413, f"The prompt has over {MAX_PROMPT_CHARACTERS:,} characters. Add it as a document.")
        for name, value in (self.model_extra or {}).items():
            if value and value != _UNSUPPORTED.get(name, value):
                raise Refusal(400, f"This server does not support {name}. Leave it out.")
        shape = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k} if self.temperature else {}
        most = self.max_completion_tokens or self.max_tokens or 256
        return {"max_new_tokens": most, "seed": self.seed, "stop": self.stop or (), **shape}


class Completion(Writing):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None

    @property
    def plain(self) -> dict[str, str]:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {"role": "system" if self.role == "developer" else self.role, "content": text or ""}


class ChatCompletion(Writing):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=10_000)]
    conversation: _Name | None = None
    user: str | None = None
    store: bool | None = None


_Body = TypeVar("_Body", bound=BaseModel)


async def read_body(request: Request, kind: type[_Body]) -> _Body:
    too_large, raw = Refusal(413, f"A request may have {MAX_BODY_BYTES:,} bytes at most."), bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                raw += piece
                if len(raw) > MAX_BODY_BYTES:
                    raise too_large
        return kind.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except TimeoutError as error:
        raise Refusal(408, f"The request took over {_BODY_SECONDS} s to arrive.") from error
    except ValidationError as error:
        deepest = max(error.errors(include_input=False)[:8], key=lambda one: len(one["loc"]))
        place = ".".join(str(part) for part in deepest["loc"] if "[" not in str(part)) or "The body"
        raise Refusal(400, f"{place}: {deepest['msg']}.") from error
