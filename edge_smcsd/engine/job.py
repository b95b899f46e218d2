"""Work that asks for rows and is handed their logits, so that any number of jobs can share a batch."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ..caches.view import Lane
from ..smc.protocol import Row
from ..smc.trie import TARGET, Node, chain

RIDE_ALONG = 24  # unread tokens that may join a round's batch; more are read as a prompt is


class Request(NamedTuple):
    side: int
    nodes: list[Node]
    rows: list[Row]
    reading: bool  # part of a prompt, with no logits


Result = TypeVar("Result")
# A step is answered with None if the job's cells were dropped meanwhile, to make room.
Steps = Generator[Request, np.ndarray | None, Result]


@dataclass
class Allowance:
    """A job's share of the machine, which the scheduler keeps up to date."""

    replies: int = 1  # jobs in the same batches
    seats: int = 1  # particles that it may have
    chunk: int = 256  # prompt tokens to a batch


class Job:
    least_seats = 1

    def __init__(self, prompt: list[int], use_cache: bool = True) -> None:
        self.prompt_length, self.use_cache = len(prompt), use_cache
        self.particles = [chain(prompt)]
        self.lanes: list[Lane] = []
        self.allowance = Allowance()
        self.model_seconds = [0.0, 0.0]
        self.cancelled = False

    def steps(self) -> Steps[None]:
        raise NotImplementedError

    def ended(self, error: Exception | None) -> None:
        """Called once, when the job has finished, failed or been cancelled, and has given its cells back."""

    def progressed(self, done: int, total: int) -> None:
        """Called as the prompt is read."""

    @property
    def length(self) -> int:
        return max(node.position for node in self.particles) + 1

    def read_prompt(self, side: int) -> Steps[None]:
        """All but its last token, whose logits the first round needs."""
        if last := self.particles[0].parent:
            yield from self.evaluate(side, [last], [0], [])

    def evaluate(
        self, side: int, tips: Sequence[Node], moving: Sequence[int], wanted: Iterable[Node]
    ) -> Steps[dict[Node, np.ndarray]]:
        """Bring the `moving` particles up to their tips in one model. The logits last until the next step."""
        lane, wanted = self.lanes[side], set(wanted)
        while True:
            lane.place(tips)
            missing = lane.missing(tips, moving)
            behind = [node for node in missing if node not in wanted]
            reading = len(behind) > (RIDE_ALONG if wanted else 0)
            nodes = behind[: self.allowance.chunk] if reading else list(missing)
            if not nodes:
                return {}
            if reading and side == TARGET:
                self.progressed(nodes[0].position, behind[-1].position + 1)
            rows = [Row(node.token, lane.seen(node.position), missing[node], node in wanted) for node in nodes]
            logits = yield Request(side, nodes, rows, reading)
            if logits is not None and not reading:
                return dict(zip((node for node in nodes if node in wanted), logits))
