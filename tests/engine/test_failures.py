"""When something inside the engine goes wrong, every caller hears of it and nobody waits for ever."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import tiny

from edge_smcsd import ModelError
from edge_smcsd.caches.pool import SlotPool
from edge_smcsd.engine.scheduler import Scheduler
from edge_smcsd.engine.thread import engine
from edge_smcsd.llama import child, runtime
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.model import LlamaModel
from edge_smcsd.llama.vetting import trial
from edge_smcsd.planning import measure
from edge_smcsd.text.constraints.grammar import Grammars
from edge_smcsd.text.stream import Decoder

pytestmark = pytest.mark.timeout(120)
ENDLESS = {"logit_bias": {tiny.token_of("a"): 100}, "mode": "plain"}


def broken(*_):
    raise RuntimeError("broken")


@pytest.mark.parametrize(
    "faults",
    [
        [(LlamaModel, "run")],
        [(Scheduler, "step")],
        [(Scheduler, "step"), (LlamaModel, "trim")],
        [(Scheduler, "step"), (SlotPool, "release"), (Decoder, "flush")],
        [(Decoder, "push")],
    ],
    ids=["a batch", "a step", "and its clean-up", "and its last text", "the text"],
)
def test_every_waiter_gets_an_error_and_the_next_call_works(gguf, load, faults):
    llm = load(gguf(context=8192), "none", parallel=2, **ENDLESS)
    replies = [llm.complete("x") for _ in range(3)]  # the last waits its turn
    next(iter(replies[1]))
    with pytest.MonkeyPatch.context() as patch:
        engine.call(lambda: [patch.setattr(owner, name, broken) for owner, name in faults])
        for reply in replies:
            with pytest.raises(ModelError, match="broken"):
                reply.text  # noqa: B018
    assert llm.complete("x", max_tokens=2).text == "aa"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_after_a_fork_calls_fail_at_once_and_the_parent_goes_on(gguf):
    code = f"""
import os, edge_smcsd
llm = edge_smcsd.load({str(gguf(context=8192))!r}, "none", threads=1, **{ENDLESS})
running = llm.complete("x")
if not os.fork():
    for call in (lambda: llm.complete("x"), lambda: running.text, running.read, lambda: edge_smcsd.load(llm.info.target)):
        try:
            call()
        except edge_smcsd.ModelError as error:
            print("forked" in str(error), flush=True)
    llm.close()
    raise SystemExit
print(os.wait()[1], llm.complete("x", max_tokens=2).text)"""
    child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        assert child.communicate(timeout=100)[0].split() == [*["True"] * 4, "0", "aa"]
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        raise


@pytest.mark.parametrize("freed", [False, True], ids=["before the model is freed", "after"])
def test_an_exit_handler_is_refused_and_waits_for_nothing(gguf, freed):
    # Handlers run last to first, and weakref registers its own with the first finalizer.
    code = f"""
import atexit, weakref
{"" if freed else "weakref.finalize(atexit, int)"}
@atexit.register
def late():
    print(running.finish_reason)
    try:
        llm.chat("x").text
    except edge_smcsd.ModelError as error:
        print(error)
import edge_smcsd
llm = edge_smcsd.load({str(gguf(context=8192))!r}, "none", threads=1, **{ENDLESS})
running = llm.complete("x")"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    ending, refusal = done.stdout.splitlines()
    assert (done.returncode, ending) == (0, "cancelled")
    assert "Python is exiting" in refusal


def test_a_slow_schema_holds_up_no_other_request_and_keeps_its_model_alive(gguf, load, monkeypatch):
    llm = load(gguf(), "none", **ENDLESS)
    compiling = threading.Event()
    go_on = threading.Event()
    compile_grammar = Grammars.compile

    def slowly(*given):
        compiling.set()
        assert go_on.wait(20)
        return compile_grammar(*given)

    monkeypatch.setattr(Grammars, "compile", slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm.chat, "x", schema={"type": "string"})
        compiling.wait()
        assert llm.chat("x", max_tokens=2).text == "aa"
        llm.close()
        go_on.set()
        assert slow.result().finish_reason == "cancelled"
    with pytest.raises(ModelError, match="closed"):
        llm.chat("x")


def test_surprise_is_never_a_partial_figure(gguf, load, monkeypatch):
    llm, run = load(gguf(), "none", **ENDLESS), LlamaModel.run
    long, scored = llm.complete("x", max_tokens=500), llm.complete("x", max_tokens=2, logprobs=0)
    assert (llm.surprise(long).tokens, llm.surprise(scored).tokens) == (500, 2)
    reading, closing = threading.Event(), threading.Event()
    monkeypatch.setattr(LlamaModel, "run", lambda *given: reading.set() or (closing.wait() and run(*given)))
    post = engine.post
    with ThreadPoolExecutor(1) as pool:
        interrupted = pool.submit(llm.surprise, long)
        reading.wait()
        monkeypatch.setattr(engine, "post", lambda task: (post(task), closing.set())[0])
        llm.close()
    for late in (interrupted.result, lambda: llm.surprise(long), lambda: llm.surprise(scored)):
        with pytest.raises(ModelError, match="closed"):
            late()


def test_a_file_is_not_recorded_as_vetted_if_the_child_fails(gguf, monkeypatch):
    path, failed = gguf(seed=8), subprocess.CompletedProcess([], 1, b"", b"MemoryError\n")
    monkeypatch.setattr(child, "run_module", lambda *_, timeout: failed)
    for _ in range(2):
        with pytest.raises(ModelError, match=r"status 1 \(MemoryError\)"):
            trial.vet(path)


def test_each_thread_gets_its_own_error_from_llama_cpp(gguf, tmp_path, monkeypatch):
    whole = gguf().read_bytes()
    files = {"old.gguf": whole[:4] + bytes([1, 0, 0, 0]) + whole[8:], "stub.gguf": whole[:200]}

    def cause(name):
        (tmp_path / name).write_bytes(files[name])
        with pytest.raises(ModelError) as caught:
            read_header(tmp_path / name)
        return str(caught.value).partition("cannot read: ")[2]

    causes = list(map(cause, files))
    both_failed, first_error = threading.Barrier(2), runtime.first_error
    monkeypatch.setattr(runtime, "first_error", lambda: (both_failed.wait(), first_error())[1])
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(cause, files)) == causes and len(set(causes)) == 2


def test_streams_go_on_while_another_model_is_measured(gguf, load, monkeypatch):
    llm, second = load(gguf(context=8192), "none", **ENDLESS), gguf(seed=9)
    trial.vet(second)
    progress, replies, seconds = [], [], measure._seconds

    def timed(*given):
        replies.extend([] if replies else [llm.complete("x")])
        progress.append(len(replies[0]._channel.chunks))
        return seconds(*given)

    monkeypatch.setattr(measure, "_seconds", timed)
    load(second, "none")
    # A turn has at most two batches.
    assert all(later > earlier for earlier, later in pairwise(progress[2:20:2])) and len(progress) > 20
