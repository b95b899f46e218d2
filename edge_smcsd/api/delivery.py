"""The jobs behind the public API: they pass what the algorithm commits through the text layer to a waiting caller."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

from ..engine.generation import Generation
from ..errors import EdgeError, ModelError
from ..llama.grammar import Grammar
from ..llama.vocabulary import Vocabulary
from ..planning.costs import Profile
from ..settings import Settings
from ..smc import weights
from ..smc.protocol import Constraint
from ..smc.scoring import Rescoring
from ..smc.trie import DRAFT, TARGET, Node, TokenScore
from ..text.prompt import Prompt
from ..text.reasoning import AfterReasoning
from ..text.stream import Decoder
from .reply import Channel, Chunk, Logprob, Round, Stats, Surprise


def _surprise(scores: Sequence[TokenScore]) -> Surprise:
    return Surprise(len(scores), sum(score.excess for score in scores), sum(score.in_tail for score in scores))


def _constraint(prompt: Prompt, vocabulary: Vocabulary) -> Constraint | None:
    if prompt.grammar is None:
        return None
    grammar = Grammar.parse(vocabulary, prompt.grammar)
    return AfterReasoning(grammar, prompt.open_block.closing.encode(), vocabulary) if prompt.open_block else grammar


class Delivery(Generation):
    def __init__(
        self, prompt: Prompt, settings: Settings, profile: Profile, vocabulary: Vocabulary, window: int, watch: bool
    ) -> None:
        constraint = _constraint(prompt, vocabulary)
        super().__init__(prompt.tokens, settings, profile, vocabulary.ends, vocabulary.size, window, constraint)
        self.channel = Channel(vocabulary, settings, prompt.tokens, progress=(0, len(prompt.tokens)))
        self._vocabulary, self._watch, self._parser = vocabulary, watch, prompt.parser
        self._decoder = Decoder(vocabulary, settings["stop"], self._parser.markers)
        self._nodes: list[Node] = []

    def cancel(self) -> None:
        self.cancelled = True

    def progressed(self, done: int, total: int) -> None:
        self.channel.progress = (min(done, self.prompt_length), self.prompt_length)

    def weighed(self, ess: float, resampling: bool) -> None:
        self.channel.progress = (self.prompt_length, self.prompt_length)
        if self._watch:
            paths = (node.since(len(self.sampler.tokens)) for node in self.particles)
            texts = [b"".join(self._vocabulary.piece(n.token) for n in path).decode(errors="replace") for path in paths]
            self.channel.latest_round = Round(texts, weights.normalised(self.log_weights).tolist(), ess, resampling)

    def deliver(self, nodes: list[Node]) -> bool:
        text = ""
        for node in nodes:
            self._nodes.append(node)
            if node.token not in self.ends:
                text += self._decoder.push(node.token)
            if self._decoder.stopped:
                break
        self._publish(*self._parser.push(text))
        return not self._decoder.stopped

    def _publish(self, reasoning: str, text: str) -> None:
        channel, piece = self.channel, self._vocabulary.piece
        released = self._nodes[len(channel.tokens) : self._decoder.released_tokens]
        channel.tokens += [node.token for node in released]
        logprobs = [
            Logprob(
                score.token, piece(score.token), score.logprob, tuple(Logprob(t, piece(t), p) for t, p in score.top)
            )
            for node in released
            if (score := node.score)
        ]
        if text or reasoning or logprobs:
            with channel.changed:
                channel.chunks.append(Chunk(text, reasoning, logprobs))
                channel.changed.notify_all()

    def ended(self, error: Exception | None) -> None:
        channel = self.channel
        try:
            self._publish(*self._parser.push(self._decoder.flush()))
            self._publish(*self._parser.flush())
            channel.generated, channel.tool_calls = [node.token for node in self._nodes], self._parser.tool_calls
            channel.finish_reason, channel.stats = self._finish_reason(), self._stats()
            if self.settings["logprobs"] is not None:
                channel.surprise = _surprise([node.score for node in self._nodes if node.score])
        finally:
            # A caller may keep its reply for long, and the nodes go back through the whole prompt.
            self.particles, self._nodes = [], []
            with channel.changed:
                channel.error, channel.done = _public(error), True
                channel.changed.notify_all()

    def _finish_reason(self) -> str:
        if self._decoder.stopped or (self._nodes and self._nodes[-1].token in self.ends):
            return "tool_calls" if self._parser.tool_calls else "stop"
        return "length" if self._nodes and self.finished(self._nodes[-1]) else "cancelled"

    def _stats(self) -> Stats:
        tally, now, tokens = self.tally, time.perf_counter(), len(self.channel.tokens)
        rounds, read = max(1, tally.rounds), tally.prompt_read or now
        in_model = [
            spent - before
            for spent, before in zip(self.model_seconds, tally.prompt_model_seconds or self.model_seconds)
        ]
        return Stats(
            mode=self.settings["mode"],
            prompt_tokens=self.prompt_length,
            cached_tokens=tally.cached_tokens,
            completion_tokens=tokens,
            rounds=tally.rounds,
            plain_rounds=tally.plain_rounds,
            draft_steps=self.grower.draft_steps,
            target_rows=tally.target_rows,
            resamples=tally.resamples,
            particles=tally.particles / rounds,
            ess=tally.ess / rounds,
            kl_per_token=self._nodes[-1].error / len(self._nodes) if self._nodes else 0.0,
            draft_outrun=tally.draft_outrun,
            prefill_seconds=read - (tally.started or now),
            decode_seconds=now - read,
            target_seconds=in_model[TARGET],
            draft_seconds=in_model[DRAFT],
            tokens_per_second=tokens / (now - read) if tokens else 0.0,
        )


class Review(Rescoring):
    def __init__(self, channel: Channel, size: int) -> None:
        super().__init__(channel.prompt_tokens, channel.generated, channel.settings, size)
        self.result: Future[Surprise] = Future()

    def ended(self, error: Exception | None) -> None:
        if failure := _public(error):
            self.result.set_exception(failure)
        else:
            self.result.set_result(_surprise(self.scores))


def _public(error: Exception | None) -> Exception | None:
    if error is None or isinstance(error, EdgeError):
        return error
    failure = ModelError(f"decoding failed: {error!r}")
    failure.__cause__ = error
    return failure
