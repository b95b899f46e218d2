"""/api/embed, and the older /api/embeddings."""

import time

from fastapi import APIRouter, Request, Response

from ....api.llm import LLM
from ....errors import InputError
from ....progress import Progress
from ...service import Service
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

    def answer(llm: LLM, progress: Progress) -> Json:
        loaded = time.perf_counter_ns()
        dimensions = body.dimensions or None
        vectors, tokens = llm.embed(body.input or [], dimensions=dimensions, truncate=body.truncate, progress=progress)
        return {
            "model": body.model or llm.info.name,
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

    def answer(llm: LLM, _: Progress) -> Json:
        vectors = as_floats(llm.embed(body.prompt or [], normalize=False).vectors)
        return {"embedding": vectors[0] if vectors else []}

    return await service.compute(request, body.model, answer, duration(body.keep_alive))
