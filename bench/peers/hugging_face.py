"""transformers as a peer, in float32: a padded batch through `generate`, or continuous batching."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from bench.peers.smollm import Generate, Tokens


@contextmanager
def open_peer(folder: Path, way: str) -> Iterator[Generate]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    never = model.config.vocab_size  # as the stop id, so that every answer runs to its length

    def settings(count: int) -> GenerationConfig:
        return GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=never, pad_token_id=0)

    def padded(prompts: Tokens, count: int) -> Tokens:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        return model.generate(ids, settings(count), attention_mask=mask.long())[:, width:].tolist()

    def continuous(prompts: Tokens, count: int) -> Tokens:
        # A cache that just fits: by default each call would first fill most of the machine's memory.
        pages = sum((len(prompt) + count) // 32 + 2 for prompt in prompts)
        batching = ContinuousBatchingConfig(page_size=32, num_blocks=2 * pages, max_batch_tokens=512)
        outputs = model.generate_batch(prompts, settings(count), batching, warmup=False).values()
        answers = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
        return [answers[tuple(prompt)] for prompt in prompts]

    yield padded if way == "generate" else continuous
