"""Write a GGUF of random weights in a real model's shapes, for timing. Its text is noise."""

from pathlib import Path

import click
import gguf
import numpy as np

from edge_smcsd.files import replacing
from edge_smcsd.llama.kernels.product import FORMATS, random_weights

VOCABULARY, HEADS, HEAD_SIZE = 151_936, 32, 128
# Architecture, layers, width, KV heads, the feed-forward's width, and its experts: all, and used by a token.
SHAPES = {
    "qwen3-4b": ("qwen3", 36, 2560, 8, 9728, (), 0),
    "qwen3-30b-a3b": ("qwen3moe", 48, 2048, 4, 768, (128,), 8),
}


@click.command(help=__doc__)
@click.argument("shape", type=click.Choice(list(SHAPES)))
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--type", "kind", type=click.Choice(list(FORMATS)), default="Q4_K", show_default=True)
@click.option("--layers", type=int, help="Fewer than the model's, to fit in memory. The vocabulary shrinks in step.")
def main(shape: str, path: Path, kind: str, layers: int | None) -> None:
    architecture, all_layers, width, kv_heads, inner, experts, used = SHAPES[shape]
    layers = layers or all_layers
    vocabulary, rng = VOCABULARY * layers // all_layers // 32 * 32, np.random.default_rng(0)
    numbers = {"block_count": layers, "context_length": 32768, "embedding_length": width, "vocab_size": vocabulary}
    numbers |= {"feed_forward_length": inner, "attention.head_count": HEADS, "attention.head_count_kv": kv_heads}
    numbers |= {"attention.key_length": HEAD_SIZE, "attention.value_length": HEAD_SIZE}
    if experts:
        numbers |= {"expert_count": experts[0], "expert_used_count": used, "expert_feed_forward_length": inner}
    with replacing(path) as unfinished:
        writer = gguf.GGUFWriter(unfinished, architecture, use_temp_file=True)
        for key, value in numbers.items():
            writer.add_uint32(f"{architecture}.{key}", value)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_file_type(next(one for one in gguf.LlamaFileType if one.name.startswith(f"MOSTLY_{kind}")))
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list([f"t{i}" for i in range(vocabulary)])
        writer.add_token_merges(["t 1"])

        def add(name: str, values: np.ndarray) -> None:
            writer.add_tensor(f"{name}.weight", values.astype(np.float32))

        def add_matrix(name: str, *outputs: int, inputs: int = width, kind: str = kind) -> None:
            stored = random_weights(rng, kind, int(np.prod(outputs)), inputs).reshape(*outputs, -1)
            writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[kind])

        add_matrix("token_embd", vocabulary, kind="Q6_K")
        add("output_norm", np.ones(width))
        for block in (f"blk.{layer}" for layer in range(layers)):
            # Small norms keep each token's own embedding on top, so that tokens choose their experts independently.
            for name in ("attn", "ffn"):
                add(f"{block}.{name}_norm", np.full(width, 1e-4))
            for name in "qk":
                add(f"{block}.attn_{name}_norm", np.ones(HEAD_SIZE))
            for name, heads in (("q", HEADS), ("k", kv_heads), ("v", kv_heads)):
                add_matrix(f"{block}.attn_{name}", heads * HEAD_SIZE)
            add_matrix(f"{block}.attn_output", width, inputs=HEADS * HEAD_SIZE)
            suffix = "_exps" if experts else ""
            if experts:
                add(f"{block}.ffn_gate_inp", rng.normal(0, 200, (*experts, width)))
            for name in ("gate", "up"):
                add_matrix(f"{block}.ffn_{name}{suffix}", *experts, inner)
            add_matrix(f"{block}.ffn_down{suffix}", *experts, width, inputs=inner)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


if __name__ == "__main__":
    main()
