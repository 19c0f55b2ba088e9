"""Binds the socket, and serves on it."""

import socket
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from retro_mem.errors import InvalidInput, needs_extra
from retro_mem.server.settings import MAX_CONNECTIONS, Settings
from retro_mem.server.tidying import tidying

with needs_extra("serve", "server"):
    import pydantic  # noqa: F401
    import starlette  # noqa: F401
    import uvicorn

if TYPE_CHECKING:
    from retro_mem.memory import Memory


def bind(settings: Settings) -> socket.socket:
    """Before the model is loaded, so that a port in use is told at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise InvalidInput(f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each streamed token would wait for the next
    return listener


def serve(
    memory: "Memory", settings: Settings, listener: socket.socket, on_ready: Callable[[uvicorn.Server], object]
) -> None:
    """Until it is interrupted, or the server's `should_exit` is set."""
    from retro_mem.server.app import Api
    from retro_mem.server.lanes import on_own_thread

    on_own_thread(memory.warm_up)
    with closing(Api(memory, settings)) as api, tidying():
        config = uvicorn.Config(
            api.app,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that none sends on one that is closing
            timeout_graceful_shutdown=5,
        )
        on_ready(server := uvicorn.Server(config))
        server.run([listener])
