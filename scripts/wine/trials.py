"""What scripts/test-wine runs. Builds and models are kept in build/wine, so a second run is quicker."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import anthropic
import ollama
import openai
import pexpect
import windows
from trying import expect, try_named
from windows import PROGRAM, PYTHON, named

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0"
TIMED_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0"
QUESTION = "What is the capital of France?"
GREEDY = ("-m", MODEL, "--draft", "none", "--temperature", "0")
PROMPTS = windows.ROOT / "edge_smcsd/evaluate/prompts.jsonl"  # bench's own
LEAST_SHARE = 0.9  # of Linux's speed
# What a llama.cpp that MSVC built does not export, by its library.
NOT_FROM_MSVC = {
    "ggml-cpu-*.dll": (b"ggml_barrier\0", b"_Z39ggml_backend_cpu_get_extra_buffer_typesv\0"),
    "libllama.dll": (b"edge_smcsd_memory_breakdown\0", b"_Z26llama_get_memory_breakdownPK13llama_context\0"),
}


def output(*command: str | Path, text: str = "") -> str:
    done = windows.run(*command, text=text)
    expect(done.returncode == 0, f"{command} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def answers(kernels: str) -> str:
    """Through cmd. Gives doctor's report."""
    reply = output("cmd", "/c", r"scripts\run", "run", *GREEDY, "--max-tokens", "10", QUESTION)
    expect("Paris" in reply, f"the reply is wrong:\n{reply}")
    report = output("cmd", "/c", r"scripts\run", "doctor")
    expect(re.search(rf"^Kernels +{kernels}", report, re.M), f"the kernels are not {kernels}:\n{report}")
    return report


def reply() -> None:
    """The model is downloaded and converted there too."""
    answers("few-row")
    results = output(PROGRAM, "batch", "-", *GREEDY, "--max-tokens", "10", text=json.dumps(QUESTION))
    expect("Paris" in json.loads(results)["text"], results)


def as_if_by_msvc() -> None:
    """Our build, with those names spoilt. A last letter keeps the table of exports in order."""
    folder = PYTHON.parents[1] / "Lib/site-packages/llama_cpp/lib"
    originals = {}
    try:
        for pattern, names in NOT_FROM_MSVC.items():
            for library in folder.glob(pattern):
                content = originals[library] = library.read_bytes()
                for name in names:
                    expect(name in content, f"{library.name} lacks {name!r} already")
                    content = content.replace(name, name[:-2] + b"_\0")
                library.write_bytes(content)
        report = answers("llama.cpp's .*MSVC")
        expect("To mend it:\n  scripts\\run" in report, report)
    finally:
        for library, content in originals.items():
            library.write_bytes(content)


@contextmanager
def in_a_console(*arguments: str) -> Iterator[pexpect.spawn]:
    """Wine makes a Windows console of the terminal."""
    words = [named(PROGRAM), *arguments]
    options = {"encoding": "utf-8", "timeout": 300, "dimensions": (50, 120)}
    with pexpect.spawn("wine", words, env=windows.environment() | {"TERM": "xterm"}, **options) as child:
        yield child


def chat() -> None:
    """Ctrl-C stops a reply and not the chat, and what was typed is kept."""
    with in_a_console("chat", *GREEDY) as child:
        child.expect(">>>")
        child.send(f"Café? {QUESTION}\r")
        child.expect("Paris")
        child.expect("tokens/s")
        child.expect(">>>")
        child.send("/set regex (la ){3000}\r")  # so that the next reply lasts
        child.expect(">>>")
        child.send("Tell me about Paris.\r")
        child.expect(r"la\s+la\s+la")
        child.sendintr()
        child.expect("(?i)stopped")
        child.expect(">>>")
        child.send("/bye\r")
        child.expect(pexpect.EOF)
        expect(child.wait() == 0, "the chat did not end well")
    asked = [message["content"] for message in json.loads(output(PROGRAM, "history", "export"))["messages"][::2]]
    expect(asked == [f"Café? {QUESTION}", "Tell me about Paris."], f"the conversation holds {asked}")


def server() -> None:
    """The official SDKs talk to it, and Ctrl-C ends it."""
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "messages": messages, "max_tokens": 10}
    with in_a_console("serve", "--port", "0", *GREEDY) as child:
        child.expect(r"(http://127\.0\.0\.1:\d+)\D")
        url = child.match[1]
        chunks = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(**request, stream=True)
        texts = {
            "openai": "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices),
            "anthropic": anthropic.Anthropic(base_url=url, api_key="none").messages.create(**request).content[0].text,
            "ollama": ollama.Client(url).chat(MODEL, messages, options={"num_predict": 10}).message.content,
        }
        expect(all("Paris" in text for text in texts.values()), f"the replies are {texts}")
        child.sendintr()
        child.expect(pexpect.EOF)
        expect(child.wait() == 0 and "Traceback" not in child.before, f"the server did not end well:\n{child.before}")


def speed() -> None:
    """The same files, loaded on both systems at once, which take turns."""
    home = windows.FOLDER / "home"
    on_linux = os.environ | {"EDGE_SMCSD_HOME": str(home)}
    pulling = [sys.executable, "-m", "edge_smcsd", "pull"]
    for model in (TIMED_MODEL, MODEL):
        subprocess.run([*pulling, model], env=on_linux, check=True, capture_output=True)
    script = Path(__file__).with_name("decoding.py")
    commands = {
        "Linux": ([sys.executable, script], on_linux),
        "Wine": (["wine", named(PYTHON), named(script)], windows.environment()),
    }
    racers = {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for name, (command, env) in commands.items():  # one after the other, since each measures itself as it loads
        racer = racers[name] = subprocess.Popen([*command, TIMED_MODEL, MODEL], env=env, **pipes)
        print(f"{name}: {racer.stdout.readline().strip() or sys.exit(racer.stderr.read())}")

    def timed(name: str, mode: str, prompt: str) -> float:
        print(json.dumps({"mode": mode, "prompt": prompt}), file=racers[name].stdin, flush=True)
        return float(racers[name].stdout.readline())

    prompts = [QUESTION, *(json.loads(line)["prompt"] for line in PROMPTS.read_text("utf-8").splitlines())]
    shares = {}
    for mode in ("exact", "plain"):  # in this order, since speculation would guess a reply that it has seen
        orders = [sorted(racers, reverse=turn % 2 == 1) for turn in range(len(prompts))]
        turns = [{name: timed(name, mode, prompt) for name in order} for order, prompt in zip(orders, prompts)]
        del turns[0]  # it warmed them up
        ratios = [turn["Wine"] / turn["Linux"] for turn in turns]
        shares[mode] = statistics.mean(ratios)
        error = statistics.stdev(ratios) / math.sqrt(len(turns))
        linux = statistics.mean(turn["Linux"] for turn in turns)
        print(f"{mode}: {shares[mode]:.3f} ± {error:.3f} of Linux's {linux:.1f} tokens/s")
    for racer in racers.values():
        racer.communicate()
    expect(min(shares.values()) >= LEAST_SHARE, "decoding is over a tenth slower than on Linux")


def suite() -> None:
    """It takes long, so its lines are shown as they come."""
    command = ["wine", "cmd", "/c", r"scripts\test", "-q", "-n", "2", "--dist", "loadfile", "--tb=short"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=windows.CLONE, env=windows.environment(), **pipes) as tests:
        for line in tests.stdout:
            print(line.decode(errors="replace").rstrip(), flush=True)
    expect(tests.returncode == 0, "some tests failed")


TRIALS: dict[str, Callable[[], None]] = {
    "reply": reply,
    "msvc": as_if_by_msvc,
    "chat": chat,
    "server": server,
    "speed": speed,
    "suite": suite,
}

if __name__ == "__main__":
    try_named("scripts/test-wine", TRIALS, prepare=windows.prepare)
