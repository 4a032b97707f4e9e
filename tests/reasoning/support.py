"""A tiny autoregressive chat model, with any template, that can be made to say anything."""

import json

from tests.diffusion_gemma import tiny
from tests.support import SDAR, edited_copy, tiny_llm
from unmask.mixins import SamplerMixin

TURNS = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<|turn>assistant\n' }}{% endif %}"
)


def chat_model(tmp_path, template, tags_are_tokens=False):
    folder = edited_copy(SDAR, tmp_path / "model", {"model_type": "qwen3", "architectures": None})
    tokenizer = tiny.byte_tokenizer(tiny.SPECIAL[:5], ["<think>", "</think>"] if tags_are_tokens else ())
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def reciting(folder, text):
    """An LLM that writes at each position the token that `text` has there."""

    class Recite(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            output.tokens[:] = [ids[min(position, len(ids) - 1)] for position in batch.positions]

    llm = tiny_llm(folder, max_model_len=512, sampler_mixins=[Recite])
    ids = llm.prompts.encode(text, add_special_tokens=False)
    return llm
