"""Tiny GGUFs for real llama.cpp: random ones of several architectures, and ones that recite a script."""

import gguf
import numpy as np

from edge_smcsd.text.template import CHATML

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
END_OF_TEXT, END_OF_TURN, START = 0, 2, 3
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {b: chr(b) for b in _PRINTABLE} | {
    b: chr(256 + i) for i, b in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
WIDTH, HEADS, EXPERTS = 64, 2, 6


def token_of(character):
    return len(CONTROLS) + ord(character)


def _vocabulary(writer, pieces, padding, swap):
    spelled = ["".join(_SPELLING[b] for b in piece) for piece in (*(bytes([b]) for b in range(256)), b"ho", *pieces)]
    if swap:
        spelled[70], spelled[71] = spelled[71], spelled[70]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(CONTROLS + spelled + [f"[PAD{i}]" for i in range(padding)])
    writer.add_token_types([3] * len(CONTROLS) + [1] * len(spelled) + [5] * padding)
    writer.add_token_merges(["h o"])
    writer.add_bos_token_id(START)
    writer.add_eos_token_id(END_OF_TEXT)
    return len(CONTROLS) + len(spelled) + padding


def _layer_shapes(architecture, layer, width):
    square, head = (width, width), (width // HEADS,)
    shapes = {"attn_norm": (width,), "ffn_norm": (width,), "ffn_gate": square, "ffn_up": square, "ffn_down": square}
    if architecture == "lfm2" and layer == 0:
        return shapes | {
            "shortconv.conv": (width, 3),
            "shortconv.in_proj": (3 * width, width),
            "shortconv.out_proj": square,
        }
    shapes |= {f"attn_{part}": square for part in ("q", "k", "v", "output")}
    if architecture == "qwen3moe":
        for part in ("gate", "up", "down"):
            shapes[f"ffn_{part}_exps"] = (EXPERTS, *shapes.pop(f"ffn_{part}"))
        shapes["ffn_gate_inp"] = (EXPERTS, width)
    if architecture != "llama":
        shapes |= {"attn_q_norm": head, "attn_k_norm": head}
    return shapes | ({"post_attention_norm": (width,), "post_ffw_norm": (width,)} if architecture == "gemma3" else {})


def write(
    path, seed=0, architecture="llama", layers=2, context=1024, padding=0, swap=False, template=CHATML, add_start=False,
    script=(), end=END_OF_TURN, width=WIDTH, keys=None, layer_type=None,
):  # fmt: skip
    """With a `script` of distinct pieces, the model answers anything with those pieces and then `end`."""
    rng, writer = np.random.default_rng(seed), gguf.GGUFWriter(path, architecture)
    pieces = [piece.encode() if isinstance(piece, str) else piece for piece in script]
    size = _vocabulary(writer, [piece for piece in pieces if len(piece) > 1], padding, swap)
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
    numbers |= {"attention.head_count": HEADS}
    numbers |= {"gemma3": {"attention.sliding_window": 8}, "lfm2": {"shortconv.l_cache": 3}}.get(architecture, {})
    if architecture == "qwen3moe":
        numbers |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": width}
    for key, value in (numbers | (keys or {})).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_head_count_kv([0] + [HEADS] * (layers - 1) if architecture == "lfm2" else HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    final_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {"token_embd": (size, width), final_norm: (width,), "output": (size, width)}
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in _layer_shapes(architecture, layer, width).items()}
    spread = 0 if script else 1.6 / width**0.5
    tensors = {
        name: rng.normal(0, spread, shape) if len(shape) > 1 else np.ones(shape) for name, shape in shapes.items()
    }
    if script:
        longer = iter(range(len(CONTROLS) + 257, size))
        tokens = [next(longer) if len(piece) > 1 else len(CONTROLS) + piece[0] for piece in pieces]
        tensors["token_embd"][:, 0] = 1
        tensors["token_embd"][tokens] = np.eye(width)[1 : len(tokens) + 1]
        tensors["output"][[*tokens, end], range(len(tokens) + 1)] = 4
    else:
        tensors["output"][: len(CONTROLS)] = 0  # so that replies seldom end by themselves
        tensors["output"][size - padding :] *= 3
    for name, values in tensors.items():
        quantized = layer_type and name.startswith("blk") and values.shape[-2:] == (width, width)
        kind = gguf.GGMLQuantizationType[layer_type if quantized else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
