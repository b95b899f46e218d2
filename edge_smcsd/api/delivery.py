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
from ..smc.search import Search
from ..text.output import Parsed
from ..text.prompt import Prompt
from ..text.stream import Decoder
from .judging import Judging
from .reply import Channel, Chunk, Logprob, Snapshot, Surprise


def surprise_of(scores: Sequence[TokenScore]) -> Surprise:
    return Surprise(
        tokens=len(scores),
        excess=sum(score.excess for score in scores),
        in_tail=sum(score.in_tail for score in scores),
    )


def logprob_of(score: TokenScore, vocabulary: Vocabulary) -> Logprob:
    top = tuple(Logprob(token, vocabulary.piece(token), logprob) for token, logprob in score.top)
    return Logprob(token=score.token, piece=vocabulary.piece(score.token), logprob=score.logprob, top=top)


class Delivery:
    """It runs on the engine's thread."""

    def __init__(self, prompt: Prompt, settings: Settings, vocabulary: Vocabulary, watch: bool) -> None:
        self.channel = Channel(
            vocabulary=vocabulary,
            settings=settings,
            prompt_tokens=prompt.tokens,
            expectation=prompt.expectation,
            media=prompt.media,
        )
        self._vocabulary = vocabulary
        self._watch = watch
        self._parser = prompt.new_parser()
        self._decoder = Decoder(vocabulary, settings["stop"], self._parser.markers)
        self._nodes: list[Node] = []  # the committed ones
        self._reasoning_tokens = 0

    def ends(self, node: Node) -> bool:
        """Whether a particle is finished here, by an end token or a stop string."""
        branch = (step.token for step in node.back_to(len(self.channel.prompt_tokens)))
        return node.token in self._vocabulary.ends or self._decoder.would_stop(branch)

    def deliver(self, verified: Round) -> bool:
        """Returns whether to go on."""
        if self._watch:
            self.channel.latest_round = self._snapshot(verified)
        reasoning = ""
        answer = ""
        for node in verified.committed:
            self._nodes.append(node)
            if node.token not in self._vocabulary.ends:
                parsed = self._parser.push(self._decoder.push(node.token))
                reasoning += parsed.reasoning
                answer += parsed.answer
                if parsed.reasoning:
                    self._reasoning_tokens = len(self._nodes)
            if self._decoder.stopped:
                break
        self._publish(Parsed(reasoning, answer))
        return not self._decoder.stopped

    def _snapshot(self, verified: Round) -> Snapshot:
        delivered = len(self.channel.prompt_tokens) + len(self._nodes)
        texts = []
        for walk in verified.walks:
            pieces = [self._vocabulary.piece(node.token) for node in walk.end.since(delivered)]
            texts.append(b"".join(pieces).decode(errors="replace"))
        shares = weights.normalised(verified.log_weights).tolist()
        return Snapshot(texts=texts, weights=shares, ess=verified.ess, resampling=verified.resampled)

    def _publish(self, parsed: Parsed) -> None:
        """A token goes out with its text, so one that may begin a stop string is held back too."""
        channel = self.channel
        released = self._nodes[len(channel.tokens) : self._decoder.released_tokens]
        channel.tokens += [node.token for node in released]
        scores = [node.score for node in released if node.score]
        chunk = Chunk(
            text=parsed.answer,
            reasoning=parsed.reasoning,
            logprobs=[logprob_of(score, self._vocabulary) for score in scores],
            calls=self._parser.call_stream.take(),
        )
        chunks = [chunk] if any(chunk) else []
        if parsed.broken_call:
            chunks.append(Chunk(text=parsed.broken_call, reasoning="", logprobs=[], repeats_call=True))
        if chunks:
            with channel.changed:
                channel.chunks += chunks
                channel.changed.notify_all()

    def end(self, tally: Tally, mode: str, done: Future[None]) -> None:
        """Whatever fails here, the caller must be woken."""
        channel = self.channel
        error = done.exception()
        try:
            self._publish(self._parser.push(self._decoder.flush()))
            self._publish(self._parser.flush())
            self._write_results(tally, mode)
        except Exception as failure:
            error = error or failure
        with channel.changed:
            channel.cells = lambda: 0  # or the reply would keep its view, and so its prompt's nodes
            channel.error = public(error) if error else None
            channel.done = True
            channel.changed.notify_all()

    def _write_results(self, tally: Tally, mode: str) -> None:
        channel = self.channel
        nodes = self._nodes
        channel.generated = [node.token for node in nodes]
        withheld = nodes[len(channel.tokens) :]
        channel.withheld = [logprob_of(node.score, self._vocabulary) for node in withheld if node.score]
        channel.tool_calls = self._parser.tool_calls
        channel.stop_string = self._decoder.stop
        channel.finish_reason = self._finish_reason()
        kl_per_token = nodes[-1].error / len(nodes) if nodes else 0.0
        stats = tally.stats(mode, len(channel.prompt_tokens), len(channel.tokens), kl_per_token)
        channel.stats = replace(stats, reasoning_tokens=min(self._reasoning_tokens, stats.completion_tokens))
        # Where tokens were taken back, the scores are under what was left of p, and would flatter the text.
        went_back = any(node.parent and node.parent.taken_back for node in nodes)
        if channel.settings["logprobs"] is not None and not went_back:
            channel.surprise = surprise_of([node.score for node in nodes if node.score])

    def _finish_reason(self) -> str:
        if not self._nodes:
            return "cancelled"
        last = self._nodes[-1]
        if self._decoder.stopped or last.token in self._vocabulary.ends:
            return "tool_calls" if self._parser.tool_calls else "stop"
        return "length" if last.final else "cancelled"


class SearchDelivery(Delivery):
    """For a reply that is chosen among candidates."""

    def follow(self, search: Search, judging: Judging) -> None:
        self._search = search
        self._judging = judging

    def _snapshot(self, verified: Round) -> Snapshot:
        return self._judging.snapshot(self._search, verified)

    def end(self, tally: Tally, mode: str, done: Future[None]) -> None:
        self._judging.close()
        super().end(tally, mode, done)

    def _write_results(self, tally: Tally, mode: str) -> None:
        super()._write_results(tally, mode)
        self.channel.selection = self._judging.selection(self._search)


def public(error: BaseException) -> EdgeError:
    """What a caller sees of any failure in the engine."""
    if isinstance(error, EdgeError):
        return error
    failure = ModelError(f"decoding failed: {error!r}")
    failure.__cause__ = error
    return failure
