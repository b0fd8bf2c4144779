"""Downloads SmolLM2-135M-Instruct (Apache-2.0) and writes it, unquantised, to a GGUF file.

It runs in an environment of its own, with the packages in converter.txt.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors
from gguf import MODEL_ARCH, GGUFWriter, SpecialVocab, TensorNameMap, TokenType
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
SHAPE = {
    "hidden_size": GGUFWriter.add_embedding_length,
    "intermediate_size": GGUFWriter.add_feed_forward_length,
    "max_position_embeddings": GGUFWriter.add_context_length,
    "num_attention_heads": GGUFWriter.add_head_count,
    "num_hidden_layers": GGUFWriter.add_block_count,
    "num_key_value_heads": GGUFWriter.add_head_count_kv,
    "rms_norm_eps": GGUFWriter.add_layer_norm_rms_eps,
    "rope_theta": GGUFWriter.add_rope_freq_base,
}


def add_tokenizer(writer, folder):
    described = json.loads((folder / "tokenizer.json").read_bytes())
    by_id = {number: text for text, number in described["model"]["vocab"].items()}
    types = [TokenType.NORMAL] * len(by_id)
    for added in described["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(types)
    SpecialVocab(folder, load_merges=True).add_to_gguf(writer)  # and the model's chat template


def add_weights(writer, folder, config):
    names = TensorNameMap(MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in sorted(safetensors.deserialize((folder / FILES[1]).read_bytes())):
        assert tensor["dtype"] == "BF16", f"{name} is {tensor['dtype']}"
        upper_halves = np.frombuffer(tensor["data"], "<u2").astype(np.uint32)
        values = (upper_halves << 16).view(np.float32).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values[interleaved(len(values), head)]
        writer.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", values)


def interleaved(rows, head):
    """Rotary positions pair a head's rows i and i + head/2. GGUF has each pair side by side."""
    half = head // 2
    firsts = (start + row for start in range(0, rows, head) for row in range(half))
    return [row for first in firsts for row in (first, first + half)]


def convert(target):
    folder = Path(snapshot_download(MODEL, allow_patterns=FILES))
    config = json.loads((folder / "config.json").read_bytes())
    writer = GGUFWriter(target, "llama")
    for key, add in SHAPE.items():
        add(writer, config[key])
    add_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(sys.argv[1])
