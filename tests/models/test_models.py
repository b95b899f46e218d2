"""Finding, naming, pairing, pulling and removing models."""

import hashlib
import json
from pathlib import Path

import gguf as library
import pytest
import systems
import tiny
from conftest import cli, user

from edge_smcsd import ModelError
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.models import drafts, hub, inventory, pairs, removal, resolve
from edge_smcsd.models.finder import on_disk


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.read_bytes() if isinstance(content, Path) else content.encode())
    return path


def ollama(root, name, **layers):
    listed = []
    for kind, content in layers.items():
        digest = hashlib.sha256(f"{name}{kind}".encode()).hexdigest()
        put(root / f"OLLAMA_MODELS/blobs/sha256-{digest}", content)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    return put(root / "OLLAMA_MODELS/manifests/registry.ollama.ai" / name, json.dumps({"layers": listed}))


def test_every_owners_models_are_listed_and_found_by_their_usual_names(root, gguf):
    ollama(root, "library/owl/8b", model=gguf())
    ollama(root, "ann/cat/latest", model=gguf())
    ollama(root, "library/lora/latest", model=gguf(), adapter="x")
    ollama(root, "library/broken/latest", model=gguf()).write_text("{")
    put(Path.home() / ".lmstudio/models/pub/Dog-GGUF/dog-Q4_K_M.gguf", gguf())
    put(Path.home() / ".lmstudio/models/pub/Dog-GGUF/mmproj-F16.gguf", gguf())
    put(Path.home() / ".lmstudio/models/pub/Cut-GGUF/cut-Q8_0.gguf", "GGUF")
    link = root / "HF_HUB_CACHE/models--org--Eel/snapshots/abc/eel.q8_0.gguf"
    link.parent.mkdir(parents=True)
    systems.link(link, put(root / "HF_HUB_CACHE/models--org--Eel/blobs/1", gguf()))
    put(root / "LLAMA_CACHE/yak.gguf", gguf())
    before = sorted(root.rglob("*"))

    done = cli("list")
    owners = {
        "owl:8b": "Ollama",
        "ann/cat:latest": "Ollama",
        "pub/Dog-GGUF:Q4_K_M": "LM Studio",
        "org/Eel:Q8_0": "Hugging Face",
        "yak": "llama.cpp",
    }
    assert {entry.name: entry.owner for entry in inventory.inventory([])} == owners
    assert all(word in done.stdout for word in (*owners, "F32", "smollm2"))
    assert all(word in done.stderr for word in ("broken", "lora:latest", "cut-Q8_0"))
    for name in ("ann/cat", "hf.co/org/eel:q8_0", "org/Eel", "org/Eel/eel.q8_0.gguf"):
        assert resolve.pair(name, None, download=False)[0].owner in ("Ollama", "Hugging Face")
    assert "did you mean owl:8b" in cli("run", "-m", "owl:7b", "x").stderr
    assert "not a GGUF" in cli("run", "-m", "lora", "x").stderr
    assert "belongs to Ollama" in cli("rm", "owl:8b").stderr
    assert [path for path in sorted(root.rglob("*")) if "EDGE_SMCSD_HOME" not in path.parts] == before


def test_an_ollama_model_keeps_its_system_prompt_and_parameters(root, gguf, load):
    params = json.dumps({"stop": [" two"], "temperature": 0, "num_ctx": 300, "num_predict": -1, "mirostat": 1})
    ollama(root, "library/owl/latest", model=gguf(script=("one", " two")), system="Hoot.", params=params)
    llm = load("owl")
    assert (llm.chat(user("x")).text, llm.info.ctx, llm.info.system) == ("one", 300, "Hoot.")
    assert llm.prompt_length(user("x")) > llm.prompt_length(user("x"), system="")
    assert "mirostat" in llm.info.notices[0]


def test_ollamas_newer_store_is_read_first_and_its_own_kind_of_file_is_marked(root, gguf, load):
    def blob(manifest):
        digest = hashlib.sha256(manifest.read_bytes()).hexdigest()
        return {"digest": f"sha256:{digest}"}, manifest.replace(root / f"OLLAMA_MODELS/blobs/sha256-{digest}")

    ollama(root, "library/owl/8b", model=gguf(script=("old",)))
    runners = {
        "mlx": {"tensor": "x"},
        "ggml": {"model": gguf()},
        "llamacpp": {"model": gguf(script=("new",)), "draft": gguf()},
    }
    listed = [
        blob(ollama(root, f"library/{name}/x", **layers))[0] | {"runner": name} for name, layers in runners.items()
    ]
    link = root / "OLLAMA_MODELS/manifests-v2/ollama.com/library/owl/8b"
    link.parent.mkdir(parents=True)
    systems.link(link, blob(put(root / "list", json.dumps({"manifests": listed})))[1])
    ollama(root, "library/sees/latest", model=gguf(edit=lambda tensors: tensors | {"v.patch": tensors["output"]}))
    skipped = []
    assert [entry.name for entry in inventory.inventory(skipped)] == ["owl:8b"]
    assert skipped == ["sees:latest runs only in Ollama; pull a GGUF of it from the Hub"]
    llm = load("owl:8b")
    assert (llm.chat(user("x")).text, llm.info.notices) == ("new", ("Drafting with the draft that came with it.",))


def test_a_files_own_sampling_comes_last_and_its_banned_tokens_never_come(root, gguf, load):
    own = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 7.0}
    path = gguf(metadata=own | {"general.sampling.mirostat": 1, "tokenizer.ggml.suppress_tokens": [tiny.token_of("a")]})
    ollama(root, "library/owl/latest", model=path, params='{"top_k": 5}')
    assert (load(path).defaults, load("owl", temperature=1).defaults) == (
        {"temperature": 0.6, "top_k": 20},
        {"temperature": 1, "top_k": 5},
    )
    llm = load(path, gguf(seed=1), max_tokens=20, logit_bias={tiny.token_of("a"): 100})
    assert not any("a" in llm.complete("a a a", mode=mode, draft_tokens=3).text for mode in ("plain", "smc", "paper"))


def test_a_missing_pre_tokenizer_is_supplied_for_llama_3_and_otherwise_named(gguf, load):
    old = {"tokenizer.ggml.pre": None}
    assert "pre-tokenizer" in load(gguf(metadata=old), "none").info.notices[0]
    # Llama 3's rule takes a whole word from the vocabulary, with no merges.
    llm = load(gguf(metadata=old, script=("word",), padding=128_256 - 265, width=32), "none")
    assert (llm.info.notices, len(llm.pair.vocabulary.encode("word"))) == ((), 1)


def test_a_split_model_is_listed_once_and_runs(root, gguf, load):
    reader, folder = library.GGUFReader(gguf(script=("split",))), Path.home() / ".lmstudio/models/a/b"
    folder.mkdir(parents=True)
    writer = library.GGUFWriter(folder / "m-F32.gguf", "llama", split_max_tensors=8)
    for field in reader.fields.values():
        if not field.name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(field.name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    (entry,) = inventory.inventory([])
    assert (entry.name, entry.size) == ("a/b:F32", sum(part.stat().st_size for part in folder.iterdir()))
    assert load("a/b:F32").chat(user("x")).text == "split"


def test_the_best_compatible_draft_on_the_disk_is_chosen(root, gguf, load):
    target = gguf(layers=24)
    assert "from the context alone" in load(target).info.notices[0]
    for name, options in {
        "foreign": {"swap": True},
        "large": {"layers": 9},
        "hybrid": {"architecture": "lfm2"},
        "right": {},
    }.items():
        ollama(root, f"library/{name}/latest", model=gguf(**options))
    assert [found.name for found in drafts.candidates(read_header(target))] == ["right:latest", "large:latest"]
    assert load(target).info.notices == ("Drafting with right:latest.",)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_users_models_txt_is_read_however_it_was_saved(tmp_path, encoding, ending):
    lines = [
        "Mine\t“café models/a.gguf”\u00a0 b/c:Q8_0  # note",
        "",
        "  # comment",
        "too many words here",
        "solo it's#1.gguf",
    ]
    (tmp_path / "models.txt").write_bytes(ending.join(lines).encode(encoding))
    assert pairs.read_pairs(tmp_path / "models.txt") == {
        "mine": pairs.NamedPair("Mine", "café models/a.gguf", "b/c:Q8_0", "note", tmp_path),
        "solo": pairs.NamedPair("solo", "it's#1.gguf", None, "", tmp_path),
    }


def test_lines_as_people_type_them(root, gguf):
    home = root / "EDGE_SMCSD_HOME"
    put(home / "My Models/é a.gguf", gguf())
    lines = [
        "one My Models/é a.gguf",
        "two = 'My Models/é a.gguf'",
        "three: My Models/é a.gguf none",
        "two=My Models/é a.gguf",
        "lost b.gguf",
    ]
    (home / "models.txt").write_bytes("\n".join(lines).encode() + b"\n# caf\xe9\nrus " + "модель.gguf".encode("cp1251"))
    done = cli("list", "--json")
    assert {row["name"] for row in json.loads(done.stdout) if row["on_disk"]} == {"one", "two", "three"}
    notes = [
        "line 4: two is named again, and replaces that of line 2",
        "line 5: there is no file b.gguf",
        "line 7 (save it as UTF-8): there is no file",
    ]
    assert [done.stderr.count(text) for text in notes] == [1] * 3
    assert notes[1] in cli("run", "-m", "lost", "x").stderr


def test_every_shipped_pair_names_hub_files():
    shipped = pairs.all_pairs()
    assert len(shipped) == 22
    assert all(hub.Reference.parse(text) for pair in shipped.values() for text in resolve.members(pair))


def test_rm_keeps_what_another_pair_uses(root, gguf):
    for name in ("big", "mid", "small"):
        put(root / f"EDGE_SMCSD_HOME/models/a/{name}/m-Q4_0.gguf", gguf())
    put(root / "EDGE_SMCSD_HOME/models.txt", "one a/big:Q4_0 a/small:Q4_0\ntwo a/mid:Q4_0 a/small/m-Q4_0.gguf")
    assert removal.remove("one") == ["Removed a/big:Q4_0.", "a/small:Q4_0 is kept for two."]
    with pytest.raises(ModelError, match="kept for two"):
        removal.remove("a/small:Q4_0")
    removal.remove("two")
    assert on_disk() == []
