"""Writes a tiny random DiffusionGemma, in the published config's spelling, with all that chat and images need."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import DATA

PUBLISHED = DATA / "diffusion_gemma"
WINDOW, CANVAS, STEPS = 8, 8, 4
SPECIAL = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
SPECIAL += ["<|image>", "<|image|>", "<image|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>"]
SPECIAL += ["<|tool_response>", "<tool_response|>", '<|"|>']
ID = {token: number for number, token in enumerate(SPECIAL)}
VOCABULARY = len(SPECIAL) + 256  # then one token for each byte
STOP_IDS = [ID["<eos>"], ID["<turn|>"], ID["<|tool_response>"]]

TEMPLATE = """\
{{- '<bos>' -}}
{%- if enable_thinking or tools -%}
  {{- '<|turn>system\\n' + ('<|think|>' if enable_thinking else '') -}}
  {%- for tool in tools or [] -%}{{- '<|tool>declaration:' + tool.function.name + '<tool|>' -}}{%- endfor -%}
  {{- '<turn|>\\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '<|turn>' + ('model' if message.role == 'assistant' else message.role) + '\\n' -}}
  {%- for call in message.tool_calls or [] -%}
    {{- '<|tool_call>call:' + call.function.name + (call.function.arguments | tojson) + '<tool_call|>' -}}
  {%- endfor -%}
  {%- if message.role == 'tool' -%}{{- '<|tool_response>' + message.content + '<tool_response|>' -}}
  {%- elif message.content is string -%}{{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}{{- '<|image|>' if part.type == 'image' else part.text -}}{%- endfor -%}
  {%- endif -%}
  {{- '<turn|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|turn>model\\n' + ('' if enable_thinking else '<|channel>thought\\n<channel|>') -}}
{%- endif -%}
"""


def published(name):
    return json.loads((PUBLISHED / f"{name}.json").read_text())


def tiny_config(**text):
    config = published("config")
    config["text_config"] |= {
        "dtype": "float32",
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_global_key_value_heads": 1,
        "global_head_dim": 32,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "sliding_window": WINDOW,
        "max_position_embeddings": 2048,
    } | text
    config["vision_config"] |= {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "global_head_dim": 16,
        "patch_size": 2,
        "position_embedding_size": 256,
    }
    ids = {"boi_token_id": ID["<|image>"], "image_token_id": ID["<|image|>"], "eoi_token_id": ID["<image|>"]}
    return config | ids | {"dtype": "float32", "canvas_length": CANVAS, "eos_token_id": STOP_IDS[:2]}


def build(folder, seed=0, dtype=torch.float32, **text):
    """Returns the folder. `text` changes keys of the config's `text_config`. An image takes up to 70 tokens."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(**text)
    files = {
        "config": config,
        "generation_config": published("generation_config")
        | {"eos_token_id": STOP_IDS, "max_denoising_steps": STEPS, "max_new_tokens": 2 * CANVAS},
        "tokenizer_config": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
        "processor_config": {"image_processor": {"patch_size": 2, "pooling_kernel_size": 3, "max_soft_tokens": 70}},
    }
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    byte_tokenizer(SPECIAL).save(str(folder / "tokenizer.json"))
    save_file({name: t.to(dtype) for name, t in _weights(config, seed).items()}, folder / "model.safetensors")
    return folder


def byte_tokenizer(special, ordinary=()):
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", ID["<bos>"])])
    return tokenizer


def picture(seed=0, size=(60, 40)):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    """Of a PIL image, or of a file's bytes."""
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else encoded(image)).decode()


def _weights(config, seed):
    """transformers gives the names and shapes. Norms and scalars are random, so that a mix-up of any two shows."""
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    with torch.device("meta"):
        model = DiffusionGemmaForBlockDiffusion(DiffusionGemmaConfig(**json.loads(json.dumps(config))))
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, empty in sorted(model.state_dict().items()):
        shared = name == "lm_head.weight" or (".language_model." in name and not name.endswith("layer_scalar"))
        if not shared:
            values = torch.randn(empty.shape, generator=generator)
            weights[name] = 1 + 0.2 * values if empty.ndim == 1 else values * empty.shape[-1] ** -0.5
    for name in weights:
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            weights[name] *= 0.6  # attention is not scaled, and would be too sharp to compare
        elif name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            weights[name] *= 2  # or else the tied head would only repeat each row's own token
    weights["model.decoder.norm.weight"] *= 2  # some positions are then sure and others not
    weights["model.decoder.self_conditioning.down_proj.weight"] *= 0.3  # or else rounding grows from step to step
    return weights
