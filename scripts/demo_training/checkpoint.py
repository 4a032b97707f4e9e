"""The tokenizer and network of a built-in model, and the folder that holds them."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import Qwen3Config, Qwen3ForCausalLM

PAD, END, MASK, ANSWER = "<|endoftext|>", "<|im_end|>", "<|MASK|>", "<|answer|>"
# The usual roles' headers are one token each, to keep chats short. Any other role is spelled out after <|im_start|>.
HEADERS = {role: f"<|im_start|>{role}\n" for role in ("system", "user", "assistant")}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CONTEXT = 512
# SDAR's layers are Qwen3's. A small rope_theta leaves more frequencies that tell neighbouring characters apart.
NETWORK = {
    "vocab_size": 272,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000.0,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": False,
}


def build_tokenizer() -> Tokenizer:
    """One token per byte, then the special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([PAD, "<|im_start|>", END, MASK, ANSWER, *HEADERS.values()])
    return tokenizer


def build_network(shape: Mapping[str, object]) -> Qwen3ForCausalLM:
    network = Qwen3ForCausalLM(Qwen3Config.from_dict({**shape, "use_cache": False}))
    for name, weight in network.named_parameters():
        if "embed_tokens" in name:
            torch.nn.init.normal_(weight, std=0.5)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            torch.nn.init.constant_(weight, 1.4)  # at 1, normalised scores are too flat to single out one position
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            torch.nn.init.zeros_(weight)
        elif name.endswith("_proj.weight"):
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return network


def save(folder: Path, network: Qwen3ForCausalLM, tokenizer: Tokenizer, extra_config: Mapping[str, object]) -> None:
    """config.json is that of an SDAR of the shape `NETWORK`, but for what `extra_config` says."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: weight.to(torch.bfloat16) for name, weight in network.state_dict().items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    end, pad = tokenizer.token_to_id(END), tokenizer.token_to_id(PAD)
    documents = {
        "config.json": {
            "architectures": ["SDARForCausalLM"],
            "model_type": "sdar",
            **NETWORK,
            "eos_token_id": end,
            "torch_dtype": "bfloat16",
            **extra_config,
        },
        "generation_config.json": {"eos_token_id": [end, pad], "pad_token_id": pad},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": None,
            "eos_token": END,
            "pad_token": PAD,
            "mask_token": MASK,
            "chat_template": CHAT_TEMPLATE,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": CONTEXT,
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
