"""LoRA adapters, on random weights, against the same changes merged into the file."""

import hashlib
import json

import numpy as np
import pytest
import systems
import tiny

from edge_smcsd import InputError, ModelError
from edge_smcsd.llama.gguf.adapter import Adapter, adapters_in
from edge_smcsd.models import creation

RANK, ALPHA = 4, 8.0
TEXT = "The quick brown fox jumps. " * 22  # long enough for the disk


def factors(seed, *names):
    rng = np.random.default_rng(seed)
    return {name: (rng.normal(0, 0.1, (RANK, tiny.WIDTH)), rng.normal(0, 0.1, (tiny.WIDTH, RANK))) for name in names}


FIRST = factors(1, "blk.0.attn_k", "blk.0.attn_v", "blk.1.ffn_down")
SECOND = factors(2, "blk.0.attn_v", "blk.1.attn_q")


def merged(tensors):
    for adapter, scale in ((FIRST, 1), (SECOND, -0.5)):
        for name, (a, b) in adapter.items():
            tensors[name] = tensors[name] + scale * ALPHA / RANK * b @ a
    return tensors


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [tiny.write_adapter(folder / name, one) for name, one in (("a.gguf", FIRST), ("b é.gguf", SECOND))]


def scores(llm):
    return np.array([entry.logprob for entry in llm.score(TEXT[:60])])


def test_scaled_adapters_equal_merged_weights_and_speculation_goes_on(gguf, load, adapters):
    base = gguf(layer_type="Q8_0")  # so that our kernels hold the weights
    llm = load(base, base, lora=[adapters[0], f"{adapters[1]}:-0.5"])
    expected = scores(load(gguf(edit=merged)))
    assert abs(scores(llm) - expected).mean() < 0.1 < 0.5 < abs(scores(load(base)) - expected).mean()
    drafted = llm.complete("x", temperature=0, max_tokens=12, draft_tokens=3)
    assert (
        drafted.stats.draft_steps and drafted.text == llm.complete("x", temperature=0, max_tokens=12, mode="plain").text
    )


def test_cells_on_the_disk_are_never_those_of_other_weights(gguf, load, adapters):
    def cached(lora):
        with load(gguf(layer_type="Q8_0"), "none", lora=lora) as llm:
            return llm.complete(TEXT, max_tokens=1).stats.cached_tokens > 0

    assert [cached(lora) for lora in (None, adapters[0], f"{adapters[0]}:0.5", adapters[0])] == [False] * 3 + [True]


def test_a_name_and_ollamas_layers_bring_adapters(gguf, load, adapters, tmp_path, monkeypatch):
    base = gguf(layer_type="Q8_0")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    layers = []
    for kind, path in (("model", base), ("adapter", adapters[0]), ("adapter", adapters[1])):
        digest = hashlib.sha256(bytes(path)).hexdigest()
        systems.link(tmp_path / f"blobs/sha256-{digest}", path)
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := tmp_path / "manifests/ollama.com/library/tuned/latest").parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": layers}))
    creation.create(
        "adapted", {"model": str(base), "draft": "none", "lora": ["a.gguf", "b é.gguf"]}, adapters[0].parent
    )
    try:
        assert scores(load("tuned", "none")) == pytest.approx(scores(load("adapted")), abs=1e-4)
        assert load("adapted", lora="none").info.adapters == () != load("adapted").info.adapters
    finally:
        creation.delete("adapted")


def test_an_adapter_that_does_not_fit_gets_a_line_and_nothing_aborts(gguf, load, adapters, tmp_path):
    narrow = {"blk.0.attn_k": (np.ones((RANK, 32)), np.ones((32, RANK)))}
    for lora, cause in (
        (tmp_path / "absent.gguf", "cannot read"),
        (gguf(), "is not a LoRA adapter"),
        (tiny.write_adapter(tmp_path / "other.gguf", FIRST, architecture="qwen2"), "is for a qwen2 model"),
        (tiny.write_adapter(tmp_path / "narrow.gguf", narrow), "incorrect shape"),
        (tiny.write_adapter(tmp_path / "alpha.gguf", FIRST, alpha=8), "crashes on alpha.gguf as an adapter"),
    ):
        with pytest.raises(ModelError, match=cause):
            load(gguf(), lora=lora)
    with pytest.raises(ModelError, match="with --lora"):
        load(adapters[0])


@pytest.mark.skipif(systems.WINDOWS, reason="no file's name has a colon there")
def test_what_names_a_file_has_no_scale(tmp_path):
    (tmp_path / "v:2").touch()
    found = adapters_in(["v:2", "v:2:.5"], tmp_path)
    assert found == (Adapter(tmp_path / "v:2"), Adapter(tmp_path / "v:2", 0.5))
    assert adapters_in(list(map(str, found))) == found


def test_a_scale_follows_the_last_colon(tmp_path):
    found = adapters_in(["w:10", "lora:.5", "none"], tmp_path)
    assert found == (Adapter(tmp_path / "w", 10), Adapter(tmp_path / "lora", 0.5))
    assert adapters_in(list(map(str, found))) == found
    with pytest.raises(InputError, match="scale"):
        adapters_in("w:1000")
