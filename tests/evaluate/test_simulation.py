"""`bench --simulate`, and the shapes that the planner holds on its devices."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from click.testing import CliRunner
from simulating import blurred, reuse, simulating
from toy import published

from edge_smcsd import InputError
from edge_smcsd.cli.main import commands
from edge_smcsd.evaluate.simulation import baselines
from edge_smcsd.evaluate.simulation.devices import PUBLISHED, device_named
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.planning.costs import HostCosts


@pytest.fixture(autouse=True)
def steady_host(monkeypatch):
    """So that a seed gives the same rounds on any machine."""
    host = HostCosts(round=3e-4, step=1e-4, row=1e-4)
    monkeypatch.setattr("edge_smcsd.evaluate.simulation.simulator.host_costs_without_masks", lambda _: host)


@pytest.fixture
def pair(gguf):
    return gguf(), gguf(edit=blurred)


@pytest.fixture
def bench(pair):
    options = ["-m", pair[0], "--draft", pair[1], "--limit", 2, "--max-tokens", 30, "--threads", 1, "--modes", "exact"]
    return lambda *more: CliRunner().invoke(commands, ["bench", *map(str, [*options, *more])])


@pytest.mark.parametrize("name", PUBLISHED)
def test_llama_cpp_keeps_most_graphs_on_the_published_tables_and_few_if_no_shape_is_held(pair, name):
    device = replace(device_named(name), vocabulary_size=1)
    unheld = replace(device, target=replace(device.target, rebuild=0), draft=replace(device.draft, rebuild=0))
    shares = []
    for one in (device, unheld):
        with simulating(one, *pair) as (llm, _):
            assert llm.complete("another conversation " * 25, max_tokens=2).tokens  # its cells stay in the pool
            shares.append(reuse(llm))
    assert shares[0] > 0.8 > 0.6 > shares[1]


def test_smc_is_the_default_only_on_a_gpu_with_many_cheap_rows(pair):
    assert {name for name in PUBLISHED if published(name).leniency_pays} == {"dgx-spark", "orin-nano"}
    with simulating(device_named("orin-nano"), *pair) as (llm, _):
        assert llm.complete("a", max_tokens=2).stats.mode == "smc"


@pytest.mark.parametrize("asked", [{"mode": "smc"}, {"error_budget": 0.06}, {"guard": 2}, {"lag": 1}, {"power": 2}])
def test_elsewhere_it_must_be_asked_for(pair, load, asked):
    llm = load(*pair)
    usual, lenient = (llm.complete("a", max_tokens=8, draft_tokens=2, **given).stats for given in ({}, asked))
    assert (usual.mode, usual.kl_per_token, lenient.mode) == ("exact", 0, "smc")


def test_a_reply_is_charged_the_tables_for_the_batches_that_ran_and_their_real_rebuilds(pair, monkeypatch):
    device = device_named("m2-ultra")
    batches = []
    run = LlamaModel.run
    with simulating(device, *pair) as (llm, simulator):

        def noted(model, rows, meanwhile):
            before = model.reused_graphs
            logits = run(model, rows, meanwhile)
            if len(logits):
                batches.append((model is llm.pair.models[0], len(rows), model.reused_graphs == before))
            return logits

        monkeypatch.setattr(LlamaModel, "run", noted)
        simulator.begin()
        assert max(llm.complete("a prompt", max_tokens=40, seed=0).tokens) < llm.pair.vocabulary.size
    ledger = simulator.ledger
    table = PUBLISHED["m2-ultra"].known
    due = [np.interp(rows, list(table), list(table.values())) * (1 if is_target else 2.5 / 12.8) for is_target, rows, _ in batches]  # fmt: skip
    rebuilds = sum(rebuilt for *_, rebuilt in batches)
    assert ledger.device_seconds == pytest.approx(sum(due) / 1e3)
    assert 0 < rebuilds == ledger.rebuilds < ledger.batches == len(batches)
    assert ledger.rebuild_seconds == pytest.approx(1.2e-3 * rebuilds)
    assert 0 < ledger.hidden_seconds < ledger.own_seconds


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("rate", [0, 0.7])
def test_ordinary_speculation_gets_the_tokens_of_its_formula(rate, depth):
    tokens_per_round = 5000 / baselines.expected_rounds([rate] * 5000, depth)
    assert tokens_per_round == pytest.approx((1 - rate ** (depth + 1)) / (1 - rate), rel=1e-3)


def test_its_best_depth_grows_as_rows_get_cheaper():
    best = {name: baselines.ordinary([[0.8] * 500], published(name), context=0) for name in ("rtx3090", "dgx-spark")}
    assert (best["rtx3090"].depth, best["dgx-spark"].depth) == (3, 5)
    assert best["rtx3090"].tokens_per_second == pytest.approx((1 - 0.8**4) / 0.2 / (3 * 1.5e-3 + 8.5e-3), rel=0.01)


def test_a_draft_that_is_the_target_is_always_accepted_by_ordinary_speculation(pair):
    means = []
    for draft in pair:
        with simulating(device_named("rtx3090"), pair[0], draft) as (llm, _):
            means.append(np.mean(baselines.acceptances(llm, llm.complete("x", mode="plain", max_tokens=60, seed=0))))
    assert means[0] > 0.99 > 0.9 > means[1] > 0.4


def test_the_report_says_what_is_simulated_and_assumed(bench, tmp_path):
    report = json.loads(bench("--simulate", "orin-nano", "--json", "--plot", tmp_path / "plot.svg").stdout)
    assert report["free_host"]["plain"]["tokens_per_second"] == pytest.approx(1000 / 67.6)
    assert report["modes"]["plain"]["seconds_per_round"]["device"] == pytest.approx(58.7e-3)  # padded to two rows
    assert "16 rows take 64 ms" in report["simulated"]["assumed"]
    assert "Simulated speed" in (tmp_path / "plot.svg").read_text()
    shown = bench("--simulate", "rtx3090").stdout
    assert all(words in shown for words in ("Simulated, not measured", "Ordinary speculation at", "Assumed: a draft"))
    assert "needs a draft model" in bench("--simulate", "rtx3090", "--draft", "none").stdout


def released_report():
    """As 075be5d wrote it, without the cost of a rebuild or the vocabulary."""
    costs = asdict(published("m2-ultra"))
    del costs["host"]
    for table in (costs["target"], costs["draft"]):
        del table["rebuild"], table["sliding_window"], table["sliding_share"]
    return {"version": 1, "costs": costs, "models": [{"architecture": "qwen2"}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_released_report_of_doctor_is_a_device(tmp_path, encoding):
    (tmp_path / "mac.json").write_text(json.dumps(released_report()), encoding)
    device = device_named(str(tmp_path / "mac.json"))
    assert (device.target, device.on_gpu) == (published("m2-ultra").target, True)
    assert len(device.assumed) == 3


def test_what_cannot_be_simulated_is_refused_by_name(bench, tmp_path):
    def file(name, content):
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    no_draft = released_report()
    no_draft["costs"]["draft"] = None
    falling = released_report()
    falling["costs"]["target"]["rows"] = [4, 2, 1, 8, 16, 32]
    for arguments, cause in [
        (["h100"], "one of rtx3090, m2-ultra"),
        ([file("list.json", [])], "not a report of `doctor --check --json`"),
        ([file("falling.json", falling)], "costs.target: .*must rise"),
        ([file("later.json", released_report() | {"version": 2})], "version"),
        ([file("no-draft.json", no_draft)], "--draft none"),
        (["rtx3090", "--clients", 2], "no --clients"),
        (["rtx3090", "--schema", "json"], "no --schema"),
        (["rtx3090", "--modes", "smc:off"], ":off"),
    ]:
        with pytest.raises(InputError, match=cause):
            raise bench("--simulate", *arguments).exception
