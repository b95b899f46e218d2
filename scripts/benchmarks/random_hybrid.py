"""Write FOLDER/hybrid.gguf, in Qwen3.5-2B's shapes with its MTP head, and prompts for `bench`.

The layers' weights are random and count for little, so the model just counts through its vocabulary. The head is right
at 70% of the tokens that follow head.jsonl, and at none after miss.jsonl, whose text misleads too. quote.jsonl holds
what is to come, with 30% of its steps wrong.
"""

import json
from pathlib import Path

import click
import gguf
import numpy as np

from edge_smcsd.files import replacing
from edge_smcsd.llama.kernels.product import random_weights

VOCABULARY = 248_320
LAYERS = 24
WIDTH = 2048
INNER = 6144
HEADS = 8
KV_HEADS = 2
HEAD_SIZE = 256
STATE = 128
STATE_HEADS = 16
KERNEL = 4
INTERVAL = 4  # every such layer has attention
ACCEPTANCE = 0.7
PROMPTS = 12
LONGEST_REPLY = 128
BYTES = 259  # tokens: three controls, and the bytes
FIRST_RIGHT = 1000  # the token from which the head is often right
FIRST_WRONG = 10_000  # and from which it never is
JUNK = 20_000  # added to a token to make a wrong one
KEYS = {
    "block_count": LAYERS + 1,
    "nextn_predict_layers": 1,
    "context_length": 32768,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "rope.dimension_count": 64,
    "ssm.conv_kernel": KERNEL,
    "ssm.state_size": STATE,
    "ssm.group_count": STATE_HEADS,
    "ssm.time_step_rank": STATE_HEADS,
    "ssm.inner_size": STATE * STATE_HEADS,
    "full_attention_interval": INTERVAL,
}


def text(tokens: list[int]) -> str:
    return "".join(chr(0x10000 + token) for token in tokens)


def write_prompts(folder: Path, rng: np.random.Generator) -> None:
    def quoted(start: int, share: float) -> list[int]:
        """The count from `start`, in which only this share of the tokens is followed by the right one."""
        tokens = []
        for token in range(start, start + LONGEST_REPLY):
            tokens.append(token)
            if rng.random() >= share:
                tokens.append(JUNK + token)
        return [*tokens, start]

    starts = range(0, 2 * LONGEST_REPLY * PROMPTS, 2 * LONGEST_REPLY)
    for name, prompts in {
        "head": [list(range(FIRST_RIGHT + start, FIRST_RIGHT + start + 32)) for start in starts],
        "quote": [quoted(FIRST_RIGHT + start, ACCEPTANCE) for start in starts],
        "miss": [quoted(FIRST_WRONG + start, 0) for start in starts],
    }.items():
        with replacing(folder / f"{name}.jsonl") as unfinished:
            unfinished.write_text("".join(json.dumps({"prompt": text(tokens)}) + "\n" for tokens in prompts))


def write_model(writer: gguf.GGUFWriter, rng: np.random.Generator) -> None:
    def add(name: str, values: np.ndarray, kind: str = "F32") -> None:
        stored_type = gguf.GGMLQuantizationType[kind]
        stored = values if values.dtype == np.uint8 else gguf.quantize(values.astype(np.float32), stored_type)
        full_name = name if name.endswith(("bias", "ssm_a")) else f"{name}.weight"
        writer.add_tensor(full_name, stored, raw_dtype=stored_type)

    def add_matrix(name: str, outputs: int, inputs: int = WIDTH, kind: str = "Q4_K") -> None:
        add(name, random_weights(rng, kind, outputs, inputs).reshape(outputs, -1), kind)

    embeddings = random_weights(rng, "Q6_K", VOCABULARY, WIDTH).reshape(VOCABULARY, -1)
    tokens = np.arange(VOCABULARY)
    right = (rng.random(VOCABULARY) < ACCEPTANCE) & (tokens < FIRST_WRONG)
    add("token_embd", embeddings, "Q6_K")
    add("output", np.roll(embeddings, 1, axis=0), "Q6_K")
    add("output_norm", np.ones(WIDTH))
    inner = STATE * STATE_HEADS
    for layer in range(LAYERS + 1):
        block = f"blk.{layer}"
        for name in ("attn_norm", "post_attention_norm"):
            add(f"{block}.{name}", np.full(WIDTH, 1e-5))
        for name in ("gate", "up"):
            add_matrix(f"{block}.ffn_{name}", INNER)
        add_matrix(f"{block}.ffn_down", WIDTH, INNER)
        if layer % INTERVAL == INTERVAL - 1 or layer == LAYERS:
            for name, heads in (("q", 2 * HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
                add_matrix(f"{block}.attn_{name}", heads * HEAD_SIZE)
            add_matrix(f"{block}.attn_output", WIDTH, HEADS * HEAD_SIZE)
            for name in "qk":
                add(f"{block}.attn_{name}_norm", np.ones(HEAD_SIZE))
            continue
        for name, outputs in (
            ("attn_qkv", 3 * inner),
            ("attn_gate", inner),
            ("ssm_alpha", STATE_HEADS),
            ("ssm_beta", STATE_HEADS),
        ):
            add_matrix(f"{block}.{name}", outputs)
        add_matrix(f"{block}.ssm_out", WIDTH, inner)
        add(f"{block}.ssm_conv1d", rng.normal(size=(3 * inner, KERNEL)))
        add(f"{block}.ssm_dt.bias", np.zeros(STATE_HEADS))
        add(f"{block}.ssm_a", np.full(STATE_HEADS, -0.1))
        add(f"{block}.ssm_norm", np.full(STATE, 1e-3))
    add(f"blk.{LAYERS}.nextn.eh_proj", np.eye(WIDTH, 2 * WIDTH), "Q8_0")
    add(f"blk.{LAYERS}.nextn.embed_tokens", embeddings[np.where(right, tokens, (tokens + JUNK) % VOCABULARY)], "Q6_K")
    for name in "eh":
        add(f"blk.{LAYERS}.nextn.{name}norm", np.ones(WIDTH))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    write_prompts(folder, rng)
    with replacing(folder / "hybrid.gguf") as unfinished:
        writer = gguf.GGUFWriter(unfinished, "qwen35", use_temp_file=True)
        for key, value in KEYS.items():
            writer.add_uint32(f"qwen35.{key}", value)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
        writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(value=False)
        writer.add_token_list(
            ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *text(list(range(BYTES, VOCABULARY)))]
        )
        kinds = gguf.TokenType
        controls = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL]
        writer.add_token_types(controls + [kinds.BYTE] * 256 + [kinds.NORMAL] * (VOCABULARY - BYTES))
        write_model(writer, rng)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


if __name__ == "__main__":
    main()
