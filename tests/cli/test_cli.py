"""The commands, as child processes."""

import json
import re
import subprocess
import sys

import click
import pytest
import systems
import tiny
from click.testing import CliRunner
from conftest import COMMAND, cli

from edge_smcsd.cli.main import commands

RAIN = ("Rain ", "\x1b[31mfalls", ".\x07")


def test_help_loads_neither_llama_cpp_nor_numba():
    code = f"""
import sys
from edge_smcsd.cli.main import commands
for name in {list(commands.commands)}:
    commands([name, "--help"], standalone_mode=False)
print("loaded:", sorted({{"llama_cpp", "numba", "numpy", "fastapi", "pydantic"}} & sys.modules.keys()))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("loaded: []\n")


def test_run_prints_one_json_object_and_adds_piped_input(gguf):
    options = [
        "run",
        "-m",
        gguf(),
        "--draft",
        gguf(seed=1),
        "--json",
        "--max-tokens",
        5,
        "--seed",
        0,
        "--particles",
        2,
        "abc",
    ]
    alone, piped = (json.loads(cli(*options, stdin=text).stdout) for text in ("", "12345\n"))
    assert (len(alone["tokens"]), alone["finish_reason"], alone["stats"]["particles"]) == (5, "length", 2)
    assert piped["stats"]["prompt_tokens"] == alone["stats"]["prompt_tokens"] + len("12345\n\n")
    promised = "mode cached_tokens completion_tokens rounds target_rows resamples prefill_seconds decode_seconds tokens_per_second kl_per_token"
    assert alone["stats"].keys() >= set(promised.split())


@pytest.mark.parametrize("command", ["chat", "run"])
def test_redirected_output_is_the_reply_alone(gguf, command):
    done = cli(command, "-m", gguf(script=RAIN), stdin="Describe rain.\n")
    assert (done.returncode, done.stdout) == (0, "Rain \ufffd[31mfalls.\ufffd\n")
    assert "\x1b" not in done.stderr and "llama_" not in done.stderr


def test_verbose_shows_llama_cpps_log_and_schema_takes_a_file(gguf, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["sí"]}', "utf-16")
    done = cli("run", "-m", gguf(), "--verbose", "--schema", tmp_path / "schema.json", "x")
    assert "llama_context" in done.stderr and json.loads(done.stdout) == "sí"


def test_a_closed_pipe_ends_quietly(gguf):
    child = subprocess.Popen(
        [*COMMAND, "run", "-m", gguf(), "--draft", "none", "x"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    child.stdout.close()
    with child.stderr:
        assert not re.search(b"Error|edge-smcsd:", child.stderr.read())
    assert child.wait() in (0, 1)


@pytest.fixture
def damaged(gguf, tmp_path):
    whole = gguf().read_bytes()
    (tmp_path / "half.gguf").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "stub.gguf").write_bytes(whole[:200])
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html>")
    (tmp_path / "m-00001-of-00002.gguf").write_bytes(whole)
    (tmp_path / "foreign.gguf").write_bytes(whole.replace(b"llama", b"alpac"))
    tiny.write(tmp_path / "fatal.gguf", keys={"expert_used_count": 5})
    tiny.write(tmp_path / "swapped.gguf", swap=True)
    systems.link(tmp_path / "good.gguf", gguf())
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-m half.gguf", "half.gguf is truncated"),
        ("-m stub.gguf", "stub.gguf is truncated"),
        ("-m page.gguf", "page.gguf is not a GGUF"),
        ("-m m-00001-of-00002.gguf", "m-00002-of-00002.gguf is missing"),
        ("-m foreign.gguf", "alpac"),
        ("-m fatal.gguf", "fatal.gguf"),
        ("-m absent.gguf", "no file absent.gguf"),
        ("-m smolm2", "did you mean smollm2"),
        ("-m good.gguf --draft swapped.gguf", "token 77"),
        ("--particles 0", "particles must"),
        ("--particles 5000", "particles must"),
        ("--temperature nan", "temperature must"),
        ("--guard 0.5", "guard must"),
        ("--threads 0", "threads must"),
        ("-m good.gguf --rpc nonsense", "HOST:PORT"),
        ("-m good.gguf --draft none --ctx 16", "maximum context length is 16"),
        ("-m good.gguf --schema {oops", "not valid JSON"),
        ('-m good.gguf --schema {"type":"null",}', "comma"),
    ],
)
def test_bad_input_gets_a_short_message_and_an_ordinary_exit(damaged, arguments, cause):
    done = cli("run", *arguments.split(), "Hello there", cwd=damaged)
    assert done.returncode in (1, 2) and not done.stdout
    assert cause in done.stderr.splitlines()[-1]
    assert len(done.stderr.splitlines()) <= 4 and "Traceback" not in done.stderr


def test_tune_shows_tables_and_compares_drafts(tmp_path):
    target = tiny.write(tmp_path / "large.gguf", layers=8)
    tiny.write(tmp_path / "small.gguf", layers=1)
    shown = cli("tune", "-m", target, "--drafts").stdout
    assert all(
        word in shown for word in ("target", "draft", "a new graph", "Our own code", "Particles", "small", "none")
    )
    assert shown.count("its bound") == (2 if "few-row" in shown else 0)


def test_bench_reports_speed_and_error_and_draws_them(gguf, tmp_path):
    options = ["bench", "-m", gguf(), "--draft", gguf(seed=1), "--limit", 3, "--max-tokens", 40, "--threads", 1]
    report = json.loads(
        cli(*options, "--modes", "plain,smc@0.1/4:off,paper", "--json", "--plot", tmp_path / "plot.png").stdout
    )
    plain, smc, paper = report["modes"].values()
    assert smc["particles"] == 4
    assert (plain["ratio"], plain["rows_per_round"], plain["kl_per_token"]) == (1, 1, 0)
    assert paper["excess_surprise"] > 1 > abs(plain["excess_surprise"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "Excess surprise" in cli(*options).stdout
    crowds = json.loads(cli(*options, "--clients", 4, "--json").stdout)["clients"]
    assert list(crowds) == ["1", "2", "4"] and crowds["4"]["smc"]["first_token_p95"] > 0


def test_bench_sweeps_the_context(gguf, tmp_path):
    options = ["bench", "-m", gguf(), "--draft", gguf(seed=1), "--limit", 2, "--max-tokens", 20, "--threads", 1]
    report = json.loads(cli(*options, "--contexts", "700, 400", "--json", "--plot", tmp_path / "plot.svg").stdout)
    assert list(report["contexts"]) == ["400", "700"]
    assert all(row["prompt_tokens_per_second"] > 0 for row in report["contexts"]["700"]["modes"].values())
    assert "Tokens of context" in (tmp_path / "plot.svg").read_text()
    shown = cli(*options, "--contexts", 300, "--clients", 3).stdout
    assert "At 300 tokens of context" in shown and "Tokens/s in all" in shown
    for contexts, cause in [("400,1020", "do not fit in 1024"), ("4k", "'4k' is not a valid integer"), ("0", "range")]:
        done = cli(*options, "--contexts", contexts)
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("module", "command"), [("matplotlib", "bench --plot x.png"), ("langdetect", "eval ifeval")])
def test_a_missing_extra_is_named_before_any_work(module, command):
    code = f"import sys; sys.modules[{module!r}] = None; from edge_smcsd.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *command.split()], capture_output=True, text=True)
    assert done.returncode == 1 and re.fullmatch(rf".* needs {module}; .*\[evaluate\].*\n", done.stderr)


def test_doctor_reports_the_device():
    shown = cli("doctor").stdout
    assert all(word in shown for word in ("Backends", "CPU", "Kernels", "Threads", "Memory", "smollm2-small"))


@pytest.mark.parametrize("name", commands.commands)
def test_help_lists_each_option_once_with_the_everyday_ones_first(name):
    command = commands.commands[name]
    text = CliRunner().invoke(commands, [name, "--help"]).output
    flags = [option.opts[-1] for option in command.params if isinstance(option, click.Option)]
    listed = [line.split("  ")[1] for line in text.splitlines() if line.startswith("  -")]
    assert all(sum(flag in re.findall(r"[\w-]+", line) for line in listed) == 1 for flag in flags)
    if "--lag" in flags:
        places = [text.index(word) for word in ("--model", "--temperature", "Sampling:", "Speculation:", "--lag")]
        assert places == sorted(places)
