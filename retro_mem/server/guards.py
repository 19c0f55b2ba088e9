"""Turns away a request before any of its body is read."""

import hmac
import re
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from retro_mem.server.refusals import Refusal
from retro_mem.server.settings import Settings, is_address, is_loopback

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


class Guards:
    """A web page can send requests to loopback, under its own name too if it controls that name's address."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        own = [] if is_loopback(settings.host) else [settings.host, socket.gethostname()]
        self._names = {name.lower() for name in (*settings.allowed_hosts, *own)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["method"])
        await (self._app if refusal is None else refusal.response)(scope, receive, send)

    def _refusal(self, headers: Headers, method: str) -> Refusal | None:
        settings, match = self._settings, _HOST.fullmatch(headers.get("host", "").lower())
        host = (match[1] or match[2]) if match else ""
        if not (is_loopback(host) or host in self._names or (is_address(host) and not is_loopback(settings.host))):
            return Refusal(403, "This server does not answer to that Host. Start it with --allow-host NAME.")
        if "origin" in headers and headers["origin"] not in settings.allowed_origins:
            return Refusal(403, "This server does not answer that web page. Start it with --allow-origin ORIGIN.")
        key, asks_leave = bearer(headers).encode("latin-1"), method == "OPTIONS"  # a browser does so with no key
        if settings.keys and not asks_leave and not any(hmac.compare_digest(key, k.encode()) for k in settings.keys):
            return Refusal(401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.")
        return None
