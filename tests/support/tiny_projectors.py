"""Tiny projectors with random weights, each kind with a model to go with it, and things for them to see and hear."""

import io
import wave

import gguf
import numpy as np
import tiny
from PIL import Image

WIDTH, PATCH = 64, 4
SIDE = 32  # of a tile, which becomes 16 rows
_FRAMES = dict.fromkeys(["<|vision_start|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>"], 3)
_SECTIONS = {"rope.dimension_sections": [8, 4, 4, 0]}
# The projector's family, and the arguments of `tiny.write`.
KINDS = {
    "tiles": ("idefics3", {}),
    "m-rope": ("qwen3vl_merger", {"architecture": "qwen3vl", "keys": _SECTIONS | {"n_deepstack_layers": 1}}),
    "hybrid": ("qwen3vl_merger", {"architecture": "qwen35"}),
    "non-causal": ("gemma3", {"architecture": "gemma3", "keys": {"attention.sliding_window": 512}}),
    "audio": ("ultravox", {}),
}


def _layers(prefix, fused):
    shapes = {f"ln{i}.{part}": (WIDTH,) for i in (1, 2) for part in ("weight", "bias")}
    for name in ("attn_out", "ffn_up", "ffn_down", *(["attn_qkv"] if fused else ["attn_q", "attn_k", "attn_v"])):
        outputs = 3 * WIDTH if name == "attn_qkv" else WIDTH
        shapes[f"{name}.weight"] = (outputs, WIDTH)
        if name != "attn_k":
            shapes[f"{name}.bias"] = (outputs,)
    return {f"{prefix}.blk.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}


def _vision(family, out, deep):
    side = 128 if family == "gemma3" else SIDE  # Gemma's 256 rows are more than one pass takes for text
    keys = {"image_size": side, "patch_size": PATCH, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    patches = (WIDTH, 3, PATCH, PATCH)
    shapes = {"v.patch_embd.weight": patches, "v.patch_embd.bias": (WIDTH,), **_layers("v", "qwen" in family)}
    shapes["v.position_embd.weight"] = ((side // PATCH) ** 2, WIDTH)
    if family == "idefics3":
        return keys | {"projector.scale_factor": 2}, shapes | {"mm.model.fc.weight": (out, 4 * WIDTH)}
    if family == "gemma3":
        own = {"mm.input_projection.weight": (WIDTH, out), "mm.soft_emb_norm.weight": (WIDTH,)}
        return keys | {"projector.scale_factor": 2}, shapes | own
    merged = 4 * WIDTH
    shapes |= {"v.patch_embd.weight.1": patches}
    for first, second in [("mm.0", "mm.2")] + [("v.deepstack.0.fc1", "v.deepstack.0.fc2")] * deep:
        shapes |= {f"{first}.weight": (merged, merged), f"{first}.bias": (merged,)}
        shapes |= {f"{second}.weight": (out, merged), f"{second}.bias": (out,)}
    if deep:
        shapes |= {f"v.deepstack.0.norm.{part}": (merged,) for part in ("weight", "bias")}
    return keys | {"is_deepstack_layers": [deep, False]}, shapes


def _audio(out):
    mels, stack = 80, 4
    shapes = {"a.conv1d.1.weight": (WIDTH, mels, 3), "a.conv1d.2.weight": (WIDTH, WIDTH, 3), **_layers("a", False)}
    shapes |= {"a.conv1d.1.bias": (WIDTH, 1), "a.conv1d.2.bias": (WIDTH, 1), "a.position_embd.weight": (1500, WIDTH)}
    shapes |= {"mm.a.norm_pre.weight": (stack * WIDTH,), "mm.a.mlp.1.weight": (2 * WIDTH, stack * WIDTH)}
    shapes |= {"mm.a.norm_mid.weight": (WIDTH,), "mm.a.mlp.2.weight": (out, WIDTH)}
    return {"num_mel_bins": mels, "projector.stack_factor": stack}, shapes


def write_projector(path, family="idefics3", out=tiny.WIDTH, deep=False, matrices="F32", edit=None):
    section = "audio" if family == "ultravox" else "vision"
    own_keys, shapes = _audio(out) if section == "audio" else _vision(family, out, deep)
    keys = {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 2, "projection_dim": out}
    keys |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6} | own_keys
    writer, rng = gguf.GGUFWriter(path, "clip"), np.random.default_rng(1)
    writer.add_string("clip.projector_type", family)
    writer.add_bool(f"clip.has_{section}_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"clip.{section}.{key}", value, kind)
    for name, shape in (edit(shapes) if edit else shapes).items():
        is_norm = len(shape) == 1 and name.endswith("weight")
        values = np.ones(shape) if is_norm else rng.normal(0, np.prod(shape[1:] or 100) ** -0.5, shape)
        values *= 8 if "soft_emb_norm" in name else 1  # as Gemma scales its tokens' embeddings
        stored = "F16" if "conv1d" in name and "weight" in name else "F32"
        kind = gguf.GGMLQuantizationType[matrices if ".blk." in name and len(shape) == 2 else stored]
        writer.add_tensor(name, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_seeing(folder, kind="tiles", **options):
    """A model, with its projector beside it."""
    family, own = KINDS[kind]
    folder.mkdir(parents=True, exist_ok=True)
    write_projector(folder / "mmproj-owl-F32.gguf", family, deep=kind == "m-rope")
    return tiny.write(folder / "owl-F32.gguf", **{"specials": _FRAMES, "context": 2048, **own, **options})


def picture(seed=0, size=(SIDE, SIDE)):
    """Blots of colour. Fine noise would look alike to an encoder that averages patches."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)).resize(size)


def saved(image, form="PNG", **options):
    image.save(stored := io.BytesIO(), form, **options)
    return stored.getvalue()


def sound(seed=0, seconds=1.0, rate=16_000):
    with wave.open(stored := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(int(seconds * rate)) * (0.05 + seed))).astype(np.int16).tobytes())
    return stored.getvalue()


def medium_for(kind, seed=0):
    """Under M-RoPE, the picture has 15 × 10 rows and takes 15 positions."""
    return sound(seed, seconds=2 + 20 * seed) if kind == "audio" else saved(picture(seed, (120, 80)))
