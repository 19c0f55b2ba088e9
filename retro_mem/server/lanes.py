"""Runs requests one after another on a thread, and gives up on those whose client has gone."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from retro_mem.lm.bridge import interruptible
from retro_mem.server.refusals import Refusal

_T = TypeVar("_T")

Work = Callable[[Callable[[str], None]], Any]
"""Takes a function to call with each piece of text, and returns a result that is no string."""


class _Abandoned(BaseException):
    """Like KeyboardInterrupt, it passes through whatever handles errors."""


class Lane:
    def __init__(self, name: str, most: int) -> None:
        self._thread, self._most = ThreadPoolExecutor(1, f"retro-mem-{name}"), most
        self._admitted: set[Future[Any]] = set()

    def require_room(self) -> None:
        if len(self._admitted) >= self._most:
            raise Refusal(429, f"{self._most} requests of this kind are waiting already. Try again later.")

    async def run(self, request: Request, work: Work) -> AsyncGenerator[Any, None]:
        """Yields the pieces of text, and then the result. The request's body must have been read."""
        self.require_room()
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Any]()
        abandoned, raised = threading.Event(), threading.Event()

        def check() -> None:
            if abandoned.is_set() and not raised.is_set():
                raised.set()  # once only, so that a chat can still store what it has written
                raise _Abandoned

        def task() -> Any:
            with interruptible(check):
                return work(partial(_tell, loop, events))

        def give_up() -> None:
            abandoned.set()
            done.cancel()

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            give_up()

        # A cancelled task stays in the thread's queue until its turn, so it must let go of the request.
        held = [task]
        done, watcher = self._thread.submit(_call_first, held), asyncio.create_task(watch())
        done.add_done_callback(lambda _: held.clear())
        self._admitted.add(done)
        done.add_done_callback(self._admitted.discard)
        done.add_done_callback(partial(_tell, loop, events))
        try:
            while not isinstance(event := await events.get(), Future):
                yield event
            if abandoned.is_set():
                raise ClientDisconnect
            yield event.result()
        finally:
            give_up()
            watcher.cancel()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _call_first(held: list[Callable[[], Any]]) -> Any:
    return on_own_thread(held[0])


def on_own_thread(work: Callable[[], _T]) -> _T:
    """A thread that has used torch keeps its OpenMP workers. More than there are cores slow down all."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _tell(loop: asyncio.AbstractEventLoop, events: "asyncio.Queue[Any]", event: Any) -> None:
    with suppress(RuntimeError):  # the server has stopped
        loop.call_soon_threadsafe(events.put_nowait, event)
