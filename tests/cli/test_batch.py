"""`batch`: its three kinds of input, its results, and running it again."""

import json
from pathlib import Path

import openai
import pytest
from assistant import CITY, TOOLS
from conftest import cli, user
from serving import serving

from edge_smcsd import InputError
from edge_smcsd.cli.batches import records
from edge_smcsd.cli.batches.job import Answer
from edge_smcsd.cli.batches.lines import Jobs
from edge_smcsd.cli.batches.results import results_file


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def results_in(text):
    return [json.loads(line) for line in text.splitlines()]


def jobs_of(rows, **shared):
    return Jobs({"system": None, "schema": None, **shared}, None, None, None, False).of_lines(lines_of(rows), "in")


def test_it_keeps_its_order_and_does_only_what_is_left(gguf, tmp_path):
    rows = [{"prompt": f"Question {i}", "max_tokens": 30 - i} for i in range(20)]
    rows += ["bare", {"id": "long", "prompt": "x" * 600}, {"messages": user("x"), "schema": {"const": 7}}]
    (prompts := tmp_path / "in.jsonl").write_text(
        "\r\n".join(map(json.dumps, rows)) + "\r\n\r\n", "utf-8-sig", newline=""
    )
    words = ("batch", prompts, "-o", out := tmp_path / "out.jsonl", "-m", gguf(), "--temperature", 0, "--max-tokens", 5)
    assert "1 of 23 prompts were refused" in cli(*words, "--ctx", 512).stderr
    lines = out.read_text().splitlines(keepends=True)
    assert "maximum context length is 512" in lines[21]
    out.write_text("".join(lines[:22]) + lines[22][:40])
    rows[3]["prompt"] = "Corrected"
    prompts.write_text(lines_of(rows))
    assert cli(*words).returncode == 0
    again = out.read_text().splitlines(keepends=True)
    assert [i for i in range(23) if again[i] != lines[i]] == [3, 21, 22]  # the others' timings are the same
    results = results_in(out.read_text())
    assert [result["id"] for result in results] == [*range(1, 22), "long", 23]
    assert [len(result["tokens"]) for result in results[:21]] == [*range(30, 10, -1), 5]
    assert results[22]["parsed"] == 7 and (tmp_path / "out.jsonl.old").read_text() == lines[3]
    assert cli("batch", prompts, "-o", prompts).returncode == 2 and prompts.read_text() == lines_of(rows)


def test_a_server_gives_the_same_results_and_is_waited_for(gguf, tmp_path):
    turns = [{"role": role, "content": "word " * 20} for role in ("user", "assistant") * 4]
    rows = [
        {"messages": [*turns, *user("Hi")], "tools": TOOLS},
        {"prompt": "x" * 970, "max_tokens": 99, "system": ""},
        {"prompt": "x", "logit_bias": {"72": 100}, "max_completion_tokens": 3, "logprobs": 1},
        {"messages": [{"role": "system", "content": "Own"}, *user("x"), {"role": "assistant", "content": "y"}]},
        {"prompt": "x", "tools": TOOLS, "tool_choice": {"function": {"name": "time"}}, "max_tokens": 200},
        {"prompt": "x", "response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}, "max_tokens": 99},
        {"prompt": "x", "messages": 3},
        {"prompt": "x", "grammar": "root ::= x"},
        *(f"Question {i}" for i in range(12)),
    ]
    options = ("--temperature", 0, "--max-tokens", 4, "--mode", "plain", "--no-cache", "-s", "Be brief.", "--ctx", 1000)
    with serving(tmp_path, "-m", path := gguf(), "--queue", 1, "--parallel", 1) as server:
        here, there = (
            results_in(cli("batch", "-m", path, *where, *options, "-", stdin=lines_of(rows)).stdout)
            for where in (["--parallel", 1, "--threads", 1], ["--server", server.url])
        )
        assert server.metric('refusals_total{status="503"}')
    for result in here + there:
        result["stats"] = result.get("stats", {}).get("prompt_tokens")
        result["tool_calls"] = [call["function"] for call in result.get("tool_calls", ())]
    assert here == there and len(here) == 20
    assert [number for number, result in enumerate(here) if "error" in result] == [0, 6, 7]
    assert len(here[1]["tokens"]) == 1000 - here[1]["stats"] < 99
    assert (here[2]["text"], len(here[2]["logprobs"])) == ("AAA", 3)
    assert here[4]["tool_calls"] == [{"name": "time", "arguments": "{}"}] and here[5]["parsed"]["city"]


def test_openais_lines_get_openais_results(gguf):
    bodies = {
        "/v1/chat/completions": {"messages": user("x"), "response_format": {"type": "json_object"}},
        "/v1/completions": {"prompt": "x"},
        "/v1/responses": {"input": "x", "text": {"format": {"type": "json_object"}}},
        "/v1/embeddings": {"input": "x"},
    }
    rows = [
        {"custom_id": url, "method": "POST", "url": url, "body": {"model": "gpt", **one}} for url, one in bodies.items()
    ]
    done = cli("batch", "-m", gguf(script=('{"a": 1}',)), "-", stdin=lines_of(rows))
    chat, completion, response, embedding = results = results_in(done.stdout)
    assert [result["custom_id"] for result in results] == list(bodies) and "names another model" in done.stderr
    openai.types.chat.ChatCompletion.model_validate(chat["response"]["body"])
    assert (
        chat["parsed"] == response["parsed"] == {"a": 1} and "parsed" not in completion and "stats" not in done.stdout
    )
    assert (chat["error"], embedding["response"]["status_code"], done.returncode) == (None, 400, 1)


def test_records_fill_a_template(gguf, tmp_path):
    (table := tmp_path / "towns.csv").write_text('town;note\r\nÅs;"a; b"\r\n', "utf-8-sig")
    words = ("batch", table, "-m", gguf(script=('{"a": 1}',)), "--template", "Of {town}", "--format", "json")
    (brief,), (full,) = (results_in(cli(*words, *more).stdout) for more in ((), ("--stats",)))
    assert brief.items() >= {"id": 1, "record": {"town": "Ås", "note": "a; b"}, "parsed": {"a": 1}}.items()
    assert full.keys() - brief.keys() == {"tokens", "stats"}


def filled(template, text, name="in.csv"):
    return [records.filled(template, record, Path(name)) for record in records.read_records(text, Path(name))]


def test_a_template_takes_fields_and_leaves_other_braces():
    assert filled('{a}, {{ b c }}: {"a": 1} {}', 'a, b c,\n"x\ny",{a},\n\n,,\n') == ['x\ny, {a}: {"a": 1} {}']
    assert filled("{a.b} {n}", '{"a": {"b": "é"}, "n": [1]}', "-") == ["é [1]"]
    assert filled("{b}", "A\tB\n1,5\t2\n", "in.tsv") == ["2"]


@pytest.mark.parametrize(
    ("template", "text", "cause"),
    [
        ("{txet}", "text\nx", "line 2, has no field 'txet'; it has text"),
        ("missing.txt", "text\nx", "is no file, or names no field"),
        ("{a}", "a,b\n1,2,3", "line 2, has 3 fields"),
        ("{a}", "a,a\n1,2", "two columns called 'a'"),
        ("{a}", 'a\n"open\nb', "not valid CSV"),
    ],
)
def test_a_fault_in_the_records_is_named(template, text, cause):
    with pytest.raises(InputError, match=cause):
        filled(template, text)


def test_an_unknown_name_is_refused_if_it_is_a_mistyped_setting_and_else_reported():
    with pytest.raises(InputError, match=r"line 2, has 'temprature'.*did you mean temperature"):
        jobs_of(["a", {"prompt": "x", "temprature": 0}])
    with pytest.raises(InputError, match="line 1, needs"):
        jobs_of([{"text": 1}])
    maker = Jobs({}, None, None, None, False)
    (job,) = maker.of_lines('{"prompt": "x", "category": "y"}', "in")
    assert "category" not in job.body and "'category'" in maker.passed_over["category"]


def answer_all(path, jobs, text):
    """Gives the ids that had to be done."""
    choice = {"message": {"content": text}, "logprobs": None, "finish_reason": "stop", "tokens": []}
    with results_file(path, jobs) as results:
        missing = results.missing
        for job in missing:
            results.add(job, job.result(Answer(200, {"choices": [choice], "stats": {}})))
    return [job.id for job in missing]


def test_answers_follow_their_lines_and_none_is_lost(tmp_path):
    out = tmp_path / "out.jsonl"
    assert answer_all(out, jobs_of("abb"), "first") == [1, 2, 3]
    assert answer_all(out, jobs_of("cabbb"), "second") == [1, 5]
    before = out.read_text()
    texts = [result["text"] for result in results_in(before)]
    assert texts == ["second", "first", "first", "first", "second"]
    assert len(answer_all(out, jobs_of("cabbb", top_k=2), "third")) == 5
    assert answer_all(out, jobs_of("cabbb"), "fourth") == [] and out.read_text() == before
    with pytest.raises(InputError, match="other prompts"):
        answer_all(out, jobs_of([{"id": "z", "prompt": "z"}]), "fifth")
    with results_file(out, jobs_of("z")), pytest.raises(InputError, match="another batch"):
        answer_all(out, jobs_of("z"), "sixth")
    assert out.read_text() == before and not list(tmp_path.glob(".*"))
