"""Checks, rules and votes on real llama.cpp."""

import json
import math
import re
import sys
import threading

import numpy as np
import pytest
from assistant import TOOLS
from tiny_heads import ALPHABET, KINDS, write_pair

import edge_smcsd
from edge_smcsd import InputError
from edge_smcsd.smc.method import resolve
from edge_smcsd.text.checks import searches
from edge_smcsd.text.checks.examiner import Examiner, Text
from edge_smcsd.text.constraints.contract import Contract
from edge_smcsd.text.expectation import Expectation

LETTERS = {"regex": "[a-d]{12}", "temperature": 5, "seed": 0}


@pytest.fixture(scope="module")
def llm(gguf, home):
    with edge_smcsd.load(gguf(), gguf(seed=1), threads=1, parallel=1) as loaded:
        yield loaded


class NoA:
    def __init__(self):
        self.threads = set()

    def prefix(self, text):
        self.threads.add(threading.current_thread().name)
        return "a" not in text

    complete = prefix


def test_a_reply_that_passes_comes_first_among_its_candidates(llm):
    reply = llm.chat("x", check=lambda text: text.startswith("d"), particles=16, logprobs=0, **LETTERS)
    assert "".join(reply) == reply.text == reply.candidates[0].text and reply.text[0] == "d"
    assert reply.passed and len(reply.logprobs) == len(reply.tokens) and reply.stats.mode == "exact"
    assert all(one.passed == (one.text[0] == "d") == (one.weight > 0) for one in reply.candidates)
    assert sum(one.weight for one in reply.candidates) == pytest.approx(1)
    again = llm.chat("x", check=re.compile("d").match, particles=16, **LETTERS)
    assert again.candidates == reply.candidates


def test_a_steered_replys_surprise_shows_what_it_was_kept_from(reciting):
    llm = reciting("a", "b")
    assert llm.surprise(llm.chat("x", excludes="a", particles=1, max_tokens=1, logprobs=0)).excess > 10


def test_log_weights_are_the_candidates_shares(llm):
    reply = llm.complete("x", check=lambda text: np.float32(text.count("a")), particles=6, **LETTERS)
    weights = np.exp([one.text.count("a") for one in reply.candidates])
    assert [one.weight for one in reply.candidates] == pytest.approx(weights / weights.sum()) and len(weights) == 6


def test_if_none_passes_the_one_with_fewest_faults_comes_back_marked(llm):
    reply = llm.chat("x", contains="z", pattern="d$", particles=16, **LETTERS)
    assert not reply.passed and reply.text[-1] == "d" and reply.candidates[0].fault == "it lacks 'z'"
    assert len(reply.candidates) == 16 and {one.weight for one in reply.candidates} == {0}
    plain = llm.chat("x", **LETTERS)
    assert plain.passed and [one.text for one in plain.candidates] == [plain.text] and plain.share is None


@pytest.mark.parametrize("settings", [{}, {"particles": 1, "draft_tokens": 4}, {"temperature": 0}, {"mode": "plain"}])
def test_a_prefix_steers_from_a_thread_of_its_own(llm, settings):
    check = NoA()
    reply = llm.chat("x", check=check, banned_strings="bb", **LETTERS | {"regex": "[a-d]{60}"} | settings)
    assert reply.passed and re.fullmatch("[b-d]{60}", reply.text) and "bb" not in reply.text
    assert check.threads == {"edge-smcsd check"}


def test_a_lone_particle_gets_through_where_every_other_token_is_doomed(llm):
    asked = {"regex": "[a,]{30}", "excludes": ",", "temperature": 50, "particles": 1, "mode": "plain"}
    assert {llm.chat("x", seed=seed, **asked).text for seed in range(12)} == {"a" * 30}


@pytest.mark.parametrize(("target", "draft"), [("qwen35", "llama"), ("mamba", "qwen35"), ("gemma3", "gemma3")])
def test_after_going_back_any_cache_gives_a_fresh_reads_logits(gguf, load, target, draft):
    llm = load(gguf(architecture=target), gguf(architecture=draft, seed=1), parallel=3)
    for asked in ({"check": NoA()}, {"check": lambda _: False, "particles": 5}, {"banned_strings": ["ab", "cda"]}):
        reply = llm.chat("x", logprobs=0, draft_tokens=2, **LETTERS | {"regex": "[a-d]{24}"} | asked)
        fresh = edge_smcsd.api.llm.reread(
            llm, reply, lambda logits, _, token: logits[token] - np.logaddexp.reduce(logits)
        )
        assert [one.logprob for one in reply.logprobs] == pytest.approx(fresh[:24], abs=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_drafts_for_candidates_that_start_late(tmp_path, load, monkeypatch, kind):
    monkeypatch.setattr("edge_smcsd.engine.searching.Searching._cheap_particles", lambda _: 1)
    llm = load(*write_pair(tmp_path, kind))
    reply = llm.complete(ALPHABET[:6], check=lambda _: False, particles=2, max_tokens=16, draft_tokens=3, seed=0)
    assert [one.text for one in reply.candidates] == [(ALPHABET * 9)[6:22]] * 2 and reply.stats.rounds <= 14


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (lambda _: 1 / 0, "raised ZeroDivisionError"),
        (sys.exit, "raised SystemExit"),
        (str, "a bool or a log weight"),
        (lambda _: math.nan, "not nan"),
        ("pytest", "must be a function"),
    ],
)
def test_a_check_that_goes_wrong_fails_its_own_reply(llm, check, cause):
    with pytest.raises(InputError, match=cause):
        _ = llm.chat("x", check=check, max_tokens=3).text
    assert len(llm.chat("x", **LETTERS).text) == 12


def test_a_check_may_hang_or_ask_the_same_model(gguf, load):
    llm, entered, released = load(gguf(), parallel=1), threading.Event(), threading.Event()
    stuck = llm.chat("x", check=lambda _: entered.set() or released.wait(), max_tokens=3)
    assert entered.wait(60)
    judged = llm.chat("x", check=lambda text: llm.chat(text, choices=["yes"]).text == "yes", **LETTERS)
    assert judged.passed and stuck.read(0) is not None
    stuck.cancel()
    assert stuck.finish_reason == "cancelled" and not stuck.passed
    llm.close()
    released.set()


def test_a_vote_gives_the_commonest_answer_with_its_share(llm):
    schema = {"properties": {"why": {"enum": list("pqrs")}, "n": {"enum": [1, 2]}}, "required": ["why", "n"]}
    for vote, form, read in (
        ("number", {"regex": "[a-z] [12]"}, lambda text: int(text[-1])),
        (r"(\d)", {"regex": "[a-z] [12]"}, lambda text: text[-1]),
        (lambda text: [text[-1]], {"regex": "[a-z] [12]"}, lambda text: [text[-1]]),
        ("text", {"choices": ["Yes", "yes.", "no"]}, lambda text: text.lower().rstrip(".")),
        ("n", {"schema": schema | {"additionalProperties": False}}, lambda text: json.loads(text)["n"]),
    ):
        reply = llm.chat("x", vote=vote, particles=9, temperature=5, seed=0, **form)
        answers = [read(one.text) for one in reply.candidates]
        assert reply.passed and reply.answer == read(reply.text) and answers == [one.answer for one in reply.candidates]
        assert reply.share == pytest.approx(max(map(answers.count, answers)) / len(answers))
    assert not llm.chat("x", vote="number", **LETTERS).passed


def test_a_check_sees_the_answer_as_the_caller_does_and_a_call_passes(reciting):
    seen = []
    llm = reciting("<think>", "Hm.", "</think>", " It ", b"r\xc3", b"\xa9 ST", "OP")
    reply = llm.chat("x", check=lambda text: not seen.append(text), excludes=["hm", " s"], stop=" STOP")
    assert reply.passed and seen == [reply.text] == ["It ré"] and reply.reasoning == "Hm."
    caller = reciting('<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>')
    reply = caller.chat("x", tools=TOOLS, vote="number", min_words=5)
    assert reply.passed and reply.tool_calls and reply.share == 1


@pytest.mark.parametrize(
    ("rule", "good", "unfinished", "doomed"),
    [
        ({"contains": ["Paris", "ß"]}, "paris SS", "Paris", None),
        ({"excludes": "Very"}, "ver y", None, "EVERY"),
        ({"min_words": 2, "max_words": 3}, "- one — two three", "one", "a b\nc d"),
        ({"min_lines": 2, "max_lines": 2}, "a\r\n\r\nb\n", "a\n\n", "a\nb\nc"),
        ({"pattern": r"\d+ km"}, "It is 5 km.", "5 miles", None),
        ({"pattern": re.compile(r"^dear \w+,", re.I)}, "Dear Zoë, hi", "Dea", "Hello"),
        ({"ending": "Bye."}, "Bye.\n", "Bye. Or not", None),
    ],
)
def test_each_rule_passes_fails_and_dooms_what_it_should(rule, good, unfinished, doomed):
    examiner = Examiner(resolve(rule), None, Expectation())
    assert examiner.judge(Text(good, True)).passed and examiner.steers == bool(doomed)
    assert not any(examiner.judge(Text(good[:length], False)).doomed for length in range(len(good) + 1))
    for text in filter(None, (unfinished, doomed)):
        judgement = examiner.judge(Text(text, True))
        assert not judgement.passed and judgement.faults and judgement.doomed == (text == doomed)


def test_a_candidate_that_does_not_fit_its_schema_fails():
    examiner = Examiner(resolve({}), bool, Expectation(Contract.of_reply({"type": "array", "uniqueItems": True})))
    assert (
        examiner.judge(Text("[1, 2]", True)).passed and "non-unique" in examiner.judge(Text("[1, 1]", True)).faults[0]
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"vote": "numbers"}, "'numbers' is none of them"),
        ({"vote": "(a"}, "vote is not a regular expression"),
        ({"pattern": "((a{999}){999}){999}"}, "too large"),
        ({"min_words": 5, "max_words": 4}, "min_words is over max_words"),
        ({"vote": "number", "mode": "paper"}, "takes no mode paper"),
        ({"check": bool, "lag": 2}, "takes no lag"),
        ({"ending": "x", "power": 2}, "takes no power"),
        ({"pattern": "(a|aa)+(?!x)(?<!a)", "regex": "a{60}"}, "took over"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(llm, monkeypatch, settings, cause):
    monkeypatch.setattr(searches, "SECONDS", 0.05)
    with pytest.raises(InputError, match=cause):
        _ = llm.chat("x", **settings).text
