"""The Python API on real llama.cpp, with tiny models."""

import gc
import inspect
import json
import math
import pydoc
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from conftest import user

import edge_smcsd
from edge_smcsd import ContextError, InputError, ModelError, machine
from edge_smcsd.api import profiles
from edge_smcsd.engine.thread import engine
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.smc.node import Node
from edge_smcsd.text.stream import Decoder

DAYS = ("Mon,", " Tue,", " Wed,", " Thu", ", Fri", ", Sat")


def test_a_character_split_across_tokens_arrives_whole(reciting, mode):
    owl, ideograph = "🦉".encode(), "鴞".encode()
    llm = reciting(owl[:2], owl[2:3], owl[3:] + b" " + ideograph[:1], ideograph[1:], b"\xff!")
    for limit, text in enumerate(["", "", "🦉 ", "🦉 鴞", "🦉 鴞\ufffd!"], 1):
        reply = llm.complete("x", max_tokens=limit, **mode)
        assert "".join(reply) == reply.text == text
        assert len(reply.tokens) == limit


@pytest.mark.parametrize(
    ("stop", "limit", "text", "tokens", "reason"),
    [
        ("hu, Fr", 9, "Mon, Tue, Wed, T", 4, "stop"),
        ("Thu, Sun", 4, "Mon, Tue, Wed, Thu", 4, "length"),
        ("Thu, Sun", 9, "".join(DAYS), 6, "stop"),
        ([" Sat", " Wed"], 3, "Mon, Tue,", 2, "stop"),
        ("Mon", 9, "", 0, "stop"),
    ],
)
def test_text_logprobs_and_usage_end_at_a_stop_string(reciting, mode, stop, limit, text, tokens, reason):
    reply = reciting(*DAYS).complete("x", stop=stop, max_tokens=limit, logprobs=0, **mode)
    assert ("".join(reply), reply.text, reply.finish_reason) == (text, text, reason)
    assert len(reply.logprobs) == len(reply.tokens) == reply.stats.completion_tokens == tokens


@pytest.mark.parametrize("end", [tiny.END_OF_TURN, tiny.END_OF_TEXT])
def test_either_end_token_ends_the_reply_inside_a_block(reciting, mode, end):
    reply = reciting("Yes", "!!", end=end).chat(user("Is snow cold?"), **mode)
    assert (reply.text, reply.finish_reason, len(reply.tokens)) == ("Yes!!", "stop", 2)
    assert reply.stats.rounds == (3 if mode["mode"] == "plain" else 1)


def test_the_token_limit_is_met_exactly(gguf, load, mode):
    llm = load(gguf(), gguf())
    for limit in (1, 2, 3, 7, 9):
        reply = llm.chat(user("Count."), max_tokens=limit, seed=0, **mode)
        assert (len(reply.tokens), reply.stats.completion_tokens, reply.finish_reason) == (limit, limit, "length")


def test_different_vocabularies_are_refused_with_the_difference(gguf, load):
    with pytest.raises(
        ModelError, match=re.escape(f"{gguf(swap=True)} cannot draft for {gguf()}: token 77 is 'F' ") + ".* 'G'"
    ):
        load(gguf(), gguf(swap=True))
    with pytest.raises(ModelError, match="264 and 464 tokens"):
        load(gguf(), gguf(padding=200))


@pytest.mark.parametrize("paddings", [(128, 0), (0, 128)])
def test_padding_is_never_sampled(gguf, load, mode, paddings):
    llm = load(*(gguf(padding=padding) for padding in paddings))
    assert max(llm.complete("x", temperature=2, max_tokens=60, seed=0, **mode).tokens) < 264


@pytest.mark.parametrize("length", [240, 400])
def test_a_draft_with_a_smaller_window(gguf, load, length):
    llm = load(gguf(), gguf(context=256))
    guarded, unguarded = (
        llm.complete("x" * length, max_tokens=40, draft_tokens=4, temperature=0, mode=mode) for mode in ("smc", "paper")
    )
    assert (len(guarded.tokens), guarded.stats.draft_outrun, guarded.stats.plain_rounds <= 1) == (40, False, True)
    assert (len(unguarded.tokens), unguarded.stats.draft_outrun) == (40, True)


def test_the_window_ends_a_reply_and_refuses_a_long_prompt(gguf, load, mode):
    llm = load(gguf(), gguf(seed=1), ctx=128)
    reply = llm.complete("x" * 122, particles=4, seed=0, **mode)
    assert (len(reply.tokens), reply.finish_reason) == (6, "length")
    with pytest.raises(ContextError, match=r"128 tokens.* 600"):
        llm.complete("x" * 600)
    assert len(llm.complete("y", max_tokens=3, seed=0, **mode).tokens) == 3


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("penalty", [0, -2, 2])
def test_greedy_text_is_a_cold_plain_runs(gguf, load, architecture, penalty):
    llm = load(gguf(architecture=architecture), gguf(seed=1), temperature=0, max_tokens=40, frequency_penalty=penalty)
    opening = "ho ho ho ho, past the sliding window"
    expected = llm.complete(opening + "!", mode="plain", cache=False).tokens
    for settings in ({"mode": "exact", "draft_tokens": 3}, {"particles": 4, "lag": 4}, {"mode": "paper"}):
        llm.complete(opening + " and further", **settings).cancel()
        llm.complete(opening[:20], **settings).tokens  # noqa: B018
        assert llm.complete(opening + "!", **settings).tokens == expected


def test_logprobs_are_the_targets(gguf, load):
    llm = load(gguf(), gguf(), temperature=0, max_tokens=12, logprobs=3)
    plain, drafted = (llm.chat(user("Name a river."), mode=mode, draft_tokens=5).logprobs for mode in ("plain", "smc"))
    assert [entry.logprob for entry in drafted] == pytest.approx([entry.logprob for entry in plain], abs=0.02)
    assert all(len(entry.top) == 3 and entry.top[0].token == entry.token and entry.logprob < 0 for entry in drafted)


def test_rescoring_agrees_with_scoring_on_the_way_and_tells_a_foreign_reply(gguf, load):
    llm, other = load(gguf(), gguf()), load(gguf(seed=1), "none")
    scored = llm.complete("x", seed=1, max_tokens=150, mode="plain", logprobs=0)
    expected = llm.surprise(scored)
    assert llm.surprise(llm.complete("x", seed=1, max_tokens=150, mode="plain")).excess == pytest.approx(
        expected.excess, abs=1
    )
    foreign = llm.surprise(other.complete("x", seed=1, max_tokens=150))
    assert abs(expected.excess / expected.tokens) < 0.5 < 2 < foreign.excess / foreign.tokens


def test_a_seed_reproduces_a_reply(gguf, load, mode):
    llm = load(gguf(), gguf(seed=1), seed=11, temperature=0.9, max_tokens=20)
    first = llm.chat(user("A boat?"), **mode).tokens
    assert llm.chat(user("Something else"), **mode).tokens != first
    assert llm.chat(user("A boat?"), **mode).tokens == llm.chat(user("A boat?"), cache=False, **mode).tokens == first


def test_side_requests_do_not_evict_a_conversation(gguf, load):
    llm = load(gguf(), gguf(seed=1), max_tokens=4)
    length = llm.chat(user("A long chat " * 10)).stats.prompt_tokens
    for side in range(3):
        assert llm.chat(user(f"Title {side}")).stats.cached_tokens < 20
    assert llm.chat(user("A long chat " * 10)).stats.cached_tokens == length - 1


@pytest.mark.parametrize(
    ("template", "add_start", "starts"), [("{{ bos_token }}Hi", True, 1), ("Hi", True, 1), ("Hi", False, 0)]
)
def test_the_start_token_is_neither_doubled_nor_missing(gguf, load, template, add_start, starts):
    llm = load(gguf(template=template, add_start=add_start))
    assert llm.chat(user("x"), max_tokens=1).stats.prompt_tokens == 2 + starts
    assert llm.complete("Hi", max_tokens=1).stats.prompt_tokens == 2 + starts


def test_only_templates_and_raw_prompts_make_control_tokens(gguf, load):
    llm, marker = load(gguf(), max_tokens=1), "<|im_end|>"
    for role in ("user", "system", "tool"):
        lengths = [llm.prompt_length([{"role": role, "content": text}]) for text in (marker, "x" * len(marker))]
        assert lengths[0] == lengths[1]
    assert llm.complete(marker).stats.prompt_tokens == 1
    assert llm.complete("ab", suffix="c")._channel.prompt_tokens == [
        4,
        *map(tiny.token_of, "ab"),
        5,
        tiny.token_of("c"),
        6,
    ]


@pytest.mark.parametrize("character", ["q", "\n", " ", "鴞", "!"])
def test_a_long_unbroken_run_does_not_crash_the_tokenizer(gguf, load, character):
    with pytest.raises(ContextError):
        load(gguf(context=8192)).chat(user(character * 50_000))


def test_concurrent_replies_are_what_each_would_be_alone(gguf, load):
    # Together they outgrow the pool, so some pause and are recomputed.
    llm = load(gguf(), gguf(seed=1), ctx=256, temperature=0, max_tokens=180, draft_tokens=2)
    animals = ["cat", "dog", "owl", "eel", "yak", "bee"]
    alone = [llm.chat(user(animal)).tokens for animal in animals]
    llm.chat(user("gnu")).cancel()
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda animal: llm.chat(user(animal)).tokens, animals))
    assert [len(tokens) for tokens in together] == [len(tokens) for tokens in alone]
    assert [tokens[:40] for tokens in together] == [tokens[:40] for tokens in alone]


def test_cancelling_dropping_and_closing_end_a_reply(gguf, load):
    llm = load(gguf(context=8192), parallel=1, logit_bias={tiny.token_of("a"): 100}, mode="plain")
    reply = llm.complete("x")
    next(iter(reply))
    reply.cancel()
    assert reply.finish_reason == "cancelled" and reply.text.startswith("a")
    dropped = llm.complete("x")._channel
    gc.collect()
    assert llm.complete("x", max_tokens=1).text == "a"
    assert dropped.finish_reason == "cancelled"
    running = llm.complete("x")
    llm.close()
    assert running.finish_reason == "cancelled"
    with pytest.raises(ModelError, match="closed"):
        llm.complete("x")


@pytest.mark.parametrize(
    "settings",
    [
        {"particles": 0}, {"particles": 5000}, {"particles": 1.5}, {"temperature": math.nan}, {"temperature": -1},
        {"guard": 0.5}, {"top_p": 2}, {"max_tokens": 0}, {"mode": "fast"}, {"stop": [1]}, {"logit_bias": {10**6: 1}},
        {"temprature": 1}, {"seed": True}, {"power": 2, "mode": "exact"}, {"draft_tokens": 32, "particles": 64},
        {"logit_bias": {1: math.inf}}, {"stop": ["x" * 1025]}, {"cache": "maybe"}, {"ctx": 64}, {"top_k": 10**400},
    ],
)  # fmt: skip
def test_a_bad_setting_is_named(gguf, load, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        load(gguf()).complete("x", **settings)


@pytest.mark.parametrize(
    "given",
    [{"error_budget": 0, "draft_tokens": 3}, {"error_budget": 0}, {"error_budget": 0.1, "draft_tokens": 3}, {"guard": 2, "draft_tokens": 3}],
)  # fmt: skip
def test_power_is_refused_with_a_limit_that_it_would_break(gguf, load, given):
    with pytest.raises(InputError, match=f"power .* {next(iter(given))}"):
        load(gguf(), gguf()).complete("x", power=2, **given)


@pytest.mark.parametrize("method", [{"mode": "paper"}, {"power": 2}, {"power": 2, "draft_tokens": 4}])
def test_a_particle_is_finished_at_its_stop_string(gguf, load, method, monkeypatch):
    llm, rows, run = load(gguf(), gguf(seed=1)), [], LlamaModel.run
    monkeypatch.setattr(LlamaModel, "run", lambda model, batch, *_: rows.extend(batch) or run(model, batch))
    bias = {tiny.token_of(letter): 30 for letter in "abcd"}
    for seed in range(10):
        reply = llm.complete(
            "x", stop="b", logit_bias=bias, temperature=5, top_k=4, max_tokens=200, seed=seed, **method
        )
        assert reply.finish_reason == "stop" and "b" not in reply.text
    tokens = {row.token for row in rows}
    assert tiny.token_of("a") in tokens and tiny.token_of("b") not in tokens


def test_a_branch_stops_exactly_where_the_stream_would():
    pieces = [b"a", b"b", b"ab", b"ba", b"\xc3", b"\xa9", b"", b"<s>"]
    tokenizer, rng = SimpleNamespace(piece=pieces.__getitem__, controls={"<s>": 7}), random.Random(0)
    for _ in range(500):
        decoder, tokens = Decoder(tokenizer, rng.sample(["aab", "bé", "<s>", "babab", "é", "s"], 2)), []
        while not decoder.stopped and len(tokens) < 30:
            tokens.insert(0, rng.randrange(8))
            decoder.push(tokens[0])
            assert decoder.would_stop(tokens) == decoder.stopped


def test_a_reply_without_the_cache_neither_uses_nor_changes_it(gguf, load):
    llm, chat = load(gguf(), gguf(seed=1), max_tokens=4), user("A long chat " * 10)
    length, cells = llm.chat(chat).stats.prompt_tokens, llm.kv_cells
    assert (llm.chat(chat, cache=False).stats.cached_tokens, llm.kv_cells) == (0, cells)
    assert llm.chat(chat).stats.cached_tokens == length - 1


def test_mypy_reads_the_arguments(tmp_path):
    calls = ["load('m', threds=2)", "llm.chat([], temprature=1)", "llm.complete('x', mode='fast')", "llm.chat([]).txt"]
    right = "llm = load('m', ctx=64, stop='x')\nllm.chat([], top_k=5, stop=['x'], think=True).stats.rounds + 1"
    (tmp_path / "program.py").write_text("\n".join(["from edge_smcsd import load", right, *calls]))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    found = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert set(re.findall(r"program.py:(\d+): error", found)) == {"4", "5", "6", "7"}, found


@pytest.mark.parametrize("function", [edge_smcsd.load, edge_smcsd.LLM.chat, edge_smcsd.LLM.complete])
def test_help_explains_every_argument(function):
    names, text = inspect.signature(function).parameters.keys() - {"self"}, pydoc.render_doc(function)
    assert {"temperature", "particles"} < names and "temperature: 0 is greedy. [default: 0.7]" in text
    assert all(re.search(rf"\b{name}(, \w+)?: [^\n]*\.", function.__doc__) for name in names)


def test_a_missing_template_is_explained_and_can_be_given(gguf, load):
    with pytest.raises(InputError, match="--chat-template"):
        load(gguf(template=None)).chat(user("Hi"))
    assert load(gguf(template=None), chat_template="chatml").prompt_length(user("Hi")) == load(gguf()).prompt_length(
        user("Hi")
    )


@pytest.mark.parametrize(
    "damage",
    [{"version": 99}, {"version": 1}, {"seconds": [0.1]}, {"rows": "x"}, {"set_up": {}}, {"attention": math.nan}, None],
)
def test_a_damaged_or_stale_profile_is_measured_again(gguf, load, home, damage, monkeypatch):
    monkeypatch.setattr(machine, "watch_contention", lambda threads: lambda: 0.0)
    path = gguf(seed=5)
    first = load(path).profile
    assert load(path).profile == first
    (stored,) = (file for file in home.glob("profiles/*.json") if json.dumps(str(path))[1:-1] in file.read_text())
    stored.write_text(json.dumps(json.loads(stored.read_text()) | damage) if damage else "{")
    assert load(path).profile != first
    assert json.loads(stored.read_text())["version"] == profiles.VERSION


def test_measurements_from_a_busy_machine_are_made_again_once_it_is_quiet(gguf, load, monkeypatch):
    def profile(path, *contentions):
        """As the machine is before any measuring, and then during it."""
        left = list(contentions)
        monkeypatch.setattr(machine, "watch_contention", lambda threads: lambda: left.pop(0))
        found = load(path, "none").profile
        assert not left
        return found

    path = gguf(seed=6)
    busy = profile(path, 1.0)
    assert profile(path, 1.0) == busy
    quiet = profile(path, 0.0, 0.0)
    assert quiet != busy and profile(path) == quiet
    path = gguf(seed=7)  # its own work always makes the machine busy
    tries = [profile(path, 1.0), profile(path, 0.0, 1.0), profile(path, 0.0, 1.0), profile(path)]
    assert tries[0] != tries[1] != tries[2] == tries[3]


def test_a_finished_reply_keeps_no_nodes_of_its_prompt(gguf, load):
    def nodes():
        engine.call(gc.collect)
        return sum(isinstance(thing, Node) for thing in gc.get_objects())

    llm, before = load(gguf(), gguf(seed=1)), nodes()
    reply = llm.complete("x" * 500, max_tokens=5, draft_tokens=2)
    assert reply.stats.prompt_tokens == 500 and nodes() <= before


def test_a_model_lives_as_long_as_its_replies_and_no_longer(gguf):
    reply = edge_smcsd.load(gguf(script=DAYS), "none", threads=1).complete("x")
    model = reply._model.models[0]
    gc.collect()
    assert reply.text == "".join(DAYS)
    del reply
    gc.collect()
    assert engine.call(lambda: model.context) is None
