"""Pictures by every way in which text comes: the dialects, the commands and the chat. And how projectors are found."""

import base64
import hashlib
import json
import shutil
from pathlib import PurePath

import pytest
import tiny
from conftest import cli, user
from serving import serving
from systems import HOME
from terminal import Terminal
from tiny_projectors import picture, saved, sound, write_projector, write_seeing

from edge_smcsd.cli.conversations.saved import SavedConversation
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.models import fit, inventory
from edge_smcsd.models.finder import projectors_for
from edge_smcsd.models.layout import wanted_layout
from edge_smcsd.models.projectors import named_projector

ROWS = 16
PNG = saved(picture())
DATA = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{DATA}"
CALL = {"name": "look", "arguments": "{}"}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("seeing"), script=("A ", "blot."))


@pytest.fixture(scope="module")
def server(seeing, gguf, home, tmp_path_factory):
    hearing = write_seeing(tmp_path_factory.mktemp("hearing"), "audio", script=("A ", "tone."))
    (home / "models.txt").write_text(f"sees {seeing} none\nhears {hearing} none\nblind {gguf(script=('No',))} none\n")
    with serving(tmp_path_factory.mktemp("server"), "-m", "sees") as running:
        yield running
    (home / "models.txt").unlink()


def forms(data, url):
    """Each dialect's route and body, for a picture in a question and for one in a tool's result."""
    source = {"type": "base64", "media_type": "image/png", "data": data} if url.startswith("data:") else {"type": "url", "url": url}  # fmt: skip
    chat, responses, messages = ({"type": "image_url", "image_url": {"url": url}}, {"type": "input_image", "image_url": url}, {"type": "image", "source": source})  # fmt: skip
    calling = [*user("Look"), {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]}]
    using = [*user("Look"), {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]}]
    called = [*user("Look"), {"type": "function_call", "call_id": "1", **CALL}]
    return [
        ("/v1/chat/completions", {"messages": user([chat])}),
        ("/v1/responses", {"input": user([responses])}),
        ("/v1/messages", {"messages": user([messages])}),
        ("/api/chat", {"messages": [{"role": "user", "content": "?", "images": [data]}]}),
        ("/api/generate", {"prompt": "?", "images": [data]}),
        ("/v1/chat/completions", {"messages": [*calling, {"role": "tool", "tool_call_id": "1", "content": [chat]}]}),
        ("/api/chat", {"messages": [*calling, {"role": "tool", "content": "", "images": [data]}]}),
        ("/v1/responses", {"input": [*called, {"type": "function_call_output", "call_id": "1", "output": [responses]}]}),
        ("/v1/messages", {"messages": [*using, *user([{"type": "tool_result", "tool_use_id": "1", "content": [messages]}])]}),
    ]  # fmt: skip


def test_each_dialect_takes_its_own_form_and_only_inline(server, tmp_path):
    def answers(data, url, model):
        bodies = forms(data, url)
        return [server.http.post(route, json=body | {"model": model, "stream": False}) for route, body in bodies]

    assert [answer.json()["stats"]["media_tokens"] for answer in answers(DATA, URL, "sees")] == [ROWS] * 9
    (path := tmp_path / "a.png").write_bytes(PNG)
    for refused, cause in [
        (answers(DATA, URL, "blind"), "blind cannot see pictures"),
        (answers(str(path), path.as_uri(), "sees"), "no address is ever fetched"),
        (answers(f"{server.url}/health", f"{server.url}/health", "sees"), "no path is opened"),
    ]:
        assert all(answer.status_code == 400 and cause in answer.text for answer in refused[:7])
        assert [answer.json()["stats"]["media_tokens"] for answer in refused[7:]] == [0, 0]  # an agent goes on
    assert all(one.status_code == 400 and "damaged" in one.text for one in answers(DATA[:200], URL[:222], "sees"))


def test_the_sdks_send_pictures_and_sounds(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    assert server.ollama.chat("sees", [{"role": "user", "content": "?", "images": [path]}]).message.content == "A blot."
    heard = {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound()).decode(), "format": "wav"}}
    assert server.openai.chat.completions.create(model="hears", messages=user([heard])).stats["media_tokens"] == 375
    assert server.openai.responses.create(model="hears", input=user([heard])).output_text == "A tone."
    counted = server.anthropic.messages.count_tokens(model="sees", **forms(DATA, URL)[2][1])
    assert counted.input_tokens > ROWS + 40
    assert "vision" in server.ollama.show("sees").capabilities and "audio" in server.ollama.show("hears").capabilities
    assert {one.id: one.architecture["input_modalities"] for one in server.openai.models.list() if one.id.isalpha()} == {
        "sees": ["text", "image"], "hears": ["text", "audio"], "blind": ["text"],
    }  # fmt: skip


def test_a_large_picture_fits_a_body_and_old_ones_give_way(server):
    large = base64.b64encode(saved(picture(size=(1900, 1900)), "BMP")).decode()
    assert server.http.post("/api/generate", json={"prompt": "?", "images": [large], "stream": False}).json()["done"]
    assert server.http.post("/api/chat", content='{"messages": [' + "0," * 5_000_000 + "0]}").status_code == 413
    turn = [{"role": "user", "content": "?", "images": [DATA] * 5}, {"role": "assistant", "content": "."}]
    answer = server.http.post("/api/chat", json={"messages": turn * 14 + turn[:1], "stream": False}).json()
    assert answer["dropped_messages"] and 0 < answer["stats"]["media_tokens"] <= 64 * ROWS


def test_run_keeps_a_picture_with_its_conversation(seeing, server, tmp_path):
    (path := tmp_path / "photo").write_bytes(PNG)
    for where in (["-m", seeing], ["--server", server.url]):
        assert json.loads(cli("run", *where, "-f", path, "What?", "--json").stdout)["stats"]["media_tokens"] == ROWS
        again = json.loads(cli("run", *where, "-c", "Why?", "--json").stdout)["stats"]
        assert (again["media_tokens"], again["encoded_tokens"]) == (ROWS, 0)
    exported = json.loads(cli("history", "export", "last").stdout)
    assert (exported["version"], exported["messages"][0]["images"]) == (2, [DATA])
    (cut := tmp_path / "cut.png").write_bytes(PNG[:200])
    for words, cause in ((["-f", cut], "cut.png is damaged"), (["-f", path, "--raw"], "not with --raw")):
        done = cli("run", "-m", "absent", *words, "?")
        assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1


def test_a_conversation_of_words_stays_of_version_1(tmp_path):
    SavedConversation(messages=user("Hi")).save(tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["version"] == 1


def test_the_chat_takes_a_dropped_picture(seeing, tmp_path):
    (path := tmp_path / "my shot.png").write_bytes(PNG)
    terminal = Terminal(tmp_path, "-m", seeing)
    terminal.say(f"'{path}' ", "my shot.png goes with your next message")
    terminal.say(f"/file {path}", "goes with your next message")
    terminal.say(f"Are these like {path}?")
    terminal.say("/retry")
    assert "media_tokens       48" in terminal.say("/stats", "encoded_tokens     0")
    assert terminal.asked == ["Are these like my shot.png?"]
    terminal.leave()


@pytest.mark.parametrize(("model", "answer"), [("sees", "goes with this message"), ("blind", "tokens/s")])
def test_to_a_blind_model_a_path_in_a_sentence_stays_text(server, tmp_path, model, answer):
    (path := tmp_path / "logo.png").write_bytes(PNG)
    terminal = Terminal(tmp_path, "--server", server.url, "-m", model)
    terminal.say(f"Why is {path} so large?", answer)
    assert terminal.asked == [f"Why is {path if model == 'blind' else path.name} so large?"]
    terminal.leave()


def test_a_batch_names_files_and_notices_when_they_change(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (lines := tmp_path / "in.jsonl").write_text('{"prompt": "?", "images": ["a.png", "a.png"]}\n"Words"\n')
    (records := tmp_path / "in.csv").write_text("name,photo\nOwl,a.png\nCat,\n")
    out = tmp_path / "out.jsonl"

    def run(*words):
        done = cli("batch", *words, "--server", server.url)
        return [json.loads(line) for line in (done.stdout or out.read_text()).splitlines()]

    before = run(lines, "-o", out)
    assert [result["stats"]["media_tokens"] for result in before] == [2 * ROWS, 0]
    (tmp_path / "a.png").write_bytes(saved(picture(1)))
    assert [old == new for old, new in zip(before, run(lines, "-o", out))] == [False, True]
    by_records = run(records, "--template", "Describe it.", "--attach", "photo", "--stats")
    assert [result["stats"]["media_tokens"] for result in by_records] == [ROWS, 0]
    assert "line 2, names" in cli("batch", records, "--template", "?", "--attach", "name").stderr


def test_projectors_are_found_in_every_store(root, seeing):
    projector = seeing.with_name("mmproj-owl-F32.gguf")

    def put(source, name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name)

    layers = []
    for kind, source in (("model", seeing), ("projector", projector)):
        digest = hashlib.sha256(kind.encode()).hexdigest()
        put(source, f"OLLAMA_MODELS/blobs/sha256-{digest}")
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (root / "manifest").write_text(json.dumps({"layers": layers}))
    put(root / "manifest", "OLLAMA_MODELS/manifests/registry.ollama.ai/library/owl/8b")
    studio = f"{HOME}/.lmstudio/models/pub"
    for model, beside in {"Dog/dog-Q4_0": "Dog/mmproj-model-f16", "Eel/Q8_0/eel-Q8_0": "Eel/mmproj-F16", "Cat/cat-Q4_0": "Cat/mmproj-yak-F16"}.items():  # fmt: skip
        put(seeing, f"{studio}/{model}.gguf")
        put(projector, f"{studio}/{beside}.gguf")
    put(seeing, f"{studio}/Narrow/narrow-Q4_0.gguf")
    write_projector(root / studio / "Narrow/mmproj-F16.gguf", out=tiny.WIDTH // 2)
    seers = {entry.name for entry in inventory.inventory([]) if "image" in entry.inputs}
    assert seers == {"owl:8b", "pub/Dog:Q4_0", "pub/Eel:Q8_0"}
    assert cli("list").stdout.count("MB, sees pictures") == 3


def test_the_projector_that_is_named_after_the_model_comes_first():
    names = ["mmproj-F32", "mmproj-Q8_0", "mmproj-gemma-3-12b-it-f16", "gemma-3-4b-it.mmproj-BF16", "mmproj-gemma-3-4b-it-f16"]  # fmt: skip
    ranked = projectors_for(PurePath("gemma-3-4b-it-qat-Q4_0.gguf"), [PurePath(f"{name}.gguf") for name in names])
    assert [path.stem for path in ranked] == [names[4], names[3], names[1], names[0]]


def test_a_projector_counts_in_memory_and_gives_way_unless_it_was_named(seeing):
    projector = named_projector(seeing.with_name("mmproj-owl-F32.gguf"))
    layout = wanted_layout([read_header(seeing)], projector=projector)
    with_it, without = (fit.estimate(one, []).host for one in (layout, wanted_layout([layout.target])))
    assert with_it - without > projector.header.size
    smaller, notice = fit.fit(layout, {"kv_type"}, without, [])
    assert (smaller.projector, smaller.window) == (None, layout.window) and "--mmproj keeps it" in notice
    assert fit.fit(layout, {"kv_type", "mmproj"}, without, []).layout.window < layout.window
