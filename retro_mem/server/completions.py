"""What the model writes, as OpenAI's completions and their chunks."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse

from retro_mem.server.bodies import ChatCompletion, Writing
from retro_mem.server.refusals import Refusal


class Completing:
    """`sources` is our addition. In a stream it comes with the chunk that has the finish reason."""

    def __init__(self, body: Writing, model: str, refusal_of: Callable[[Exception], Refusal]) -> None:
        self._body, self._is_chat, self._refusal_of = body, isinstance(body, ChatCompletion), refusal_of
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def response(self, events: AsyncGenerator[Any, None]) -> Response:
        """A stream starts only with its first piece, so that a mistake in the request still gets its status."""
        if self._body.stream:
            chunks = self._chunks(await anext(events), events)
            return StreamingResponse(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-store"})
        *_, result = [event async for event in events]
        return JSONResponse(self._last(result, self._text("message", result.text, first=True)) | _usage(result))

    async def _chunks(self, event: Any, events: AsyncGenerator[Any, None]) -> AsyncIterator[str]:
        async with aclosing(events):
            try:
                first = True
                while isinstance(event, str):
                    yield _sent(self._with(self._text("delta", event, first), None))
                    first, event = False, await anext(events)
            except ClientDisconnect:
                return
            except Exception as error:
                yield _sent(self._refusal_of(error).body)
                return
        yield _sent(self._last(event, self._text("delta", "", first)))
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield _sent(self._head | {"choices": []} | _usage(event))
        yield "data: [DONE]\n\n"

    def _text(self, field: str, text: str, first: bool) -> dict[str, Any]:
        return (
            {field: {"content": text} | ({"role": "assistant"} if first else {})} if self._is_chat else {"text": text}
        )

    def _with(self, text: dict[str, Any], reason: str | None) -> dict[str, Any]:
        return self._head | {"choices": [{"index": 0, **text, "logprobs": None, "finish_reason": reason}]}

    def _last(self, result: Any, text: dict[str, Any]) -> dict[str, Any]:
        sources = [asdict(source) for source in result.sources]
        return self._with(text, "length" if result.usage.cut_short else "stop") | {"sources": sources}


def _usage(result: Any) -> dict[str, Any]:
    prompt, new = result.usage.prompt_tokens, result.usage.new_tokens
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}}


def _sent(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
