"""Errors in OpenAI's shape."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from pumice.core.errors import Error, InputError, UnsupportedError
from pumice.core.text import printable
from pumice.llm import ContextError

_log = logging.getLogger("pumice.serve")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = dict(_HEADERS.get(status, {}))

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "error": {
                "message": printable(str(self)),
                "type": "server_error" if self.status >= 500 else kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", message, param)


def reported(error: Exception) -> ApiError:
    """Logs `error`, and gives what the client is told.

    The message of a client's error may quote its request, so only the code is logged.
    """
    answer = _translated(error)
    _log.info("%d %s", answer.status, answer.code)
    if answer.status == 500:
        lines = "".join(traceback.format_exception(error)).splitlines()
        _log.error("%s", "\n    ".join(map(printable, lines)))
    return answer


def _translated(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            answer = ApiError(error.status_code, "unknown_url", error.detail)
            answer.headers.update(error.headers or {})
            return answer
        case ClientDisconnect():
            return ApiError(499, "client_disconnected", "the client has disconnected")
        case ContextError():
            return ApiError(400, "context_length_exceeded", str(error))
        case InputError():
            return invalid(None, str(error))
        case MemoryError():  # before UnsupportedError, as a TooLargeError is both
            return ApiError(500, "out_of_memory", str(error) or "out of memory")
        case UnsupportedError():
            return ApiError(400, "unsupported_value", str(error))
        case Error():
            return ApiError(500, "model_error", str(error))
    return ApiError(500, "internal_error", "the server failed: see its log")
