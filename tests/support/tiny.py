"""Tiny GGUFs for real llama.cpp: random ones of several architectures, and ones that recite a script."""

import gguf
import numpy as np

from edge_smcsd.text.templates.template import CHATML

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
END_OF_TEXT, END_OF_TURN, START, MASK = 0, 2, 3, 1
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {b: chr(b) for b in _PRINTABLE} | {
    b: chr(256 + i) for i, b in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
WIDTH, HEADS, EXPERTS, STATE = 64, 2, 6, 32


def token_of(character):
    return len(CONTROLS) + ord(character)


def _vocabulary(writer, pieces, padding, swap, specials):
    spelled = ["".join(_SPELLING[b] for b in piece) for piece in (*(bytes([b]) for b in range(256)), b"ho", *pieces)]
    if swap:
        spelled[70], spelled[71] = spelled[71], spelled[70]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(CONTROLS + spelled + list(specials) + [f"[PAD{i}]" for i in range(padding)])
    writer.add_token_types([3] * len(CONTROLS) + [1] * len(spelled) + list(specials.values()) + [5] * padding)
    writer.add_token_merges(["h o"])
    writer.add_bos_token_id(START)
    writer.add_eos_token_id(END_OF_TEXT)
    writer.add_mask_token_id(MASK)
    return len(CONTROLS) + len(spelled) + len(specials) + padding


def _keys(architecture, layers, width):
    head, state = width // HEADS, {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * width, "ssm.state_size": STATE}
    window = {"attention.sliding_window": 8, "attention.sliding_window_pattern": [i % 2 == 0 for i in range(layers)]}
    window |= {f"attention.{part}_length{kind}": head for part in ("key", "value") for kind in ("", "_swa")}
    delta_net = {"ssm.time_step_rank": 2 * width // STATE, "ssm.group_count": 2, "full_attention_interval": 2}
    return {
        "gemma3": {"attention.sliding_window": 8},
        "gemma4": window | {"embedding_length_per_layer_input": 0},
        "gemma4-assistant": window | {"nextn_predict_layers": layers},
        "lfm2": {"shortconv.l_cache": 3, "attention.head_count_kv": [0] + [HEADS] * (layers - 1)},
        "mamba": state | {"ssm.time_step_rank": 4, "attention.head_count": 0, "attention.head_count_kv": 0},
        "qwen35": state | delta_net | {"rope.dimension_sections": [head // 4, head // 8, head // 8, 0]},
        "qwen3moe": {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": width},
    }.get(architecture, {})


def _recurrent_shapes(architecture, width):
    inner, heads, channels = 2 * width, 2 * width // STATE, 2 * width + 4 * STATE
    if architecture == "lfm2":
        return {
            "shortconv.conv": (width, 3),
            "shortconv.in_proj": (3 * width, width),
            "shortconv.out_proj": (width, width),
        }
    if architecture == "mamba":
        return {
            "ssm_in": (2 * inner, width), "ssm_conv1d": (inner, 4), "ssm_conv1d.bias": (inner,), "ssm_x": (4 + 2 * STATE, inner),
            "ssm_dt": (inner, 4), "ssm_dt.bias": (inner,), "ssm_a": (inner, STATE), "ssm_d": (inner,), "ssm_out": (width, inner),
        }  # fmt: skip
    return {
        "attn_qkv": (channels, width), "attn_gate": (inner, width), "ssm_conv1d": (channels, 4), "ssm_dt.bias": (heads,),
        "ssm_a": (heads,), "ssm_alpha": (heads, width), "ssm_beta": (heads, width), "ssm_norm": (STATE,), "ssm_out": (width, inner),
    }  # fmt: skip


def layer_shapes(architecture, layer, width, attends=False):
    square, head = (width, width), (width // HEADS,)
    shapes = {"attn_norm": (width,), "ffn_gate": square, "ffn_up": square, "ffn_down": square}
    shapes["post_attention_norm" if architecture == "qwen35" else "ffn_norm"] = (width,)
    if architecture == "mamba":
        return {"attn_norm": (width,)} | _recurrent_shapes(architecture, width)
    if not attends and {"lfm2": layer == 0, "qwen35": layer % 2 == 0}.get(architecture):
        return shapes | _recurrent_shapes(architecture, width)
    shapes |= {f"attn_{part}": square for part in ("q", "k", "v", "output")}
    if architecture == "qwen35":
        shapes["attn_q"] = (2 * width, width)
    if architecture == "qwen3moe":
        for part in ("gate", "up", "down"):
            shapes[f"ffn_{part}_exps"] = (EXPERTS, *shapes.pop(f"ffn_{part}"))
        shapes["ffn_gate_inp"] = (EXPERTS, width)
    if architecture not in ("llama", "qwen2", "eagle3"):
        shapes |= {"attn_q_norm": head, "attn_k_norm": head}
    if architecture == "qwen2":
        shapes |= {f"attn_{part}.bias": (width,) for part in "qkv"}
    return shapes | ({"post_attention_norm": (width,), "post_ffw_norm": (width,)} if "gemma" in architecture else {})


def filled(shapes, rng, spread):
    """Random matrices, norms of ones, and states that decay slowly."""
    tensors = {
        name: rng.normal(0, spread, shape) if len(shape) > 1 else np.ones(shape) for name, shape in shapes.items()
    }
    return tensors | {name: np.full(shape, -0.05) for name, shape in shapes.items() if name.endswith("ssm_a")}


def write(
    path, seed=0, architecture="llama", layers=2, context=1024, padding=0, swap=False, template=CHATML, add_start=False,
    script=(), end=END_OF_TURN, width=WIDTH, keys=None, layer_type=None, specials=None, metadata=None, edit=None,
    output_type="F32",
):  # fmt: skip
    """With a `script` of distinct pieces, the model answers anything with those pieces and then `end`.

    `specials` are further tokens, with their types. `edit` may change the tensors, and `keys` and `metadata` the header.
    """
    rng, writer, specials = np.random.default_rng(seed), gguf.GGUFWriter(path, architecture), specials or {}
    pieces = [piece.encode() if isinstance(piece, str) else piece for piece in script]
    size = _vocabulary(writer, [piece for piece in pieces if len(piece) > 1], padding, swap, specials)
    writer.add_add_bos_token(add_start)
    writer.add_file_type(0)
    if template:
        writer.add_chat_template(template)
    numbers = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": width,
    }
    numbers |= {"attention.head_count": HEADS, "attention.head_count_kv": HEADS}
    numbers |= {"attention.layer_norm_rms_epsilon": 1e-5} | _keys(architecture, layers, width) | (keys or {})
    for key, value in ({f"{architecture}.{key}": value for key, value in numbers.items()} | (metadata or {})).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)

    final_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {"token_embd": (size, width), final_norm: (width,), "output": (size, width)}
    if "gemma4" in architecture:
        shapes["rope_freqs"] = (width // HEADS // 2,)
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in layer_shapes(architecture, layer, width).items()}
    tensors = filled(shapes, rng, 0 if script else 1.6 / width**0.5)
    if script:
        longer = iter(range(len(CONTROLS) + 257, size))
        tokens = [next(longer) if len(piece) > 1 else len(CONTROLS) + piece[0] for piece in pieces]
        tensors["token_embd"][:, 0] = 1
        tensors["token_embd"][tokens] = np.eye(width)[1 : len(tokens) + 1]
        tensors["output"][[*tokens, end], range(len(tokens) + 1)] = 4
    else:
        tensors["output"][: len(CONTROLS)] = 0  # so that replies seldom end by themselves
        tensors["output"][size - padding :] *= 3
    for name, values in (edit(tensors) if edit else tensors).items():
        quantized = layer_type and name.startswith("blk") and values.shape[-2:] == (width, width)
        kind = gguf.GGMLQuantizationType[layer_type if quantized else output_type if name == "output" else "F32"]
        suffix = "" if name.endswith(("bias", "ssm_a", "ssm_d")) else ".weight"
        if name == "d2t":
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name + suffix, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_adapter(path, factors, alpha=8.0, architecture="llama"):
    """`factors` has the matrices A and B by their tensor's name, which gains B·A × alpha / rank."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_key_value("adapter.lora.alpha", alpha, gguf.GGUFValueType.get_type(alpha))
    for name, (a, b) in factors.items():
        writer.add_tensor(f"{name}.weight.lora_a", a.astype(np.float32))
        writer.add_tensor(f"{name}.weight.lora_b", b.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
