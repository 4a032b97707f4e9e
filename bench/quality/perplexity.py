"""SmolLM2-135M's perplexity in each format, beside transformers' and llama.cpp's: python -m bench.quality.perplexity

The text is the Python language reference that ships with the interpreter, so nothing but the model is downloaded.
llama.cpp's ways need `gguf` and `llama-cpp-python`, and are made by its own quantizer.
"""

import argparse
import math
import platform
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from bench.workloads import SMOLLM
from unmask import LLM, SamplingParams
from unmask.models.loading.folder import ModelFolder

TOPICS = ("objects", "naming", "exceptions", "class", "import", "function", "try", "typesmapping")
LENGTH = 512
FORMATS = ("int8", "fp8", "fp8_block", "nvfp4")
OURS: dict[str, dict[str, Any]] = {
    "float32": {},
    **{name: {"quantization": name} for name in FORMATS},
    **{f"{name}+activations": {"quantization": name, "quantize_activations": True} for name in FORMATS},
    "fp8-kv": {"kv_cache_dtype": "fp8", "backend": "reference"},
}
WAYS = ("transformers", *OURS, "Q8_0", "Q4_0")


def transformers_logits(texts: list[list[int]]) -> Iterator[Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).requires_grad_(False)
    return (model(torch.tensor([ids])).logits[0] for ids in texts)


def llama_cpp_logits(texts: list[list[int]], way: str) -> Iterator[Tensor]:
    import llama_cpp

    from bench.peers.llama_cpp import quantized, write_gguf

    folder = ModelFolder.find(SMOLLM)
    folder.fetch_weights()
    with TemporaryDirectory() as scratch:
        write_gguf(folder.path, whole := Path(scratch, "whole.gguf"), half=False)
        threads = torch.get_num_threads()
        options = {"n_ctx": LENGTH, "n_threads_batch": threads, "logits_all": True, "verbose": False}
        with closing(llama_cpp.Llama(str(quantized(whole, way)), **options)) as model:
            for ids in texts:
                model.reset()
                model.eval(ids)
                yield torch.tensor(model.scores[: len(ids)])


def total_loss(texts: list[list[int]], way: str) -> float:
    if way in OURS:
        with LLM(SMOLLM, dtype="float32", **OURS[way]) as llm:
            outputs = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        pairs = (zip(o.prompt_token_ids[1:], o.prompt_logprobs[1:], strict=True) for o in outputs)
        return -sum(entry[token].logprob for text in pairs for token, entry in text)
    logits = transformers_logits(texts) if way == "transformers" else llama_cpp_logits(texts, way)
    scored = zip(logits, texts, strict=True)
    return sum(F.cross_entropy(rows[:-1], torch.tensor(ids[1:]), reduction="sum").item() for rows, ids in scored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    ways = parser.parse_args().ways
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    texts = [tokenizer.encode(topics[topic])[:LENGTH] for topic in TOPICS]
    count = sum(len(ids) - 1 for ids in texts)
    print(f"{count} tokens of the Python {platform.python_version()} language reference")
    for way in ways:
        print(f"{way:<18} {math.exp(total_loss(texts, way) / count):.3f}", flush=True)


if __name__ == "__main__":
    main()
