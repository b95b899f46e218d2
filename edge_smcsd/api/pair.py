"""A target and its draft in the engine. It turns prompts into running replies."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from ..caches.disk import Quota
from ..caches.spans import Media, Span
from ..engine.generation import Generation
from ..engine.job import Job
from ..engine.rescoring import rescore
from ..engine.runner import Runner
from ..engine.scheduler import Scheduler
from ..engine.searching import Searching
from ..engine.thread import engine
from ..errors import InputError, ModelError
from ..llama.heads import DFlash, Head
from ..llama.model import LlamaModel
from ..media.medium import IMAGE, Medium
from ..planning.cost_model import CostModel
from ..planning.costs import Costs, Profile
from ..planning.planner import Planner, Preview
from ..planning.proposer import Proposer
from ..progress import Progress
from ..proposers.draft_model import DraftModel
from ..proposers.head import BlockHead, DraftHead
from ..proposers.tables import Tables
from ..settings import SEEING_MODEL, Settings, has_rules
from ..smc.distribution import Distribution
from ..smc.method import Capabilities, Method, resolve
from ..smc.scoring import score_token
from ..smc.search import Search
from ..smc.state import State
from ..system.processes import return_free_memory
from ..text.banning import BannedStrings, silent_tokens
from ..text.checks.check import OwnCheck
from ..text.checks.examiner import Examiner
from ..text.prompt import Prompt, Prompter
from ..text.tokenizer import by_token
from .archives import archive_of
from .delivery import Delivery, SearchDelivery, logprob_of, public, surprise_of
from .judging import Judging
from .loaded import CLOSED, Info, Loaded
from .reply import WAIT_SECONDS, Channel, Logprob, Reply, Surprise
from .sight import Sight

Found = TypeVar("Found")
Judge = Callable[[np.ndarray, Distribution, int], Found]  # of the logits before a token, their p, and the token


class OtherDevice(Protocol):
    """One that a measurement pretends to run on."""

    @property
    def vocabulary_size(self) -> int:
        """That of its models. Ours are padded to it, if they have fewer tokens."""

    def profile(self, has_draft: bool) -> Profile: ...

    def runner(self, model: LlamaModel, costs: Costs) -> Runner: ...


class Pair(Loaded):
    """Callers of `prompter` and `start` must have it `held`."""

    def __init__(
        self,
        info: Info,
        models: list[LlamaModel],
        profile: Profile,
        disk: Quota | None,
        device: OtherDevice | None = None,
        sight: Sight | None = None,
    ) -> None:
        self.models = models  # the target, and any draft
        self.profile = profile
        self.vocabulary = models[0].vocabulary
        self.tables = Tables()
        self._logits_width = max(self.vocabulary.size, device.vocabulary_size if device else 0)

        def runner_of(model: LlamaModel, costs: Costs) -> Runner:
            if device:
                return device.runner(model, costs)
            return Runner(model, model.cache, costs, profile.static_shapes, archive_of(model, models[0], disk))

        runners = list(map(runner_of, models, filter(None, [profile.target, profile.draft])))
        self._scheduler = Scheduler(runners[0], runners[1:], info.parallel)
        self._drafts = [_proposer_of(model, runner) for model, runner in zip(models[1:], runners[1:])]
        self._capabilities = Capabilities(
            has_draft=len(models) > 1,
            draft_is_head=info.head is not None,
            leniency_pays=profile.leniency_pays,
            recurrent=not all(model.cache.shares_rows for model in models),
            most_particles=self._scheduler.most_particles,
        )
        self.prompter = Prompter(
            self.vocabulary,
            info.chat_template,
            info.ctx,
            checkpoints=self._capabilities.recurrent,
            span_of=partial(_span_of, info, sight),
        )
        paths = [path for model in models for path in model.header.paths]
        super().__init__(info, self.vocabulary, paths, partial(_free, self._scheduler, models, sight))

    @property
    def kv_cells(self) -> int:
        return self._scheduler.cells_held()

    def settings(self, given: Mapping[str, Any], checked: bool = False) -> Settings:
        """All of a reply's, checked against each other and against these models."""
        settings = resolve(given)
        biases = by_token(settings["logit_bias"], self.vocabulary)
        settings["logit_bias"] = biases | dict.fromkeys(self.vocabulary.banned, -math.inf)
        # This refuses what they cannot run, before any time goes into the prompt.
        Method.of(settings, self._capabilities, checked)
        return settings

    def start(
        self,
        prompt: Prompt,
        settings: Settings,
        *,
        tables: Tables,
        alone: bool,
        watch: bool,
        parse: Callable[[str], Any],
        check: OwnCheck | None = None,
    ) -> Reply:
        censor = self._censor(prompt, settings)
        if censor:
            settings["logit_bias"] = {**settings["logit_bias"], **dict.fromkeys(censor.tokens(), -math.inf)}
        searches = check is not None or has_rules(settings)
        delivery = (SearchDelivery if searches else Delivery)(prompt, settings, self.vocabulary, watch)
        state = self._state(
            prompt.tokens,
            settings,
            prompt.media,
            ends=delivery.ends,
            constraint=prompt.constraint,
            censor=censor,
            checked=searches,
        )
        new_job: Callable[..., Generation] = Generation
        if isinstance(delivery, SearchDelivery):
            judging = Judging(Examiner(settings, check, prompt.expectation), prompt, self.vocabulary, settings["stop"])
            search = Search(state, judging)
            delivery.follow(search, judging)
            new_job = partial(Searching, search)
        job = new_job(
            state,
            self._scheduler.target,
            [*tables.proposers, *self._drafts],
            delivery.deliver,
            host=self.profile.host,
            experience=tables.experience,
            alone=alone,
            checkpoint_positions=prompt.checkpoint_positions,
            media=prompt.media,
        )
        job.done.add_done_callback(partial(delivery.end, job.tally, state.method.mode))
        delivery.channel.cells = lambda: job.target.cells + job.viewer.rows_under_way
        engine.submit(self._scheduler, job)
        return Reply(delivery.channel, job.cancelled.set, self, parse)

    def _censor(self, prompt: Prompt, settings: Settings) -> BannedStrings | None:
        if not settings["banned_strings"]:
            return None
        silent = silent_tokens(self.vocabulary, prompt.new_parser().markers)
        return BannedStrings(settings["banned_strings"], self.vocabulary, silent, start=len(prompt.tokens))

    def surprise(self, channel: Channel) -> Surprise:
        """Of a finished reply."""
        with self.held():
            if channel.surprise and channel.vocabulary is self.vocabulary:
                return channel.surprise
        return surprise_of(self.reread(channel, partial(score_token, top=0)))

    def reread(self, channel: Channel, judge: Judge[Found], by_draft: bool = False) -> list[Found]:
        """What `judge` finds at each token of a finished reply. A private one stays out of the prompt cache."""
        prompt = channel.prompt_tokens
        media = channel.media
        if media and channel.vocabulary is not self.vocabulary:
            raise InputError("a reply about a picture or a sound can be read again only by the model that wrote it")
        if by_draft:
            return self._read(media.left_out(prompt), channel.generated, channel.settings, judge, by_draft=True)
        return self._read(prompt, channel.generated, channel.settings, judge, media=media)

    def score(self, tokens: list[int], top: int, cache: bool, progress: Progress | None) -> list[Logprob]:
        """Of each token but the first."""
        judge = partial(score_token, top=top)
        scores = self._read(tokens[:1], tokens[1:], resolve({"cache": cache}), judge, progress=progress)
        with self.held():
            return [logprob_of(score, self.vocabulary) for score in scores]

    def _read(
        self,
        prompt: list[int],
        text: list[int],
        settings: Settings,
        judge: Judge[Found],
        *,
        by_draft: bool = False,
        media: Media | None = None,
        progress: Progress | None = None,
    ) -> list[Found]:
        found: list[Found] = []

        def observe(logits: np.ndarray, probs: Distribution, token: int) -> None:
            found.append(judge(logits, probs, token))

        with self.held():
            state = self._state(prompt, {**settings, "mode": "plain"})
            view = (self._scheduler.drafts[0] if by_draft else self._scheduler.target).view()
            job = Job(state, view, (), rescore(state, view, text, observe), media)
            engine.submit(self._scheduler, job)
        try:
            while not wait([job.done], WAIT_SECONDS).done:
                if progress:
                    progress(len(found), len(text))
        finally:
            job.cancelled.set()
        error = job.done.exception()
        if error:
            raise public(error)
        if len(found) < len(text):
            raise ModelError(CLOSED)
        return found

    def preview(self, context: int, acceptance: float) -> Preview:
        """What the planner would choose for a lone reply at this length, if so many first draws were accepted."""

        def ask_planner() -> Preview:
            state = self._state([0] * context, resolve({}))
            planner = Planner([make(state) for make in self._drafts], state.method)
            slots = 1 if self._capabilities.recurrent else self._scheduler.most_particles
            costs = CostModel(target=self.profile.target, context=context, host=self.profile.host)
            return planner.preview(costs, slots, acceptance)

        with self.held():
            return engine.call(ask_planner)

    def _state(self, prompt: list[int], settings: Settings, media: Media | None = None, **text_rules: Any) -> State:
        has_draft_model = self._capabilities.has_draft and not self._capabilities.draft_is_head
        return State(
            prompt,
            settings,
            vocabulary_size=self._logits_width,
            window=self.info.ctx,
            capabilities=replace(self._capabilities, draft_is_blind=bool(media) and has_draft_model),
            **text_rules,
        )


def _proposer_of(model: LlamaModel, runner: Runner) -> Callable[[State], Proposer]:
    if isinstance(model, DFlash):
        return partial(BlockHead, model.mask, model.block_size, runner.view, runner.costs)
    kind = DraftHead if isinstance(model, Head) else DraftModel
    return partial(kind, runner.view, runner.costs)


def _span_of(info: Info, sight: Sight | None, medium: Medium) -> Span:
    if sight and medium.kind in info.inputs:
        return sight.span_of(medium)
    if medium.kind == IMAGE:
        advice = f"give its projector with --mmproj, or use one that can, such as {SEEING_MODEL}"
        raise InputError(f"{info.name} cannot see pictures; {advice}", "messages")
    raise InputError(f"{info.name} cannot hear sounds; use a model whose projector takes audio", "messages")


def _free(scheduler: Scheduler, models: list[LlamaModel], sight: Sight | None) -> None:
    scheduler.abandon(None)
    while scheduler.busy:  # with saving
        scheduler.step()
    if sight:
        sight.close()
    for model in reversed(models):
        model.close()
    return_free_memory()
