"""Write a checkpoint of SmolLM2's family, or of a BERT that embeds or ranks, as a GGUF for the quantizer, with NumPy.

Its matrices keep their type: NumPy takes longer to narrow them than all the rest takes.
"""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..errors import ModelError
from ..files import replacing
from ..progress import Progress
from .convert_projector import FAMILY, VISION_TENSORS
from .found import POOLING, PREPROCESSING
from .safetensors import STORED_TYPES, Tensor, settings_in, tensors_in

_UNUSED = rf"position_ids|^cls\.|{VISION_TENSORS}"
_RANKING_LAYERS = {"pooler.dense": "cls", "classifier": "cls.output"}  # with llama.cpp's names
_SMOLLM_SPLITTERS = ["Digits", "ByteLevel"]


def _is_smollm(config: dict[str, Any], tokenizer: dict[str, Any]) -> bool:
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    splitters = [step["type"] for step in steps]
    return config.get("model_type") == "llama" and not config.get("rope_scaling") and splitters == _SMOLLM_SPLITTERS


def _is_uncased_bert(config: dict[str, Any], tokenizer: dict[str, Any]) -> bool:
    uncased = bool((tokenizer.get("normalizer") or {}).get("lowercase"))
    return config.get("model_type") == "bert" and uncased and tokenizer["model"]["type"] == "WordPiece"


def check_convertible(folder: Path, name: str) -> None:
    """Needs only the small files, so that a refusal comes before the weights are downloaded."""
    config = _text_config(folder)
    tokenizer = settings_in(folder, "tokenizer.json")
    pooling_bert = _is_uncased_bert(config, tokenizer) and _pooling(folder)
    if not (_is_smollm(config, tokenizer) or pooling_bert):
        raise ModelError(
            f"{name} is neither of the SmolLM2 family, with SmolVLM, nor an uncased BERT that embeds or ranks, "
            "the only ones that we convert; name a GGUF of it instead"
        )


def _ranks(config: dict[str, Any]) -> bool:
    """A classifier with one output, as sentence-transformers' cross-encoders are."""
    return config.get("architectures") == ["BertForSequenceClassification"] and len(config.get("id2label", ())) == 1


def _pooling(folder: Path) -> gguf.PoolingType | None:
    if _ranks(settings_in(folder, "config.json")):
        return gguf.PoolingType.RANK
    config = settings_in(folder, POOLING) if (folder / POOLING).exists() else {}
    kinds = {"mean_tokens": gguf.PoolingType.MEAN, "cls_token": gguf.PoolingType.CLS}
    return next((kind for key, kind in kinds.items() if config.get(f"pooling_mode_{key}")), None)


def sees(folder: Path) -> bool:
    return settings_in(folder, "config.json").get("model_type") == FAMILY and (folder / PREPROCESSING).exists()


def _text_config(folder: Path) -> dict[str, Any]:
    config = settings_in(folder, "config.json")
    return dict(config["text_config"]) if sees(folder) else config


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def _respelled_piece(text: str) -> str:
    """WordPiece marks the pieces that go on with a word, and llama.cpp those that start one."""
    return text.removeprefix("##") if text.startswith("##") else f"\u2581{text}"


def _add_bert(writer: gguf.GGUFWriter, config: dict[str, Any], folder: Path) -> None:
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(value=False)
    writer.add_pooling_type(_pooling(folder) or gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    tokenizer = settings_in(folder, "tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    special = {added["content"] for added in tokenizer["added_tokens"]}
    texts = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([text if text in special else _respelled_piece(text) for text in texts])
    writer.add_token_types([gguf.TokenType.CONTROL if text in special else gguf.TokenType.NORMAL for text in texts])
    for role, text in {"bos": "CLS", "sep": "SEP", "unk": "UNK", "pad": "PAD", "mask": "MASK"}.items():
        getattr(writer, f"add_{role}_token_id")(ids[f"[{text}]"])


def _add_llama(writer: gguf.GGUFWriter, config: dict[str, Any], folder: Path) -> None:
    _add_tokenizer(
        writer,
        settings_in(folder, "tokenizer.json"),
        settings_in(folder, "tokenizer_config.json"),
        config["vocab_size"],
    )
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], settings: dict[str, Any], size: int) -> None:
    ids = dict(tokenizer["model"]["vocab"])
    kinds = dict.fromkeys(ids.values(), gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        ids[added["content"]] = added["id"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    texts = {token: text for text, token in ids.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(token, f"[PAD{token}]") for token in range(size)])
    writer.add_token_types([kinds.get(token, gguf.TokenType.UNUSED) for token in range(size)])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    for role in ("bos", "eos", "pad", "unk"):
        if text := settings.get(f"{role}_token"):
            getattr(writer, f"add_{role}_token_id")(ids[text if isinstance(text, str) else text["content"]])
    writer.add_add_bos_token(value=False)
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)


def _widened(name: str, tensor: Tensor) -> bool:
    """Whether llama.cpp needs it in F32."""
    return len(tensor.shape) == 1 or "position_embeddings" in name or "token_type_embeddings" in name


def _label(key: str, names: Any) -> str:
    layer, _, kind = key.removeprefix("bert.").replace("text_model.", "").rpartition(".")
    return f"{_RANKING_LAYERS.get(layer) or names.get_name(layer)}.{kind}"


def _converted(name: str, tensor: Tensor, config: dict[str, Any]) -> np.ndarray:
    values = tensor.as_float32() if _widened(name, tensor) else tensor.stored()
    # llama.cpp rotates neighbouring pairs of a head, where the checkpoint pairs its two halves.
    for projection, heads in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
        if projection in name:
            return values.reshape(config[heads], 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    return values


def convert(folder: Path, destination: Path, name: str, progress: Progress) -> None:
    """Of a model that sees, only the half that writes."""
    config = _text_config(folder)
    unused = _UNUSED if _ranks(config) else rf"{_UNUSED}|pooler\."
    tensors = {key: tensor for key, tensor in tensors_in(folder).items() if not re.search(unused, key)}
    is_bert = config["model_type"] == "bert"
    architecture = gguf.MODEL_ARCH.BERT if is_bert else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    add_family = _add_bert if is_bert else _add_llama
    with replacing(destination) as unfinished:
        writer = gguf.GGUFWriter(unfinished, config["model_type"])
        writer.add_name(name)
        _add_architecture(writer, config)
        add_family(writer, config, folder)
        for key, tensor in tensors.items():
            kind = "F32" if _widened(key, tensor) else tensor.kind
            stored = np.dtype(STORED_TYPES[kind])
            size = int(np.prod(tensor.shape)) * stored.itemsize
            writer.add_tensor_info(_label(key, names), tensor.shape, stored, size, gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        # One tensor at a time, so that a small device converts a model larger than its memory.
        for done, (key, tensor) in enumerate(tensors.items(), 1):
            writer.write_tensor_data(_converted(key, tensor, config))
            progress(done, len(tensors))
        writer.close()
