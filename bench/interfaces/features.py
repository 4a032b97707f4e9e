"""The models, inputs and features that are timed."""

import base64
import io
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

import unmask
from bench.shapes import SHAPES, TINY_LLADA

Json = dict[str, Any]

DEMO = Path(unmask.__file__).parent / "demo" / "demo"  # every model has its tokenizer, with one token for each byte
CONTEXT = 32768


@dataclass(frozen=True)
class Size:
    requests: int
    prompt: int  # tokens
    answer: int


def sizes(scale: float) -> dict[str, Size]:
    return {
        "small": Size(1, 24, 32),
        "many": Size(round(100 * scale), 24, 32),
        "long": Size(1, round(700 * scale), round(600 * scale)),
    }


@dataclass(frozen=True)
class Model:
    """A shape for random weights. Its settings fix the number of steps, so that the work hardly depends on the text."""

    config: Json
    settings: Json
    options: Json = field(default_factory=dict)  # of the engine


SDAR = json.loads((DEMO / "config.json").read_text()) | {"max_position_embeddings": CONTEXT, "decoding_defaults": {}}
QWEN3 = SDAR | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
REASONING = json.loads((DEMO.parent / "demo-reasoning" / "config.json").read_text())["reasoning"]
FORMATS = ("int8", "fp8", "nvfp4")
BLOCKS = {"commit": "static", "block_size": 16, "steps": 4}
GEMMA = SHAPES["diffusion-gemma-small"]
SMALL_LAYERS = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
MODELS = {
    "sdar": Model(SDAR, BLOCKS),
    **{name: Model(SDAR, BLOCKS, {"quantization": name}) for name in FORMATS},
    "llada": Model(TINY_LLADA | {"max_sequence_length": CONTEXT, "vocab_size": 272}, BLOCKS | {"steps": 2}),
    "qwen3": Model(QWEN3, {}),
    "idlm": Model(SDAR | {"use_regular_causal": True}, {"block_size": 4}),
    "reasoner": Model(QWEN3 | {"reasoning": REASONING}, {"commit": "static", "steps": 2}),
    "gemma": Model(
        GEMMA
        | {
            "text_config": GEMMA["text_config"] | SMALL_LAYERS | {"vocab_size": 272, "num_experts": 4},
            "vision_config": SMALL_LAYERS
            | {"num_attention_heads": 1, "num_key_value_heads": 1, "pooling_kernel_size": 1},
            "boi_token_id": 256,
            "image_token_id": 260,
            "eoi_token_id": 257,
        },
        {"block_size": 32, "steps": 2, "confidence_threshold": 1e-30},
        {
            "chat_template": "{% for part in messages[-1].content %}"
            "{{ '<|answer|>' if part.type == 'image' else part.text or part }}{% endfor %}"
        },
    ),
}


@dataclass(frozen=True)
class Feature:
    name: str
    settings: Json = field(default_factory=dict)  # fields of `SamplingParams`
    kind: str = "generate"  # or chat, responses, stream, score, decide, infill
    fields: Callable[[str, Size], Json] = lambda text, size: {}  # the request's other fields, as the server names them
    model: str = "sdar"
    only: tuple[str, ...] = ()  # the interfaces that have it, if some that have its kind do not
    base: str = ""  # the model whose plain Python call it is compared with, if not its own

    def request(self, text: str, size: Size) -> Json:
        """The body of one HTTP request, from which the other interfaces take their arguments."""
        own = self.fields(text, size)
        if self.kind == "decide":
            return {"state": text} | own
        if self.kind == "score":
            return {"prompt": text} | own
        prompt = {"messages": [{"role": "user", "content": text}]} if self.kind == "chat" else {"prompt": text}
        drawn = {"max_tokens": size.answer, "ignore_eos": True, "temperature": 1.0, "seed": 0}
        request = prompt | drawn | MODELS[self.model].settings | self.settings | own
        return {name: value for name, value in request.items() if value is not None}


def random_text(rng: random.Random, length: int) -> str:
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz     ", k=length - 2)).join("a.")


def digits(size: Size) -> Json:
    """A schema whose answers are about as long as the plain one."""
    count = size.answer // 2 - 5
    value = {"type": "array", "items": {"enum": list(range(10))}, "minItems": count, "maxItems": count}
    return {"type": "object", "properties": {"a": value}, "required": ["a"], "additionalProperties": False}


def schema(text: str, size: Size) -> Json:
    form = {"json": digits(size), "disable_any_whitespace": True}
    return {"structured_outputs": form, "ignore_eos": None, "max_tokens": 2 * size.answer}


def tools(text: str, size: Size) -> Json:
    tool = {"type": "function", "function": {"name": "f", "parameters": digits(size)}}
    forced = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    no_whitespace = dict.fromkeys((197, 198, 201, 220), -100)  # or else random weights would write much of it
    return forced | {"ignore_eos": None, "max_tokens": 3 * size.answer + 64, "logit_bias": no_whitespace}


def turns(text: str, size: Size) -> Json:
    pieces = [text[start : start + 8] for start in range(0, len(text), 8)]
    roles = ["user", "assistant"] * len(pieces)
    return {"messages": [{"role": role, "content": piece} for role, piece in zip(roles, pieces, strict=False)]}


def response(text: str, size: Size) -> Json:
    return {"input": text, "max_output_tokens": size.answer, "prompt": None, "max_tokens": None}


def picture(text: str, size: Size) -> Json:
    file = io.BytesIO()
    Image.frombytes("RGB", (32, 24), random.Random(text).randbytes(32 * 24 * 3)).resize((640, 480)).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content}]}


def questions(text: str, size: Size) -> Json:
    choice = {"type": "choice", "criteria": {"a": None, "b": None}}
    return {"questions": {f"q{number}": choice for number in range(min(size.answer // 32, 64))}}


def continuation(text: str, size: Size) -> Json:
    """With as many samples of each block as the plain answer has steps."""
    return {"continuation": random_text(random.Random(0), size.answer), "samples": 4, "block_size": 16}


def suffix(text: str, size: Size) -> Json:
    return {"suffix": text[-12:], "max_tokens": 8, "ignore_eos": None}


def gaps(text: str, size: Size) -> Json:
    """As many masks as the plain answer has, in gaps of four."""
    return {"prompt": text + "a<gap:4>" * (size.answer // 4), "max_tokens": None, "ignore_eos": None}


WORDS = [random_text(random.Random(seed), 6) for seed in range(100)]
FEATURES = [
    *(Feature(f"plain {name}", model=name) for name in ("sdar", "llada", "qwen3", "gemma")),
    *(Feature(name, model=name, base="sdar") for name in FORMATS),
    Feature("chat", kind="chat"),
    Feature("chat of many turns", kind="chat", fields=turns, only=("python", "server", "batch")),
    Feature("responses", kind="responses", fields=response),
    Feature("stream", kind="stream"),
    Feature("stream drafts", kind="stream", fields=lambda text, size: {"stream_options": {"include_drafts": True}}),
    Feature("stream logprobs", {"logprobs": 5}, kind="stream"),
    Feature("n=4", {"n": 4}),
    Feature("logprobs", {"logprobs": 5}),
    Feature("trajectory", {"return_trajectory": True}),
    Feature("stop", {"stop": WORDS[:4]}),
    Feature("filters", {"top_k": 50, "top_p": 0.9, "min_p": 0.05}),
    Feature("penalties", {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5}),
    Feature("logit_bias", {"logit_bias": dict.fromkeys(range(200), 1.0)}),
    Feature("allowed_token_ids", {"allowed_token_ids": list(range(200))}),
    Feature("bad_words", {"bad_words": WORDS}),
    Feature("edits", {"edit_threshold": 0.9}),
    Feature("open blocks", {"max_open_blocks": 2}),
    Feature("delayed cache", {"approximate_cache": "delayed"}),
    Feature("schema", fields=schema),
    Feature("tools", kind="chat", fields=tools, only=("command", "server", "batch")),
    Feature("score", kind="score", fields=continuation),
    Feature("decide", kind="decide", fields=questions),
    Feature("prefix cache", {"approximate_cache": "prefix"}, model="llada"),
    Feature("dual cache", {"approximate_cache": "dual"}, model="llada"),
    Feature("guidance", {"cfg_scale": 1.0}, model="llada"),
    Feature("infill", kind="infill", fields=gaps, model="llada"),
    Feature("suffix", fields=suffix, model="llada", only=("server", "batch")),
    Feature("prompt_logprobs", {"prompt_logprobs": 5}, model="qwen3"),
    Feature("strides", model="idlm", base="qwen3"),
    Feature("thoughts", model="reasoner", base="qwen3"),
    Feature("image", kind="chat", fields=picture, model="gemma", only=("python", "server", "batch")),
]
