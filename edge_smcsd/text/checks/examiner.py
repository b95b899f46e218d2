"""All that one reply's candidates are judged by."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...settings import Settings
from ...smc.choice import Judgement
from ..expectation import Expectation
from ..tools.parse import ToolCall
from .check import OwnCheck, failure, own_check, together
from .rules import rules_of
from .votes import Reader, reader_of


class Text(NamedTuple):
    """A candidate's answer, as its caller would see it."""

    words: str
    is_finished: bool
    calls: Sequence[ToolCall] = ()


class Examiner:
    """It runs the caller's code, so it must stay off the engine's thread."""

    def __init__(self, settings: Settings, check: OwnCheck | None, expectation: Expectation) -> None:
        self._expectation = expectation
        self._checks = rules_of(settings)
        if check is not None:
            self._checks.append(own_check(check))
        self._read_answer: Reader | None = None
        if settings["vote"]:
            fields = expectation.answer.field_names() if expectation.answer else set()
            self._read_answer = reader_of(settings["vote"], fields)
        self._judged: dict[str, Judgement] = {}  # by finished text, since a check may be slow
        self.answers: list[Any] = []  # by ballot
        self.steers = any(check.prefix for check in self._checks)
        self.votes = self._read_answer is not None

    def judge(self, text: Text) -> Judgement:
        if not text.is_finished:
            return self._prefix(text.words)
        if text.calls:
            return self._calls(text)
        if text.words not in self._judged:
            self._judged[text.words] = self._complete(text.words)
        return self._judged[text.words]

    def _prefix(self, words: str) -> Judgement:
        if not words:  # as all through the reasoning
            return Judgement()
        judgement = together(check.prefix(words) for check in self._checks if check.prefix)
        return judgement._replace(doomed=not judgement.passed)

    def _complete(self, words: str) -> Judgement:
        parts = [check.complete(words) for check in self._checks]
        if misfit := self._expectation.misfit(words, calls=()):
            parts.append(failure(misfit))
        judgement = together(parts)
        if not judgement.passed:  # a round may bring both the fault and the end
            return judgement._replace(doomed=self._prefix(words).doomed)
        return self._with_ballot(judgement, self._read_answer(words)) if self._read_answer else judgement

    def _calls(self, text: Text) -> Judgement:
        """A call is no answer yet, so only its own schema judges it. It votes for itself."""
        if misfit := self._expectation.misfit(text.words, text.calls):
            return failure(misfit)
        calls = json.dumps([[call.name, call.arguments] for call in text.calls], sort_keys=True)
        return self._with_ballot(Judgement(), calls) if self.votes else Judgement()

    def _with_ballot(self, judgement: Judgement, answer: Any) -> Judgement:
        if answer is None:
            return failure("it gives no answer to vote on")
        if answer not in self.answers:  # a list, since an answer need not be hashable
            self.answers.append(answer)
        return judgement._replace(ballot=self.answers.index(answer))
