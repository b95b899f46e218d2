"""Pass what a reply's rounds commit through the text layer, to the caller who waits for it."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from ..engine.statistics import Tally
from ..errors import EdgeError, ModelError
from ..llama.vocabulary import Vocabulary
from ..settings import Settings
from ..smc import weights
from ..smc.node import Node
from ..smc.round import Round
from ..smc.scoring import TokenScore
from ..text.prompt import Prompt
from ..text.stream import Decoder
from .reply import Channel, Chunk, Logprob, Snapshot, Surprise


def surprise_of(scores: Sequence[TokenScore]) -> Surprise:
    return Surprise(len(scores), sum(score.excess for score in scores), sum(score.in_tail for score in scores))


class Delivery:
    def __init__(self, prompt: Prompt, settings: Settings, vocabulary: Vocabulary, watch: bool) -> None:
        self.channel = Channel(vocabulary, settings, prompt.tokens)
        self._vocabulary, self._watch, self._parser = vocabulary, watch, prompt.parser
        self._decoder = Decoder(vocabulary, settings["stop"], self._parser.markers)
        self._nodes: list[Node] = []
        self._reasoning_tokens = 0

    def ends(self, node: Node) -> bool:
        """Whether a particle is finished here, by an end token or a stop string."""
        branch = (step.token for step in node.back_to(len(self.channel.prompt_tokens)))
        return node.token in self._vocabulary.ends or self._decoder.would_stop(branch)

    def deliver(self, verified: Round) -> bool:
        """Returns whether to go on."""
        if self._watch:
            paths = (walk.end.since(len(self.channel.prompt_tokens) + len(self._nodes)) for walk in verified.walks)
            texts = [b"".join(self._vocabulary.piece(n.token) for n in path).decode(errors="replace") for path in paths]
            shares = weights.normalised(verified.log_weights).tolist()
            self.channel.latest_round = Snapshot(texts, shares, verified.ess, verified.resampled)
        reasoning = text = ""
        for node in verified.committed:
            self._nodes.append(node)
            if node.token not in self._vocabulary.ends:
                thought, said = self._parser.push(self._decoder.push(node.token))
                reasoning, text = reasoning + thought, text + said
                if thought:
                    self._reasoning_tokens = len(self._nodes)
            if self._decoder.stopped:
                break
        self._publish(reasoning, text)
        return not self._decoder.stopped

    def _logprob(self, token: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> Logprob:
        return Logprob(token, self._vocabulary.piece(token), logprob, tuple(self._logprob(*other) for other in top))

    def _publish(self, reasoning: str, text: str) -> None:
        channel = self.channel
        released = self._nodes[len(channel.tokens) : self._decoder.released_tokens]
        channel.tokens += [node.token for node in released]
        logprobs = [self._logprob(score.token, score.logprob, score.top) for node in released if (score := node.score)]
        calls = self._parser.call_stream.take()
        if text or reasoning or logprobs or calls:
            with channel.changed:
                channel.chunks.append(Chunk(text, reasoning, logprobs, calls))
                channel.changed.notify_all()

    def end(self, tally: Tally, mode: str, done: Future[None]) -> None:
        channel, nodes, error = self.channel, self._nodes, done.exception()
        try:
            self._publish(*self._parser.push(self._decoder.flush()))
            self._publish(*self._parser.flush())
            channel.generated, channel.tool_calls = [node.token for node in nodes], self._parser.tool_calls
            channel.stop_string = self._decoder.stop
            channel.finish_reason, kl = self._finish_reason(), nodes[-1].error / len(nodes) if nodes else 0.0
            stats = tally.stats(mode, len(channel.prompt_tokens), len(channel.tokens), kl)
            channel.stats = replace(stats, reasoning_tokens=min(self._reasoning_tokens, stats.completion_tokens))
            if channel.settings["logprobs"] is not None:
                channel.surprise = surprise_of([node.score for node in nodes if node.score])
        except Exception as failure:
            error = error or failure
        with channel.changed:
            channel.cells = lambda: 0  # or the reply would keep its view, and so its prompt's nodes
            channel.error, channel.done = public(error) if error else None, True
            channel.changed.notify_all()

    def _finish_reason(self) -> str:
        if self._decoder.stopped or (self._nodes and self._nodes[-1].token in self._vocabulary.ends):
            return "tool_calls" if self._parser.tool_calls else "stop"
        return "length" if self._nodes and self._nodes[-1].final else "cancelled"


def public(error: BaseException) -> EdgeError:
    if isinstance(error, EdgeError):
        return error
    failure = ModelError(f"decoding failed: {error!r}")
    failure.__cause__ = error
    return failure
