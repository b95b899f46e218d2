"""Fit the constants by which the proposers state their odds, for any pair, and print them beside those in use.

The target writes replies, and both models read them again. At each token the proposers make their offers, and the
target's own distribution says how likely each is to be taken. As in planning/odds.py, an option with odds o is expected
with chance o / (1 + Σ o). Each log o is linear in a few features, so this is a conditional logit.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from rereading import Written, logits_of, softmax, written

from edge_smcsd import load
from edge_smcsd.evaluate.speed import own_prompts, read_prompts
from edge_smcsd.planning import acceptance
from edge_smcsd.proposers import draft_model, recycling, suffix_store
from edge_smcsd.settings import DEFAULT_MODEL, DEFAULTS
from edge_smcsd.smc import scan, verify

TEMPERATURE = DEFAULTS["temperature"]
MOST_DRAWS = 4
MOST_STEPS = 100


class Choice(NamedTuple):
    """Some options, of which one or none is taken."""

    features: np.ndarray  # (options, constants)
    tokens: np.ndarray  # (options,). Two proposers may offer the same one
    taken: np.ndarray  # (options,): the true chance of each one's token
    weight: float = 1.0  # the chance that it comes to this choice


class Constant(NamedTuple):
    name: str
    in_use: float
    is_factor: bool = False  # then its logarithm is the coefficient, and otherwise it is a power

    @property
    def coefficient(self) -> float:
        return math.log(self.in_use) if self.is_factor else self.in_use


# In the order of their features.
FIRST_DRAW = [
    Constant("(a factor, which each reply learns)", 1.0, is_factor=True),
    Constant("draft_model.ODDS_POWER", draft_model.ODDS_POWER),
]
LATER_DRAWS = [
    Constant("acceptance.LATER_ODDS", acceptance.LATER_ODDS, is_factor=True),
    Constant("acceptance.RANK_POWER", acceptance.RANK_POWER),
    Constant("acceptance.SHARE_POWER", acceptance.SHARE_POWER),
]
GUESSES = [
    Constant("suffix_store.ODDS", suffix_store.ODDS, is_factor=True),
    Constant("suffix_store.VOTES_POWER", suffix_store.VOTES_POWER),
    Constant("suffix_store.SHARE_POWER", suffix_store.SHARE_POWER),
    Constant("recycling.ODDS[0]", recycling.ODDS[0], is_factor=True),
    Constant("recycling.ODDS[1]", recycling.ODDS[1], is_factor=True),
    Constant("recycling.ODDS_POWER", recycling.ODDS_POWER),
]


def expected(choice: Choice, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each option's chance, and its share of those with the same token."""
    odds = np.exp(choice.features @ coefficients)
    same_token = choice.tokens[:, None] == choice.tokens
    return odds / (1 + odds.sum()), odds / (same_token @ odds)


def fitted(choices: Sequence[Choice], start: np.ndarray) -> np.ndarray:
    """By Newton's method. A token's true chance is shared among its options by their odds."""
    coefficients = start
    for _ in range(MOST_STEPS):
        gradient = np.zeros(len(start))
        curvature = np.zeros((len(start), len(start)))
        for choice in choices:
            chances, shares = expected(choice, coefficients)
            mean = chances @ choice.features
            gradient += choice.weight * (shares * choice.taken - chances) @ choice.features
            curvature += choice.weight * ((choice.features.T * chances) @ choice.features - np.outer(mean, mean))
        step = np.linalg.lstsq(curvature, gradient)[0]
        coefficients = coefficients + step
        if np.abs(step).max() < 1e-4:
            break
    return coefficients


def loss(choices: Sequence[Choice], coefficients: np.ndarray) -> float:
    """The mean cross-entropy of what is taken, in nats."""
    total = 0.0
    for choice in choices:
        chances, shares = expected(choice, coefficients)
        taken = shares * choice.taken
        total -= choice.weight * (taken @ np.log(chances / shares) + (1 - taken.sum()) * np.log(1 - chances.sum()))
    return total / sum(choice.weight for choice in choices)


def one_option(features: list[float], taken: float, weight: float) -> Choice:
    return Choice(features=np.array([features]), tokens=np.zeros(1), taken=np.array([taken]), weight=weight)


def draws(p: np.ndarray, draft_logits: np.ndarray, rng: np.random.Generator) -> Iterator[Choice]:
    """At one node in `exact`: the first draw, and each later one that may be tried."""
    tokens, confidence = scan.likeliest(draft_logits[: len(p)], TEMPERATURE, draft_model.SPAN)
    q = confidence ** (1 / draft_model.SHARPNESS)
    q /= q.sum()
    places = rng.choice(len(q), min(MOST_DRAWS, len(q)), replace=False, p=q)
    listed = p[tokens].astype(float)
    chances = verify.tries(listed, max(0.0, 1 - listed.sum()), q, places, 0, len(places), 1.0).chances
    left = q.copy()
    all_refused = 1.0
    for rank, (place, chance) in enumerate(zip(places, chances)):
        if rank == 0:
            features = [1, math.log(acceptance.odds_of(confidence[place]))]
        else:
            features = [1, math.log(rank), math.log(acceptance.odds_of(left[place] / left.sum()))]
        yield one_option(features, taken=chance, weight=all_refused)
        left[place] = 0
        all_refused *= 1 - chance


def guesses(text: list[int], p: np.ndarray, earlier: np.ndarray, table: np.ndarray) -> Choice | None:
    tokens = []
    features = []
    for token, votes, share in suffix_store.most_voted(np.array(text, np.int32), earlier):
        tokens.append(token)
        features.append([1, math.log(votes), math.log(share), 0, 0, 0])
    for token, order, probability in recycling.predictions(table, text[-2], text[-1]):
        tokens.append(token)
        certainty = math.log(probability / (recycling.CERTAINTY - probability))
        features.append([0, 0, 0, order == 0, order == 1, certainty])
    if not tokens:
        return None
    return Choice(features=np.array(features, float), tokens=np.array(tokens), taken=p[tokens])


def report(constants: list[Constant], choices: list[Choice]) -> None:
    in_use = np.array([constant.coefficient for constant in constants])
    best = fitted(choices, in_use)
    for constant, coefficient in zip(constants, best):
        value = math.exp(coefficient) if constant.is_factor else coefficient
        print(f"{constant.name:40} {constant.in_use:8.2f} {value:8.2f}")
    print(f"{f'  loss over {len(choices)} choices':40} {loss(choices, in_use):8.3f} {loss(choices, best):8.3f}\n")


def fit_all(texts: list[Written], target: Path, draft: Path) -> None:
    rng = np.random.default_rng(0)
    earlier = suffix_store.EarlierReplies()
    table = recycling.empty_table()
    first_draws = []
    later_draws = []
    guessed = []
    for text, target_rows, draft_rows in zip(texts, logits_of(target, texts), logits_of(draft, texts)):
        for length, (target_logits, draft_logits) in enumerate(zip(target_rows, draft_rows)):
            so_far = text.prompt + text.reply[:length]
            p = softmax(target_logits, TEMPERATURE)
            first, *later = draws(p, draft_logits, rng)
            first_draws.append(first)
            later_draws += later
            if choice := guesses(so_far, p, earlier.tokens, table):
                guessed.append(choice)
            predicted = scan.likeliest(target_logits, recycling.TEMPERATURE, recycling.SPAN)
            recycling.remember(table, so_far[-2], so_far[-1], *predicted)
        earlier.add(text.reply)
    print(f"{'':40} {'in use':>8} {'fitted':>8}")
    report(FIRST_DRAW, first_draws)
    report(LATER_DRAWS, later_draws)
    report(GUESSES, guessed)


@click.command(help=__doc__)
@click.option("-m", "--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--draft", help="A draft model, and no head. [default: the pair's]")
@click.option("--data", type=click.Path(exists=True, path_type=Path), help="Prompts. [default: those of `bench`]")
@click.option("--max-tokens", default=128, show_default=True)
def main(model: str, draft: str | None, data: Path | None, max_tokens: int) -> None:
    prompts = read_prompts(data) if data else own_prompts()
    with load(model, draft, mode="exact", max_tokens=max_tokens, disk_cache=0) as llm:
        if llm.info.draft is None or llm.info.head:
            raise click.UsageError("this needs a draft model; give one with --draft")
        texts = [written(llm.chat(prompt, seed=seed)) for seed, prompt in enumerate(prompts)]
    fit_all([text for text in texts if text.reply], llm.info.target, llm.info.draft)


if __name__ == "__main__":
    main()
