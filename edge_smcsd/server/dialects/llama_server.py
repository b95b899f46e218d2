"""Reranking and tokens, as llama-server offers them, with the fields of vLLM, Cohere, Jina and TEI too."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, BeforeValidator, Field

from ...api.reranker import Ranked
from ...errors import InputError
from ..service import Exchange, Service
from ..wire import MOST_INPUTS, Body, Dialect, Json, encode, openai_error, read_body

router = APIRouter()


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


Texts = list[Annotated[str, BeforeValidator(_text_of)]]


class RerankBody(Body):
    model: str | None = None
    query: str
    documents: Texts | None = None
    texts: Texts | None = None  # TEI's name, which asks for its form of answer
    top_n: int | None = Field(None, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = Field(default=False, validation_alias=AliasChoices("return_documents", "return_text"))
    truncate: bool = True

    def _result(self, one: Ranked) -> Json:
        if self.documents is None:
            return {"index": one.index, "score": one.score, **({"text": one.text} if self.return_documents else {})}
        document = {"document": {"text": one.text}} if self.return_documents else {}
        return {"index": one.index, "relevance_score": one.score, **document}

    def answer(self, exchange: Exchange) -> Any:
        extra = self.model_extra or {}
        self.refuse(**{name: extra.get(name) for name in ("rank_fields", "max_tokens_per_doc", "instruction")})
        texts = self.texts if self.documents is None else self.documents
        if texts is None or len(texts) > MOST_INPUTS:
            raise InputError(f"documents must be a list of at most {MOST_INPUTS} texts", "documents")
        ranked = exchange.llm.rerank(self.query, texts, truncate=self.truncate, progress=exchange.report)
        tokens = sum(one.tokens for one in ranked)
        exchange.visit.tokens_read = tokens
        results = list(map(self._result, ranked[: self.top_n or None]))
        if self.documents is None:
            return results
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"model": self.model or exchange.model, "object": "list", "results": results, "usage": usage}


class TokenizeBody(Body):
    model: str | None = None
    content: str | None = None
    prompt: str | None = None  # vLLM's name, with which the start token is added unless it is declined
    add_special: bool | None = Field(None, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False

    def answer(self, exchange: Exchange) -> Json:
        self.refuse(messages=(self.model_extra or {}).get("messages"))
        text = self.prompt if self.content is None else self.content
        if text is None:
            raise InputError("content must be the text to tokenize", "content")
        llm = exchange.llm
        add_special = self.content is None if self.add_special is None else self.add_special
        tokens = llm.tokenize(text, add_special=add_special, parse_special=self.parse_special)
        answer: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": llm.info.ctx}
        if self.with_pieces:
            answer["tokens"] = [{"id": token, "piece": _piece(llm.vocabulary.piece(token))} for token in tokens]
        if self.return_token_strs:
            answer["token_strs"] = list(map(llm.vocabulary.spelling, tokens))
        return answer


def _piece(data: bytes) -> str | list[int]:
    """Part of a character is given as its bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[Any]

    def answer(self, exchange: Exchange) -> Json:
        text = exchange.llm.detokenize(self.tokens)
        return {"content": text, "prompt": text}


async def _answer(request: Request, kind: type[RerankBody | TokenizeBody | DetokenizeBody]) -> Response:
    service: Service = request.app.state.service
    body = await read_body(request, kind)
    return await service.compute(request, body.model, body.answer)


@router.post("/v1/rerank")
@router.post("/v1/reranking")
@router.post("/v2/rerank")
async def rerank(request: Request) -> Response:
    return await _answer(request, RerankBody)


@router.post("/v1/tokenize")
async def tokenize(request: Request) -> Response:
    return await _answer(request, TokenizeBody)


@router.post("/v1/detokenize")
async def detokenize(request: Request) -> Response:
    return await _answer(request, DetokenizeBody)


@router.get("/v1/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    def answer(exchange: Exchange) -> Json:
        llm = exchange.llm
        vocabulary = llm.vocabulary
        return {
            "bos_token": vocabulary.bos_text,
            "eos_token": vocabulary.eos_text,
            "chat_template": llm.info.chat_template,
        }

    service: Service = request.app.state.service
    return await service.compute(request, request.query_params.get("model"), answer)


DIALECT = Dialect(
    router=router,
    paths=(),  # its errors are OpenAI's, which claims them
    fields={},
    error=openai_error,
    stream_type="application/json",
    frame=encode,
)
