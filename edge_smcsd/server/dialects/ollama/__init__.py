"""Ollama's routes."""

from fastapi import APIRouter

from . import changes, embedding, models, replies
from .framing import FRAMING

_router = APIRouter(prefix="/api")
for _module in (replies, embedding, models, changes):
    _router.include_router(_module.router)

DIALECT = FRAMING._replace(router=_router)
