"""`doctor --check`: it passes a sound device, and fails each kind of unsound one."""

import json

import pytest
from click.testing import CliRunner
from conftest import cli

from edge_smcsd import EdgeError
from edge_smcsd.cli.main import commands
from edge_smcsd.evaluate import device
from edge_smcsd.evaluate.simulation.devices import device_named
from edge_smcsd.llama.kernels import verdicts
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.models import fit


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(device, "RACE_SECONDS", 0)
    monkeypatch.setattr(device, "REPLY_SECONDS", 0)
    monkeypatch.setattr("edge_smcsd.api.profiles.SECONDS", (0, 0))
    monkeypatch.setattr(fit, "HOST_OVERHEAD", 4 << 30)  # this process holds other tests' memory too
    monkeypatch.setattr("edge_smcsd.machine.available_memory", lambda: 1 << 40)
    return lambda *arguments: CliRunner().invoke(
        commands, ["doctor", "--check", "--threads", "1", *map(str, arguments)]
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_sound_device_passes_and_its_report_names_no_file(check, gguf, architecture, tmp_path):
    target = gguf(architecture=architecture)
    done = check("-m", target, "--draft", gguf(seed=1), "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["passed"], list(report["checks"])) == (0, True, ["logits", "forks", "memory"])
    assert {"plain", "exact/1", "smc/4", "paper/16"} <= {
        name for name, row in report["speeds"].items() if row["tokens"]
    }
    assert len(report["costs"]["target"]["seconds"]) > 8
    assert target.stem not in done.stdout and '"/' not in done.stdout and " /" not in done.stdout
    (tmp_path / "report.json").write_text(done.stdout)
    simulated = device_named(str(tmp_path / "report.json"))
    assert simulated.target.rebuild == report["costs"]["target"]["rebuild"]
    assert simulated.vocabulary_size == report["models"][0]["vocabulary"] and len(simulated.assumed) == 1


@pytest.mark.parametrize("fault", ["logits", "forks", "memory", "set-up"])
def test_each_fault_is_found(check, gguf, monkeypatch, fault):
    run = LlamaModel.run
    broken = {
        "logits": (
            LlamaModel,
            "run",
            lambda model, *given: run(model, *given) * (1 if model.placement.mapped else 0.5),
        ),
        "forks": (LlamaModel, "run", lambda model, rows, *_: run(model, rows)[:: -1 if rows[0].sequences[1:] else 1]),
        "memory": (fit, "HOST_OVERHEAD", -(1 << 30)),
        "set-up": (verdicts, "of_llama_cpp", lambda: verdicts.Verdict(problem="crashed")),
    }
    monkeypatch.setattr(*broken[fault])
    done = check("-m", gguf(), "--draft", "none")
    assert isinstance(done.exception, EdgeError) and f"failed the check of {fault};" in str(done.exception)
    assert done.stdout.count("FAILED") == 1


def test_a_models_options_need_the_check():
    assert "only with --check" in cli("doctor", "--json").stderr
