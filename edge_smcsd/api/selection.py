"""What came of a check, of rules or of a vote. It imports nothing heavy, since a server's clients read it too."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Candidate(NamedTuple):
    text: str
    weight: float  # its share, among those that passed
    passed: bool
    answer: Any = None  # that it votes for
    fault: str | None = None  # why it did not pass


class Selection(NamedTuple):
    passed: bool
    candidates: list[Candidate]  # the reply first
    answer: Any = None
    share: float | None = None

    @property
    def failure(self) -> str | None:
        """In one line. None if it passed, or was cancelled before any candidate had ended."""
        if self.passed or not self.candidates or not self.candidates[0].fault:
            return None
        return f"no candidate passed; of the best, {self.candidates[0].fault}"

    @property
    def vote(self) -> str | None:
        """Its outcome in one line, if there was one."""
        if self.share is None:
            return None
        voters = sum(candidate.passed for candidate in self.candidates)
        return f"{self.answer!r:.80} has {self.share:.0%} of {voters} vote{'' if voters == 1 else 's'}"

    def as_json(self) -> dict[str, Any]:
        told = {"passed": self.passed, "candidates": [candidate._asdict() for candidate in self.candidates]}
        return told if self.share is None else {**told, "answer": self.answer, "share": self.share}

    @classmethod
    def found_in(cls, told: Mapping[str, Any]) -> "Selection | None":
        if "candidates" not in told:
            return None
        candidates = [Candidate(*map(one.get, Candidate._fields)) for one in told["candidates"]]
        return cls(passed=told["passed"], candidates=candidates, answer=told.get("answer"), share=told.get("share"))
