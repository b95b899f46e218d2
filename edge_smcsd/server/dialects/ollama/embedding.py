"""/api/embed, and the older /api/embeddings."""

import time

from fastapi import APIRouter, Request, Response

from ....errors import InputError
from ...service import Exchange, Service
from ...wire import MOST_INPUTS, Body, Json, as_floats, read_body
from .framing import duration

router = APIRouter()


class EmbedBody(Body):
    model: str | None = None
    input: str | list[str] = []
    prompt: str = ""  # of the older route
    truncate: bool = True
    dimensions: int | None = None
    keep_alive: float | str | None = None


@router.post("/embed")
async def embed(request: Request) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, EmbedBody)
    started = time.perf_counter_ns()
    if isinstance(body.input, list) and len(body.input) > MOST_INPUTS:
        raise InputError(f"input must hold at most {MOST_INPUTS} texts", "input")

    def answer(exchange: Exchange) -> Json:
        loaded = time.perf_counter_ns()
        vectors, tokens = exchange.llm.embed(
            body.input or [], dimensions=body.dimensions or None, truncate=body.truncate, progress=exchange.report
        )
        exchange.visit.tokens_read = tokens
        return {
            "model": body.model or exchange.model,
            "embeddings": as_floats(vectors),
            "total_duration": time.perf_counter_ns() - started,
            "load_duration": loaded - started,
            "prompt_eval_count": tokens,
        }

    return await service.compute(request, body.model, answer, duration(body.keep_alive))


@router.post("/embeddings")
async def embed_one(request: Request) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, EmbedBody)

    def answer(exchange: Exchange) -> Json:
        vectors, tokens = exchange.llm.embed(body.prompt or [], normalize=False)
        exchange.visit.tokens_read = tokens
        return {"embedding": as_floats(vectors)[0] if len(vectors) else []}

    return await service.compute(request, body.model, answer, duration(body.keep_alive))
