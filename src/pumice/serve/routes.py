"""The endpoints."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from pumice.llm import Generation, LanguageModel
from pumice.serve import bodies
from pumice.serve.errors import ApiError, reported
from pumice.serve.jobs import Job, Jobs
from pumice.serve.replies import ChatReply, Json, Reply, TextReply
from pumice.serve.requests import ChatRequest, TextRequest

_log = logging.getLogger("pumice.serve")


def application(model: LanguageModel, jobs: Jobs) -> ASGIApp:
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "pumice"}

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        _check_name(model, request.path_params["name"])
        return JSONResponse(card)

    async def complete(request: Request) -> ASGIApp:
        body = await bodies.read(request, TextRequest)
        return partial(_answer, model, jobs, body, partial(TextReply, model, body))

    async def chat(request: Request) -> ASGIApp:
        body = await bodies.read(request, ChatRequest)
        return partial(_answer, model, jobs, body, partial(ChatReply, model, body))

    async def refuse(request: Request, error: Exception) -> Response:
        return reported(error).response()

    app = Starlette(
        routes=[
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            Route("/v1/completions", complete, methods=["POST"]),
            Route("/v1/chat/completions", chat, methods=["POST"]),
        ],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), refuse),
    )
    app.router.redirect_slashes = False  # it would copy the client's text into a header
    return app


def _check_name(model: LanguageModel, name: str | None) -> None:
    if name is not None and name != model.name:
        message = f"this server has no model {name!r}, only {model.name!r}"
        raise ApiError(404, "model_not_found", message, "model")


async def _answer(
    model: LanguageModel,
    jobs: Jobs,
    body: TextRequest | ChatRequest,
    reply_to: Callable[[Generation], Reply],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    _check_name(model, body.model)
    with jobs.admit(partial(body.start, model)) as job:
        watcher = asyncio.create_task(_abort_on_disconnect(job, receive))
        try:
            generation = await job.started()
            reply = reply_to(generation)
            if body.stream:
                events = _server_sent(reply.chunks(job.steps()))
                headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
                await StreamingResponse(events, headers=headers).stream_response(send)
            else:
                await JSONResponse(await reply.whole(job.steps()))(scope, receive, send)
            _log_usage(generation)
        except Exception as error:
            await reported(error).response()(scope, receive, send)
        finally:
            watcher.cancel()


async def _abort_on_disconnect(job: Job, receive: Receive) -> None:
    """No write would fail in time for a request that waits or does not stream."""
    while (await receive())["type"] != "http.disconnect":
        pass
    job.abort(ClientDisconnect())


async def _server_sent(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    """The JSON is ASCII, since some clients also split lines at Unicode's separators."""
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except Exception as error:  # the status has been sent
        yield f"data: {json.dumps(reported(error).body())}\n\n"
    else:
        yield "data: [DONE]\n\n"


def _log_usage(generation: Generation) -> None:
    _log.info(
        "%d prompt tokens (%d cached), %d generated: %s",
        generation.prompt_tokens,
        generation.cached_tokens,
        generation.completion_tokens,
        generation.finish_reason or "unfinished",
    )
