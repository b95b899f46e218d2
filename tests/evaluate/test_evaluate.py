"""The scorers, the intervals, and `eval`."""

import dataclasses
import gzip
import hashlib
import json
import os
import sys
from pathlib import Path

import httpx
import pytest
from conftest import cli
from systems import WINE

from edge_smcsd.engine.scheduler import Scheduler
from edge_smcsd.errors import ModelError
from edge_smcsd.evaluate import ifeval
from edge_smcsd.evaluate.background import background
from edge_smcsd.evaluate.execution import runs_to_the_end
from edge_smcsd.evaluate.quality import Evaluation
from edge_smcsd.evaluate.samples import Request, asking, ours
from edge_smcsd.evaluate.statistics import paired_difference, ratio_of_sums
from edge_smcsd.evaluate.tasks import TASKS

ENGLISH = "the weather is very pleasant in the mountains this morning"
INSTRUCTIONS = {
    "keywords:existence": ({"keywords": ["owl", "c++"]}, "An Owl likes C++", "An owl"),
    "keywords:frequency": ({"keyword": "owl", "frequency": 2, "relation": "at least"}, "Owl owl", "owl"),
    "keywords:forbidden_words": ({"forbidden_words": ["owl"]}, "A bowl", "An Owl"),
    "keywords:letter_frequency": ({"letter": "o", "let_frequency": 2, "let_relation": "less than"}, "owl", "Oo"),
    "language:response_language": ({"language": "de"}, "Das Wetter ist heute in den Bergen sehr schön", ENGLISH),
    "length_constraints:number_sentences": (
        {"num_sentences": 3, "relation": "less than"},
        "Dr. Owl has 1.5. Yes!",
        "A b. C d? E",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a *** *** b"),
    "length_constraints:number_words": ({"num_words": 3, "relation": "at least"}, "a b c", "a b"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        "a\n\nSo, b",
        "So\n\nb",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "a\nP.S. b", "PS b"),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "* a\n- b\n**c**", "* a"),
    "detectable_format:constrained_response": ({}, "My answer is no.", "No."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* and **b**", "*a* * *"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2",
        "Part 1",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{a}"),
    "detectable_format:title": ({}, "<<Owls>>", "<< >>"),
    "combination:two_responses": ({}, "a\n******\nb", "a******a"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi"}, "say hi. Hi", "Hi"),
    "startend:end_checker": ({"end_phrase": "Bye."}, "Well, bye.", "Bye. Well"),
    "startend:quotation": ({}, '"a\nb"', '"a" b'),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "AN OWL",
        "AN Owl",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.title()),
    "punctuation:no_comma": ({}, "a b", "a, b"),
}


@pytest.mark.parametrize("kind", ifeval.CHECKS)
def test_each_instruction_passes_a_right_reply_and_fails_a_wrong_one(kind):
    given, *replies = INSTRUCTIONS[kind]
    problem = {"instruction_id_list": [kind], "kwargs": [given]}
    assert [ifeval.follows(problem, reply) for reply in (*replies, " ")] == [True, False, False]


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("3 + 4 = 7\n#### 1200", True),
        ("The answer is $1,200.00 for 3 days.", True),
        ("So 5-1200", True),
        ("-1200", False),
        ("1200, no, 12", False),
        ("", False),
    ],
)
def test_a_sums_final_number(reply, right):
    assert TASKS["gsm8k"].correct({"answer": "2 * 600\n#### 1,200"}, reply) == right


DOUBLE = {
    "prompt": 'import math\ndef double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "test": "def check(f):\n    assert f(2) == 4",
}


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("    return 2 * x", True),
        ("Here:\n```python\ndef double(x):\n    return math.prod([2, x])\n```\nUse:\n```\ndouble(\n```", True),
        ("    return x", False),
        ("import os; os._exit(0)", False),
        pytest.param(
            "    big = bytearray(1 << 32); return 4",
            False,
            marks=pytest.mark.skipif(WINE or sys.platform == "darwin", reason="no limit on memory holds here"),
        ),
    ],
)
def test_code_passes_only_if_its_tests_run_to_the_end(reply, right):
    assert TASKS["humaneval"].correct(DOUBLE, reply) == right


def test_code_that_never_ends_is_stopped_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not runs_to_the_end("import time; open('x', 'w'); time.sleep(60)", seconds=1)
    assert not os.listdir()


def test_intervals():
    difference, low, high = paired_difference(
        [True] * 20 + [False] * 78, [True] * 11 + [False] * 9 + [True] * 4 + [False] * 74
    )
    assert (difference, low, high) == pytest.approx((-5 / 98, -0.1253, 0.0253), abs=1e-4)
    assert paired_difference([True] * 8, [True] * 8)[2] > 0.25
    assert ratio_of_sums([1, 3], [1, 1]) == (2, 1)


def test_eval_resumes_and_never_mixes_settings(gguf, tmp_path):
    data = tmp_path / "sums.jsonl"
    data.write_text("".join(json.dumps({"question": f"Q{n}", "answer": f"#### {n}"}) + "\n" for n in (42, 7, 42)))
    models = ["-m", gguf(script=("It is ", "42")), "--draft", gguf(script=("It is ", "42"), width=32)]

    def run(*options):
        return json.loads(
            cli("eval", "gsm8k", *models, "--data", data, "--modes", "exact,smc,draft", "--json", *options).stdout
        )

    assert run("--limit", 2)["resumed"] == 0
    report = run()
    assert report["resumed"] == 6
    assert [(row["correct"], row["total"]) for row in report["modes"].values()] == [(2, 3)] * 3
    next(Path(report["modes"]["smc"]["saved_in"]).iterdir()).write_text("{")
    assert run()["resumed"] == 8
    assert run("--error-budget", 0.5)["resumed"] == 6
    shorter = run("--max-tokens", 1)
    assert (shorter["resumed"], shorter["modes"]["smc"]["correct"]) == (0, 0)
    assert "66.7%" in cli("eval", "gsm8k", *models, "--data", data).stdout
    assert "needs the field 'prompt'" in cli("eval", "humaneval", *models, "--data", data).stderr


@pytest.mark.parametrize("given", [{}, {"parallel": 3}])
def test_eval_runs_as_many_replies_at_once_as_asked_and_resumes_after_an_interrupt(given, gguf, load, monkeypatch):
    llm, seen, step = load(gguf(), gguf(seed=1), **given), [], Scheduler.step

    def watched(scheduler):
        seen.append([(job.state.settings["mode"], job._alone) for job in scheduler.running])
        step(scheduler)

    def interrupt(done, total):
        if done == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Scheduler, "step", watched)
    problems = [{"question": f"{given} {n}", "answer": "1"} for n in range(6)]
    evaluation = Evaluation(
        TASKS["gsm8k"], llm, given, {"max_tokens": 200, "logit_bias": dict.fromkeys(llm.pair.vocabulary.ends, -100)}
    )
    with pytest.raises(KeyboardInterrupt):
        evaluation.run(problems, ["exact", "smc"], interrupt)
    assert max(map(len, seen)) == given.get("parallel", 1)
    report = evaluation.run(problems, ["exact", "smc"], lambda *_: None)
    assert report["resumed"] == 4 and [row["cut_short"] for row in report["modes"].values()] == [6, 6]
    assert {job for jobs in seen for job in jobs} == {("exact", False), ("smc", True)}


def test_no_contender_of_a_benchmark_has_met_its_answer(gguf, load):
    llm = load(gguf(), "none")
    first, second = (ours(llm, {"temperature": 0, "max_tokens": 60}) for _ in range(2))
    replies = [one(Request(asking("Why?"), 0, cached=True)).reply for one in (first, second, first)]
    assert len({(reply.text, reply.stats.rounds) for reply in replies}) == 1
    cold, warm = (llm.chat(asking("Why?"), temperature=0, max_tokens=60).stats.rounds for _ in range(2))
    assert warm < cold == replies[0].stats.rounds


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])
def test_a_set_is_downloaded_once_and_only_if_it_is_the_expected_one(pack, tmp_path, monkeypatch):
    data = b'{"question": "Q", "answer": "#### 1"}\n'
    task = dataclasses.replace(TASKS["gsm8k"], sha256=hashlib.sha256(data).hexdigest())
    answers = [(404, b""), (200, pack(b"<html>")), (200, pack(data)[:-9]), (200, pack(data))]

    def get(_method, url, **_):
        status, content = answers.pop(0)
        return httpx.Response(status, content=content, request=httpx.Request("GET", url))

    monkeypatch.setattr("huggingface_hub.utils.http_backoff", get)
    monkeypatch.setenv("EDGE_SMCSD_HOME", str(tmp_path))
    for _ in range(3):
        with pytest.raises(ModelError, match="--data"):
            task.problems(None)
    assert task.problems(None) == task.problems(None) == [json.loads(data)]


@pytest.mark.parametrize("tokens", [300, 1000])
def test_a_background_fills_the_context_and_its_variants_share_no_prefix(gguf, load, tokens):
    llm = load(gguf(), "none")
    systems = [background(llm, "Why?", tokens, variant) for variant in range(3)]
    assert [llm.prompt_length(asking("Why?", system)) for system in systems] == pytest.approx([tokens] * 3, abs=2)
    assert len({system[:10] for system in systems}) == len({system[100:150] for system in systems}) == 3
