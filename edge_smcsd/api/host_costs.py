"""What our own code costs on this CPU, measured once for each size of vocabulary."""

import dataclasses
import math
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import BaseModel, NonNegativeFloat, ValidationError

from .. import files, machine
from ..engine.host import measure_host
from ..engine.thread import engine
from ..errors import InputError
from ..llama.vocabulary import Vocabulary
from ..planning.costs import HostCosts
from ..text.constraints.contract import Contract
from ..text.constraints.grammar import Grammars

VERSION = 1
SAMPLE = b'{"title": "The Ferry at Six", "year": 1987, "tags": ["sea", "family"], "in_print": true}'
MASK_TRIES = 3


class _Saved(BaseModel, allow_inf_nan=False):
    round: NonNegativeFloat
    step: NonNegativeFloat
    row: NonNegativeFloat
    mask: NonNegativeFloat


def _mask_seconds(vocabulary: Vocabulary) -> float:
    """The mean over the tokens of a small JSON object."""
    grammars = Grammars(vocabulary)
    tokens = grammars.spelled.tokenize_bytes(SAMPLE)
    if not tokens or max(tokens) >= vocabulary.size:
        return 0.0
    best = math.inf
    for _ in range(MASK_TRIES):
        grammar = grammars.compile(Contract.of_reply("json").grammar(), (), "schema")
        started = time.perf_counter()
        masks = 1
        while grammar.allowed[tokens[masks - 1]] and masks < len(tokens):
            grammar = grammar.after(tokens[masks - 1])
            masks += 1
        best = min(best, (time.perf_counter() - started) / masks)
    return best


def _remembered(key: dict[str, Any], measure: Callable[[], HostCosts], again: bool = False) -> HostCosts:
    set_up = {"cpu": machine.cpu_name(), "python": platform.python_version(), **key}
    memo = files.Memo(files.cache_folder() / "profiles", set_up, VERSION)
    if not again:
        with suppress(ValidationError):
            return HostCosts(**_Saved.model_validate(memo.read()).model_dump())
    costs = measure()
    memo.write(dataclasses.asdict(costs))
    return costs


def host_costs(vocabulary: Vocabulary, again: bool = False) -> HostCosts:
    def measure() -> HostCosts:
        costs = engine.call(partial(measure_host, vocabulary.size))
        with suppress(InputError):  # a vocabulary that cannot spell JSON has no such replies to plan
            return dataclasses.replace(costs, mask=_mask_seconds(vocabulary))
        return costs

    return _remembered({"vocabulary": vocabulary.size, "masks": True}, measure, again)


def host_costs_without_masks(vocabulary_size: int) -> HostCosts:
    """For a vocabulary of which only the size is known."""
    return _remembered({"vocabulary": vocabulary_size}, partial(measure_host, vocabulary_size))
