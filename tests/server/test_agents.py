"""Claude Code and Codex edit a file through our server. A scripted model writes the calls, in real templates."""

import os
import subprocess
import threading
from contextlib import contextmanager

import pytest
import tiny
import uvicorn
from serving import until

from edge_smcsd.server import app
from edge_smcsd.server.gate import Access
from edge_smcsd.server.registry import ModelRegistry
from edge_smcsd.server.service import Service
from edge_smcsd.text.tools import formats

CONTEXT = 131072  # a token of this model is a byte
FORMATS = {"Qwen3.5-4B": formats.QWEN, "GLM-4.7-Flash": formats.GLM}
# The prompt ends in a byte that tells the model which step it is at.
CUE = "{{ '\x01\x02\x03\x04'[messages|selectattr('role', 'eq', 'tool')|list|length if tools else 3] }}"


@pytest.fixture(params=FORMATS)
def agent_server(request, templates, tmp_path):
    @contextmanager
    def serve(calls):
        replies = ["Let me see.\n" + FORMATS[request.param].write([{"name": n, "arguments": a}]) for n, a in calls]
        script = [piece for step, reply in enumerate([*replies, "Done."]) for piece in (chr(step + 1), reply)]

        def end_each_reply(tensors):
            tensors["output"][:, 0:99:2] = 0
            tensors["output"][tiny.END_OF_TURN, 0:99:2] = 4
            return tensors

        template = templates[request.param] + CUE
        path = tiny.write(
            tmp_path / "scripted.gguf", script=script, edit=end_each_reply, template=template, context=CONTEXT, layers=1
        )
        registry = ModelRegistry({"model": str(path), "draft": "none", "ctx": CONTEXT, "disk_cache": 0}, {}, None)
        service, steps = Service(registry, {"temperature": 0, "think": False}, 8), []
        service.metrics.count = lambda reason, stats: steps.append(stats)
        bound, _ = app.bind("127.0.0.1", 0)
        server = uvicorn.Server(uvicorn.Config(app.create_app(service, Access()), log_level="warning"))
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{bound.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
            registry.close()
        steps = [stats for stats in steps if stats.prompt_tokens > 10_000]  # not those for a title
        shares = [stats.cached_tokens / stats.prompt_tokens for stats in steps]
        print(steps[0].prompt_tokens, "bytes at first; cached:", *(f"{share:.1%}" for share in shares))
        assert len(steps) == len(calls) + 1 and min(shares[1:]) > 0.9

    return serve


def program(name):
    return os.environ.get(f"EDGE_SMCSD_TEST_{name}") or pytest.skip(f"set EDGE_SMCSD_TEST_{name} to that program")


@pytest.fixture
def note(tmp_path):
    (tmp_path / "project").mkdir()
    (path := tmp_path / "project/note.txt").write_text("The sky is green.\n")
    return path


def run_agent(words, note, **variables):
    env = {"PATH": os.environ["PATH"], "HOME": str(note.parents[1]), **variables}
    done = subprocess.run(words, cwd=note.parent, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "Done." in done.stdout and note.read_text() == "The sky is blue.\n", done.stdout + done.stderr


def test_claude_code(agent_server, note):
    words = [program("CLAUDE"), "-p", "Correct note.txt.", "--permission-mode", "acceptEdits"]
    edit = {"new_string": "blue", "old_string": "green", "file_path": str(note)}
    with agent_server(
        [("Read", {"file_path": str(note)}), ("Edit", edit), ("Read", {"limit": 1, "file_path": str(note)})]
    ) as url:
        tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU")]
        models = dict.fromkeys([*tiers, "ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"], "scripted")
        run_agent(
            words,
            note,
            ANTHROPIC_BASE_URL=url,
            ANTHROPIC_API_KEY="x",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            **models,
        )


def test_codex(agent_server, note):
    words = [program("CODEX"), "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Correct note.txt."]
    patch = "*** Begin Patch\n*** Update File: note.txt\n@@\n-The sky is green.\n+The sky is blue.\n*** End Patch"
    commands = ["cat note.txt", f"apply_patch <<'EOF'\n{patch}\nEOF", "head note.txt"]
    with agent_server([("exec_command", {"cmd": command}) for command in commands]) as url:
        (folder := note.parents[1] / ".codex").mkdir()
        (folder / "config.toml").write_text(f"""
            model = "scripted"
            model_provider = "edge"
            model_context_window = {CONTEXT}
            check_for_update_on_startup = false
            analytics.enabled = false
            features.plugins = false
            [model_providers.edge]
            name = "edge-smcsd"
            base_url = "{url}/v1"
        """)
        run_agent(words, note)
