"""The routes."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from retro_mem.lm.live.chat import Chat
from retro_mem.memory import Memory
from retro_mem.server import bodies
from retro_mem.server.completions import Completing
from retro_mem.server.guards import Guards, bearer
from retro_mem.server.lanes import Lane
from retro_mem.server.refusals import Refusal
from retro_mem.server.settings import MAX_PROMPT_CHARACTERS, Settings

_CLIENTS = "api/"  # the start of each client's conversation's id
_OPEN_CHATS = 4  # each holds a window

_log = logging.getLogger("retro_mem")

_Handler = Callable[[Request], Awaitable[Response]]


class Api:
    """Writing, searching, adding and forgetting each have a lane, so that none waits long for another."""

    def __init__(self, memory: Memory, settings: Settings) -> None:
        self._memory, self._settings, facts = memory, settings, memory.info()
        self._path, name = facts["path"], facts["model"]
        self._model = {"id": Path(name).name if os.path.isabs(name) else name, "object": "model"}
        self._model |= {"created": int(time.time()), "owned_by": "retro-mem"}
        self._lanes = [Lane(name, settings.queue) for name in ("write", "search", "add", "forget")]
        self._writing, self._searching, self._adding, self._forgetting = self._lanes
        self._chat = lru_cache(_OPEN_CHATS)(self._resume)
        posts = {
            "chat/completions": self._chat_completion,
            "completions": self._completion,
            "add": self._add,
            "search": self._search,
            "forget": self._forget,
        }
        routes = [Route(f"/v1/{path}", self._refusing(handler), methods=["POST"]) for path, handler in posts.items()]
        routes += [Route(path, self._refusing(self._models)) for path in ("/v1/models", "/v1/models/{name:path}")]
        cors = {"allow_origins": settings.allowed_origins, "allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        middleware = [Middleware(Guards, settings), Middleware(CORSMiddleware, **cors)]  # type: ignore[arg-type]
        self.app = Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_route})

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    async def _models(self, request: Request) -> Response:
        if (name := request.path_params.get("name")) not in (None, self._model["id"]):
            raise Refusal(404, f"This server has only {self._model['id']}.")
        return JSONResponse(self._model if name else {"object": "list", "data": [self._model]})

    async def _completion(self, request: Request) -> Response:
        self._writing.require_room()
        body = await bodies.read_body(request, bodies.Completion)
        prompt = body.prompt if isinstance(body.prompt, str) else body.prompt[0]
        options = body.sampling(len(prompt))

        def work(on_text: Callable[[str], None]) -> Any:
            return self._memory.generate(prompt, documents=self._public(body.documents), on_text=on_text, **options)

        return await Completing(body, self._model["id"], self._refusal).response(self._writing.run(request, work))

    async def _chat_completion(self, request: Request) -> Response:
        self._writing.require_room()
        body = await bodies.read_body(request, bodies.ChatCompletion)
        messages = [message.plain for message in body.messages]
        options = body.sampling(sum(len(message["content"]) for message in messages))
        if body.store and body.conversation is None:
            raise Refusal(400, "To have a chat stored, name its `conversation`.")
        if body.conversation is not None:
            self._require_writable()
        if messages[-1]["role"] != "user":
            raise Refusal(400, "The last message must be the user's.")

        def work(on_text: Callable[[str], None]) -> Any:
            documents = self._public(body.documents)
            if body.conversation is None:
                return self._memory.reply(messages, documents=documents, on_text=on_text, **options)
            system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
            name = _own(request, body.user, body.conversation)
            if sum(message["role"] != "system" for message in messages) > 1 and not self._memory._store.holds(name):
                raise Refusal(400, "A new conversation starts with one user message. Earlier ones would not be stored.")
            chat = self._chat(name, system.strip() or None, documents)
            return chat.say(messages[-1]["content"], on_text=on_text, **options)

        return await Completing(body, self._model["id"], self._refusal).response(self._writing.run(request, work))

    async def _add(self, request: Request) -> Response:
        self._require_writable()
        self._adding.require_room()
        body = await bodies.read_body(request, bodies.Add)
        if len(body.text) > MAX_PROMPT_CHARACTERS:
            raise Refusal(413, f"The text has over {MAX_PROMPT_CHARACTERS:,} characters. Use `retro-mem add`.")
        if body.id is not None and body.id.startswith(_CLIENTS):
            raise Refusal(400, f"Ids that start with {_CLIENTS} are kept for conversations.")
        return await _json(self._adding, request, lambda: asdict(self._memory.add(body.text, body.id)))

    async def _search(self, request: Request) -> Response:
        self._searching.require_room()
        body = await bodies.read_body(request, bodies.Search)

        def work() -> dict[str, Any]:
            passages = self._memory.search(body.query, body.k, documents=self._public(body.documents))
            return {"passages": [asdict(passage) for passage in passages]}

        return await _json(self._searching, request, work)

    async def _forget(self, request: Request) -> Response:
        self._require_writable()
        self._forgetting.require_room()
        body = await bodies.read_body(request, bodies.Forget)
        own = [] if body.conversation is None else [_own(request, body.user, body.conversation)]
        if not (body.ids or own):
            raise Refusal(400, "Name the `ids` of documents, or a `conversation`.")

        def work() -> dict[str, Any]:
            self._memory.forget(*self._public(body.ids) or (), *own)
            self._chat.cache_clear()
            return {"forgotten": [*body.ids, *own]}

        return await _json(self._forgetting, request, work)

    def _resume(self, name: str, system: str | None, documents: tuple[str, ...] | None) -> Chat:
        return self._memory.chat(name, system=system, documents=documents)

    def _public(self, ids: list[str] | None) -> tuple[str, ...] | None:
        """To a client, a conversation is no more there than a document that was never added."""
        for id in ids or ():
            if self._memory._store.record(id) is None:
                raise Refusal(404, f"The store has no document {id!r}.")
        return None if ids is None else tuple(ids)

    def _require_writable(self) -> None:
        if self._settings.read_only:
            raise Refusal(403, "This server is read-only.")

    def _refusal(self, error: Exception) -> Refusal:
        if (refusal := Refusal.of(error, self._path)).status == 500:
            _log.error("A request failed: %s: %s", type(error).__name__, error, exc_info=error)
        return refusal

    def _refusing(self, handler: _Handler) -> _Handler:
        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                return self._refusal(error).response

        return handle


def _own(request: Request, user: str | None, name: str) -> str:
    """The id of a client's conversation. Only the same key and `user` lead to it."""
    return f"{_CLIENTS}{hashlib.sha256(json.dumps([bearer(request.headers), user]).encode()).hexdigest()[:32]}/{name}"


async def _json(lane: Lane, request: Request, work: Callable[[], dict[str, Any]]) -> Response:
    (result,) = [event async for event in lane.run(request, lambda _: work())]
    return JSONResponse(result)


def _no_route(request: Request, error: Any) -> Response:
    return Refusal(error.status_code, f"{error.detail}. The API is under /v1.").response
