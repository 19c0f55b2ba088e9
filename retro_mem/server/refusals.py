"""Errors, in the shape that OpenAI's clients expect."""

from typing import Any

from starlette.responses import JSONResponse

from retro_mem.errors import InvalidInput, NoSpace, RetroMemError, UnknownDocument

_STATUSES = {InvalidInput: 400, UnknownDocument: 404, NoSpace: 507}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @staticmethod
    def of(error: Exception, store: object) -> "Refusal":
        """It tells a client nothing of where the store lies, or of a fault that is not the client's to mend."""
        if isinstance(error, Refusal):
            return error
        for kind, status in _STATUSES.items():
            if isinstance(error, kind):
                return Refusal(status, str(error).replace(str(store), "the store"))
        what = "The store or its model has a fault" if isinstance(error, RetroMemError) else "The request failed"
        return Refusal(500, f"{what}. The server's log has the cause.")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": None, "code": self.status}}

    @property
    def response(self) -> JSONResponse:
        headers = {429: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}, 413: {"Connection": "close"}}
        # OpenAI's client would send the request again, and a conversation would store its turn twice.
        return JSONResponse(self.body, self.status, headers.get(self.status, {"X-Should-Retry": "false"}))
