"""Named set-ups: their file, `create`, and Ollama's Modelfile."""

import json
import random
import shutil

import pytest
import systems
from assistant import prompt_text
from conftest import cli

from edge_smcsd import InputError, ModelError
from edge_smcsd.models import creation, names_file, removal, resolve
from edge_smcsd.models.modelfile import read_modelfile
from edge_smcsd.models.pairs import all_pairs

MODELFILE = '''# A comment
from ./model.gguf
PARAMETER temperature 0.25
parameter\tstop "<|im_end|>"
PARAMETER stop " two"
PARAMETER num_ctx 300
PARAMETER num_predict -1
PARAMETER seed -1
PARAMETER mirostat 2
TEMPLATE """{{ .Prompt }}
SYSTEM not this"""
MESSAGE user Hello
SYSTEM """
Say "hoot"
# twice.
"""
'''


@pytest.fixture
def toml(tmp_path, monkeypatch):
    monkeypatch.setattr(names_file, "path", lambda: tmp_path / "models.toml")
    return names_file.path()


def test_a_name_carries_its_set_up_and_a_callers_values_win(toml, gguf, load):
    model = gguf(script=("one", " two"), template="{{ messages[0].content }} {{ enable_thinking }}<think>")
    shutil.copytree(model.parent, toml.parent / "models")
    toml.write_text(f"""
        [short]
        model = "owl-1.5"
        max-tokens = 1
        [owl-1.5]
        model = 'models/{model.name}'
        system = "Hoot."
        think = false
        ctx = 300
        kv_type = "q8_0"
        logit_bias = {{ "x" = -5 }}
    """)
    llm = load("Short:latest")
    assert (llm.info.name, llm.info.ctx, llm.info.kv_type, llm.chat("x").text) == ("short", 300, "q8_0", "one")
    assert llm.chat("x", max_tokens=9).text == "one two" and prompt_text(llm, "x").startswith("Hoot. False")
    assert prompt_text(llm, "x", system="Caw.", chat_template_kwargs={"enable_thinking": True}).startswith("Caw. True")
    other = load("short", ctx=64, system="Caw.", max_tokens=9)
    assert (other.info.ctx, other.info.system, other.chat("x").text) == (64, "Caw.", "one two")
    yes = load("short", choices=["y"], max_tokens=9)
    assert [yes.chat("x", **form).text.strip() for form in ({}, {"regex": "n"}, {"schema": {"const": 7}})] == [
        "y",
        "n",
        "7",
    ]
    with pytest.raises(InputError, match="short is made from owl"):
        removal.remove("owl-1.5")


def test_create_keeps_comments_and_other_names_and_any_text(toml):
    toml.write_text('# Mine\n[qwen3.5]\nmodel = "smollm2"  # for now\n')
    rng = random.Random(0)
    for _ in range(40):
        text = "".join(rng.choices(['"', '"""', "'", "\\", "\n", "\r", "\0", " ", "\t", "\x7f", "雪", "#"], k=6))
        creation.create("qwen3", {"model": "smollm2", "system": text, "logit_bias": {7: 1, "a b": 2}, "stop": [text]})
        assert all_pairs()["qwen3"].set_up == {"system": text, "logit_bias": {7: 1, "a b": 2}, "stop": [text]}
    assert creation.create("qwen3.5", {"top_k": 3}) == "Changed qwen3.5."
    creation.create("ann/copy:8b", {"model": "qwen3.5", "draft": "none"})
    creation.create("smollm2", {"ctx": 99})
    assert removal.remove("qwen3") and "qwen3" not in all_pairs()
    assert toml.read_text().startswith("# Mine\n") and '[qwen3.5]\nmodel = "smollm2"  # for now\n' in toml.read_text()
    assert removal.remove("qwen3.5") and list(names_file.read()) == ["ann/copy:8b", "smollm2"]
    copy, shipped = all_pairs()["ann/copy:8b"], all_pairs(with_set_ups=False)["smollm2"]
    assert (copy.target, copy.draft, copy.set_up) == (shipped.target, "none", {"ctx": 99, "top_k": 3})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[a]\ntemprature = 1", r"\[a\]: .*did you mean temperature"),
        ("[a]\nmodel = 'smollm2'\ntop_p = 2", "top_p must be"),
        ("[a]\nmodel = 'b'\n[b]\nmodel = 'a'", "no model called 'a'"),
        ("[a]\nmodel = 'lost.gguf'", "no file lost.gguf"),
    ],
)
def test_a_wrong_set_up_is_named_and_harms_no_other(toml, content, cause):
    toml.write_text(content + "\n[sound]\nmodel = 'smollm2'\nseed = 1")
    with pytest.raises((InputError, ModelError), match=cause):
        resolve.pair("a", None, download=False)
    assert all_pairs()["sound"].set_up == {"seed": 1}


@pytest.mark.parametrize("content", ["[a]\nmodel = smollm2", "version = 2\n[a]", "ctx = 9", "[a]\n[A]"])
def test_a_file_that_cannot_be_read_is_left_alone(toml, content, caplog):
    toml.write_text(content)
    with pytest.raises(InputError, match=r"models\.toml"):
        creation.create("b", {})
    assert toml.read_text() == content and "smollm2" in all_pairs()


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_modelfile_is_read_as_ollama_reads_it(tmp_path, encoding, ending):
    (tmp_path / "Modelfile").write_bytes(MODELFILE.replace("\n", ending).encode(encoding))
    values, notices = read_modelfile(tmp_path / "Modelfile")
    assert values == {
        "model": "./model.gguf",
        "system": '\nSay "hoot"\n# twice.\n',
        "temperature": 0.25,
        "stop": ["<|im_end|>", " two"],
        "ctx": 300,
        "max_tokens": 2**31,
    }
    assert [notice.partition(" is not used")[0] for notice in notices] == [
        "TEMPLATE",
        "MESSAGE",
        "The parameter mirostat",
    ]


def test_a_wrong_modelfile_gets_its_line(tmp_path):
    for line in ('SYSTEM """never closed', "PARAMETER top_k many", "SYSTEM", "You are an owl.", "SYSTEM “Hoot”"):
        (tmp_path / "Modelfile").write_text(f"FROM a\n{line}", "utf-8")
        with pytest.raises(InputError, match="line 2"):
            read_modelfile(tmp_path / "Modelfile")


def test_the_commands(tmp_path, gguf):
    systems.link(tmp_path / "model.gguf", gguf(script=("one", " two", " three")))
    (tmp_path / "Modelfile").write_text(MODELFILE)
    made = cli("create", "owl", "-f", tmp_path / "Modelfile", "--temperature", 0, "--threads", 1, "--draft", "none")
    assert made.stdout.startswith("Created owl.") and "mirostat is not used" in made.stderr
    shown = json.loads(cli("show", "owl", "--json").stdout)
    assert (shown["context"], shown["set_up"]["temperature"], shown["files"]) == (
        300,
        0,
        [str(tmp_path / "model.gguf")],
    )
    batch = ("batch", "-m", "owl", "-", "-o", tmp_path / "results.jsonl")
    assert cli(*batch, stdin='"x"').returncode == cli("create", "owl", "--stop", " three").returncode == 0
    assert "have changed" in cli(*batch, stdin='"x"').stderr
    assert json.loads((tmp_path / "results.jsonl").read_text())["text"] == "one two"
    for name, wrong in (("a b", {}), ("x", {"model": "nothing"}), ("x", {"lora": "lost.gguf"}), ("x", {"top_p": 2})):
        with pytest.raises((InputError, ModelError)):
            creation.create(name, wrong)
    assert "files stay" in cli("rm", "owl").stdout and (tmp_path / "model.gguf").exists() and not names_file.read()
