"""Converts SmolLM3's bfloat16 safetensors to a 4-bit GGUF file, using numpy only."""

import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

_BATCH_ROW_COUNT = 2048  # Converting the embeddings in one batch would use 1 GB of float32.


def convert_model(directory: Path, output_path: Path, on_progress: Callable[[float], None]) -> None:
    config = json.loads((directory / "config.json").read_bytes())
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.SMOLLM3, config["num_hidden_layers"])
    tensors: dict[str, LocalTensor] = {}
    for shard_path in sorted(directory.glob("*.safetensors")):
        for source_name, tensor in SafetensorsLocal(shard_path).tensors.items():
            gguf_name = name_map[source_name.removesuffix(".weight")]
            tensors[f"{gguf_name}.weight"] = tensor
    with closing(gguf.GGUFWriter(output_path, "smollm3")) as writer:
        _write_model_metadata(writer, config)
        _write_tokenizer_metadata(writer, config, json.loads((directory / "tokenizer.json").read_bytes()))
        for name, tensor in tensors.items():
            quantization = _select_quantization(name, tensor)
            byte_count = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, quantization)))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), byte_count, quantization)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        converted_bytes = 0
        total_bytes = sum(tensor.data_range.size for tensor in tensors.values())
        for name, tensor in tensors.items():
            writer.write_tensor_data(_quantize_tensor(name, tensor, config))
            converted_bytes += tensor.data_range.size
            on_progress(converted_bytes / total_bytes)


def _select_quantization(name: str, tensor: LocalTensor) -> GGMLQuantizationType:
    if len(tensor.shape) == 1:
        return GGMLQuantizationType.F32
    return GGMLQuantizationType.Q8_0 if name == "token_embd.weight" else GGMLQuantizationType.Q4_0


def _quantize_tensor(name: str, tensor: LocalTensor, config: dict[str, Any]) -> NDArray[Any]:
    rows = np.asarray(tensor.mmap_bytes()).view(np.uint16).reshape(-1, tensor.shape[-1])
    if name.endswith(("attn_q.weight", "attn_k.weight")):
        # Rotary embeddings pair rows from the two halves of a head in the source, but adjacent rows in llama.cpp.
        half_head_size = config["hidden_size"] // config["num_attention_heads"] // 2
        rows = rows.reshape(-1, 2, half_head_size, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
    batches = []
    for start in range(0, len(rows), _BATCH_ROW_COUNT):
        # A bfloat16 is the upper half of a float32.
        floats = (rows[start : start + _BATCH_ROW_COUNT].astype(np.uint32) << 16).view(np.float32)
        batches.append(gguf.quantize(floats, _select_quantization(name, tensor)))
    return np.concatenate(batches)


def _write_model_metadata(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _write_tokenizer_metadata(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    tokens = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for added_token in tokenizer["added_tokens"]:
        # llama.cpp omits control tokens from the output, so <tool_call> must be USER_DEFINED.
        token_type = gguf.TokenType.CONTROL if added_token["special"] else gguf.TokenType.USER_DEFINED
        tokens[added_token["id"]] = (added_token["content"], token_type)
    token_texts, token_types = zip(*(tokens[index] for index in range(config["vocab_size"])), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smaug-bpe")
    writer.add_token_list(token_texts)
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
