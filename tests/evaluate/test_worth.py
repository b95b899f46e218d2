"""`eval --samples`, and what it chooses by."""

import json
import math

import pytest
from conftest import cli

from edge_smcsd.evaluate import examples, ifeval
from edge_smcsd.evaluate.quality import Evaluation
from edge_smcsd.evaluate.tasks import TASKS
from edge_smcsd.evaluate.worth import Worth, replayed, rival_of
from edge_smcsd.smc.choice import Judgement

DOCSTRING = '''def twice(x):
    """Write twice() as twice(x) = 2x.
    >>> twice("a)")
    'a)a)'
    twice(1.5) ➞ 3.0 # a float
    twice([1,
        2]) should return [1, 2, 1, 2].
    twice(2) == 2 + 2 = 4
    twice(3) is even
    """
'''


def test_code_is_chosen_by_the_examples_and_never_by_the_hidden_tests():
    assert [line.rpartition(", ")[2] for line in examples.assertions(DOCSTRING, "twice")] == [
        "'a)a)')",
        "3.0)",
        "2])",
        "4)",
    ]
    problem = {"prompt": DOCSTRING, "entry_point": "twice", "test": "def check(f):\n    assert False"}
    passes = TASKS["humaneval"].chooser(problem).complete
    assert passes("```python\ndef twice(x):\n    return x + x\n```") and not passes("    return x * x")


@pytest.mark.parametrize(
    ("kind", "given", "good", "doomed"),
    [
        ("keywords:forbidden_words", {"forbidden_words": ["owl"]}, "An owlet", "An owl."),
        ("length_constraints:number_words", {"num_words": 3, "relation": "less than"}, "a b.", "a b c "),
        ("length_constraints:number_paragraphs", {"num_paragraphs": 1}, "***a***", "a***b***c***"),
        ("detectable_format:number_bullet_lists", {"num_bullets": 1}, "* a\n**b**", "* a\n- b"),
        ("combination:repeat_prompt", {"prompt_to_repeat": "Say hi"}, " say hi. Hi", "Say no"),
        ("startend:quotation", {}, '"a"', "a"),
    ],
)
def test_a_prefix_dooms_no_beginning_of_a_reply_that_follows(kind, given, good, doomed):
    problem = {"instruction_id_list": [kind], "kwargs": [given]}
    assert ifeval.follows(problem, good) and not ifeval.may_yet_follow(problem, doomed)
    assert all(ifeval.may_yet_follow(problem, good[:length]) for length in range(len(good) + 1))


def test_a_replayed_vote_stops_where_the_product_would():
    def judgements(ballots):
        return [Judgement(-math.inf) if one == "x" else Judgement(ballot=ord(one)) for one in ballots]

    assert [replayed(judgements(one), votes=True) for one in ("aaabbbbb", "abbxaacb", "xabb", "xx")] == [0, 0, 2, 0]
    assert replayed(judgements("xxab"), votes=False) == 2


def test_steering_is_measured_beside_checking_afterwards_and_the_run_resumes(gguf, load, monkeypatch):
    llm, settings = load(gguf(), gguf(seed=1)), {"regex": "[a,]{30}", "temperature": 50.0}
    kinds = [("punctuation:no_comma", {}), ("keywords:existence", {"keywords": ["a"]})]
    problems = [{"prompt": kind, "instruction_id_list": [kind], "kwargs": [given]} for kind, given in kinds]

    def run():
        return Worth(
            Evaluation(TASKS["ifeval"], llm, {}, settings), problems, 4, ("exact", "smc"), lambda *_: None
        ).report(1, lambda *_: None)

    report = run()
    everything, breakable = (table["ways"] for table in report["sets"].values())
    assert [everything[way]["accuracy"] for way in ("one sample", "4, checked afterwards", "1, steered")] == [
        0.5,
        0.5,
        1,
    ]
    assert (breakable["2, checked afterwards"]["accuracy"], breakable["steered, by default"]["correct_when_timed"]) == (
        0,
        1,
    )
    assert breakable["1, steered"]["against_afterwards"]["difference"] == 1
    assert report["modes"] == {mode: {"correct": 2, "total": 4} for mode in ("exact", "smc")}
    monkeypatch.setattr(Evaluation, "_start", None)
    assert run() == report


def test_steering_is_held_against_samples_that_take_no_less_time():
    rows = {name: {"kind": "afterwards", "seconds": seconds} for name, seconds in (("1", 1.0), ("2", 1.6), ("4", 2.5))}
    rows = {"greedy": {"kind": "greedy", "seconds": 9.0}, **rows}
    assert [rival_of(seconds, rows) for seconds in (0.9, 1.1, 1.6, 3.0)] == ["1", "2", "2", "4"]


def test_the_command_prints_and_draws_a_vote(gguf, tmp_path):
    (data := tmp_path / "sums.jsonl").write_text(json.dumps({"question": "Q", "answer": "#### 42"}))
    asking = ("eval", "gsm8k", "-m", gguf(script=("It is ", "42")), "--threads", 1, "--data", data)
    done = cli(*asking, "--samples", 4, "--plot", tmp_path / "worth.svg")
    assert "4, by a vote" in done.stdout and "smc solved 2 of 2" in done.stdout
    assert "Independent samples" in (tmp_path / "worth.svg").read_text()
    assert "must be even" in cli(*asking, "--samples", 3).stderr
    assert "--modes exact" in cli(*asking, "--samples", 4, "--modes", "smc").stderr
    in_exact = json.loads(cli(*asking, "--samples", 3, "--modes", "exact", "--timed", 0, "--json").stdout)
    assert (in_exact["modes"], in_exact["smc_against_exact"]) == ({"exact": {"correct": 3, "total": 3}}, None)
