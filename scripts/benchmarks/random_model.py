"""Write a GGUF of random weights in a real model's shapes, for timing. Its text is noise."""

from dataclasses import dataclass, replace
from pathlib import Path

import click
import gguf
import numpy as np

from edge_smcsd.files import replacing
from edge_smcsd.llama.kernels.product import FORMATS, random_weights

HEADS = 32
HEAD_SIZE = 128


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    kv_heads: int
    inner: int  # the feed-forward's width
    experts: int = 0
    used_experts: int = 0  # by a token
    vocabulary: int = 151_936


SHAPES = {
    "qwen3-4b": Shape("qwen3", layers=36, width=2560, kv_heads=8, inner=9728),
    "qwen3-30b-a3b": Shape("qwen3moe", layers=48, width=2048, kv_heads=4, inner=768, experts=128, used_experts=8),
}


def write_metadata(writer: gguf.GGUFWriter, shape: Shape, kind: str) -> None:
    numbers = {
        "block_count": shape.layers,
        "context_length": 32768,
        "embedding_length": shape.width,
        "vocab_size": shape.vocabulary,
        "feed_forward_length": shape.inner,
        "attention.head_count": HEADS,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
    }
    if shape.experts:
        numbers["expert_count"] = shape.experts
        numbers["expert_used_count"] = shape.used_experts
        numbers["expert_feed_forward_length"] = shape.inner
    for key, value in numbers.items():
        writer.add_uint32(f"{shape.architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_file_type(next(one for one in gguf.LlamaFileType if one.name.startswith(f"MOSTLY_{kind}")))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([f"t{i}" for i in range(shape.vocabulary)])
    writer.add_token_merges(["t 1"])


def write_tensors(writer: gguf.GGUFWriter, shape: Shape, kind: str) -> None:
    rng = np.random.default_rng(0)

    def add(name: str, values: np.ndarray) -> None:
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))

    def add_matrix(name: str, *outputs: int, inputs: int = shape.width, kind: str = kind) -> None:
        stored = random_weights(rng, kind, int(np.prod(outputs)), inputs).reshape(*outputs, -1)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[kind])

    stacked = [shape.experts] if shape.experts else []
    suffix = "_exps" if shape.experts else ""
    add_matrix("token_embd", shape.vocabulary, kind="Q6_K")
    add("output_norm", np.ones(shape.width))
    for layer in range(shape.layers):
        block = f"blk.{layer}"
        # Small norms keep each token's own embedding on top, so that tokens choose their experts independently.
        for name in ("attn", "ffn"):
            add(f"{block}.{name}_norm", np.full(shape.width, 1e-4))
        for name in "qk":
            add(f"{block}.attn_{name}_norm", np.ones(HEAD_SIZE))
        for name, heads in (("q", HEADS), ("k", shape.kv_heads), ("v", shape.kv_heads)):
            add_matrix(f"{block}.attn_{name}", heads * HEAD_SIZE)
        add_matrix(f"{block}.attn_output", shape.width, inputs=HEADS * HEAD_SIZE)
        if shape.experts:
            add(f"{block}.ffn_gate_inp", rng.normal(0, 200, (shape.experts, shape.width)))
        for name in ("gate", "up"):
            add_matrix(f"{block}.ffn_{name}{suffix}", *stacked, shape.inner)
        add_matrix(f"{block}.ffn_down{suffix}", *stacked, shape.width, inputs=shape.inner)


@click.command(help=__doc__)
@click.argument("name", metavar="SHAPE", type=click.Choice(list(SHAPES)))
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--type", "kind", type=click.Choice(list(FORMATS)), default="Q4_K", show_default=True)
@click.option("--layers", type=int, help="Fewer than the model's, to fit in memory. The vocabulary shrinks in step.")
def main(name: str, path: Path, kind: str, layers: int | None) -> None:
    shape = SHAPES[name]
    if layers:
        vocabulary = shape.vocabulary * layers // shape.layers
        shape = replace(shape, layers=layers, vocabulary=vocabulary - vocabulary % 32)
    with replacing(path) as unfinished:
        writer = gguf.GGUFWriter(unfinished, shape.architecture, use_temp_file=True)
        write_metadata(writer, shape, kind)
        write_tensors(writer, shape, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


if __name__ == "__main__":
    main()
