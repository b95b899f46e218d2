"""The script that fits the proposers' constants."""

import fit_odds
import numpy as np
from click.testing import CliRunner

from edge_smcsd.proposers import recycling, suffix_store
from edge_smcsd.smc import scan


def test_known_constants_are_found_even_where_two_options_share_a_token():
    rng, truth, choices = np.random.default_rng(0), np.array([-1.0, 0.5, 0.8]), []
    for _ in range(60):
        features, tokens = np.column_stack([np.ones(3), rng.normal(size=(3, 2))]), rng.integers(0, 3, 3)
        odds = np.exp(features @ truth)
        taken = np.array([odds[tokens == token].sum() for token in tokens]) / (1 + odds.sum())
        choices.append(fit_odds.Choice(features, tokens, taken, weight=rng.random()))
    np.testing.assert_allclose(fit_odds.fitted(choices, np.zeros(3)), truth, atol=0.01)
    assert fit_odds.loss(choices, truth) < fit_odds.loss(choices, truth + 0.1)


def test_its_features_give_the_odds_that_the_proposers_state():
    rng, table = np.random.default_rng(0), recycling.empty_table()
    text, earlier = rng.integers(0, 4, 40).tolist(), np.array([1, 2, 3, 1, 2, 0], np.int32)
    for before, token in zip(text, text[1:]):  # noqa: RUF007
        recycling.remember(table, before, token, *scan.likeliest(rng.normal(size=4).astype(np.float32), 0.7, 4.0))
    choice = fit_odds.guesses(text, np.full(4, 0.25), earlier, table)
    stated = [*suffix_store.continuations(np.array(text, np.int32), earlier), *recycling.recall(table, *text[-2:])]
    in_use = [constant.coefficient for constant in fit_odds.GUESSES]
    assert choice.tokens.tolist() == [token for token, _ in stated]
    np.testing.assert_allclose(np.exp(choice.features @ in_use), [odds for _, odds in stated])


def test_it_runs_on_any_pair(gguf):
    done = CliRunner().invoke(fit_odds.main, ["-m", gguf(), "--draft", gguf(seed=1), "--max-tokens", 6])
    assert done.exit_code == 0, done.output
    assert "recycling.ODDS_POWER" in done.output and "nan" not in done.output
