"""Reads a request's JSON, within limits."""

import asyncio
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from pumice.core.text import format_bytes
from pumice.serve.errors import ApiError, invalid

MOST_BYTES = 8 << 20

_Body = TypeVar("_Body", bound=BaseModel)


async def read(request: Request, kind: type[_Body]) -> _Body:
    # A web page can post the types of a form anywhere. For JSON it needs our leave, through CORS.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "invalid_content_type", "the Content-Type must be application/json")
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        _check_size(len(data))
    try:
        # Unlike `json`, this parser limits the depth, and rejects half of a surrogate pair.
        # The most messages that fit take seconds, for which the other streams must not stall.
        return await asyncio.to_thread(kind.model_validate_json, data)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))
        raise invalid(param or None, f"{param or 'the body'}: {first['msg']}") from None


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        message = f"a request may have at most {format_bytes(MOST_BYTES)}"
        raise ApiError(413, "request_too_large", message)
