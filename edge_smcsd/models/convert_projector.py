"""Write the vision half of a checkpoint of SmolVLM's family as a projector, with its matrices in Q8_0."""

import re
from pathlib import Path
from typing import Any

import gguf

from ..files import replacing
from .found import PREPROCESSING
from .safetensors import settings_in, tensors_in

FAMILY = "idefics3"
VISION_TENSORS = r"\.(vision_model|connector)\."
# What transformers assumes where a checkpoint is silent.
_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "layer_norm_eps": 1e-6}


def _add_settings(writer: gguf.GGUFWriter, config: dict[str, Any], pictures: dict[str, Any]) -> None:
    vision = _DEFAULTS | config["vision_config"]
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_clip_has_vision_encoder(value=True)
    writer.add_clip_projector_type(FAMILY)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(value=True)
    writer.add_vision_image_mean(pictures["image_mean"])
    writer.add_vision_image_std(pictures["image_std"])
    writer.add_vision_preproc_image_size(pictures["size"]["longest_edge"])


def convert_projector(folder: Path, destination: Path) -> None:
    config = settings_in(folder, "config.json")
    layers = (_DEFAULTS | config["vision_config"])["num_hidden_layers"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0]
    with replacing(destination) as unfinished:
        writer = gguf.GGUFWriter(unfinished, "clip")
        _add_settings(writer, config, settings_in(folder, PREPROCESSING))
        for name, tensor in tensors_in(folder).items():
            if not re.search(VISION_TENSORS, name):
                continue
            is_matrix = len(tensor.shape) == 2 and ".embeddings." not in name and tensor.shape[1] % block == 0
            kind = gguf.GGMLQuantizationType.Q8_0 if is_matrix else gguf.GGMLQuantizationType.F32
            label = names.get_name(name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(label, gguf.quantize(tensor.as_float32(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
