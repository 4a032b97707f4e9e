"""SmolLM2-135M's perplexity with and without NVFP4, beside transformers': python -m bench.quality.perplexity

The text is the Python language reference that ships with the interpreter, so nothing but the model is downloaded.
"""

import math
import platform
from pydoc_data.topics import topics

import torch
import transformers

from bench.workloads import SMOLLM
from unmask import LLM, SamplingParams

TOPICS = ("objects", "naming", "exceptions", "class", "import", "function", "try", "typesmapping")
LENGTH = 512


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    texts = [tokenizer.encode(topics[topic])[:LENGTH] for topic in TOPICS]
    count = sum(len(ids) - 1 for ids in texts)
    print(f"{count} tokens of the Python {platform.python_version()} language reference")

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    with torch.inference_mode():
        loss = sum(model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item() * (len(ids) - 1) for ids in texts)
    print(f"transformers, float32  {math.exp(loss / count):.3f}")

    for quantization in (None, "nvfp4"):
        llm = LLM(SMOLLM, dtype="float32", quantization=quantization)
        outputs = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        pairs = (zip(o.prompt_token_ids[1:], o.prompt_logprobs[1:], strict=True) for o in outputs)
        loss = -sum(entry[token].logprob for text in pairs for token, entry in text)
        print(f"unmask, {quantization or 'float32':<14} {math.exp(loss / count):.3f}")


if __name__ == "__main__":
    main()
