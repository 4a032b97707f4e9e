"""Block diffusion in the engine, against a batched, KV-cached loop over transformers' Qwen3.

Both run the same random weights in the small SDAR's shape, in float32 on the CPU, under the static rule.
"""

import argparse
import random
import tempfile
import time
from itertools import groupby
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import DynamicCache, Qwen3Config, Qwen3ForCausalLM

from bench.shapes import SMALL_SDAR, model_folder
from bench.timing import hardware
from unmask import LLM, SamplingParams

BLOCK, PER_STEP, NEW_TOKENS = 4, 2, 64


def prefilled(model: Qwen3ForCausalLM, prefixes: list[list[int]]) -> DynamicCache:
    """Only neighbours of one length share a batch, so that no padding is computed. KV is then padded on the left."""
    caches, longest = [], max(map(len, prefixes))
    for length, batch in groupby(prefixes, len):
        blocks, cache = torch.arange(length) // BLOCK, DynamicCache(config=model.config)
        caches.append(cache)
        model.model(torch.tensor(list(batch)), (blocks <= blocks[:, None])[None, None], None, cache)
    joined = DynamicCache(config=model.config)
    for index, layers in enumerate(zip(*(cache.layers for cache in caches), strict=True)):
        kinds = [layer.keys for layer in layers], [layer.values for layer in layers]
        joined.update(*(torch.cat([F.pad(t, (0, 0, longest - t.shape[2], 0)) for t in kind]) for kind in kinds), index)
    return joined


@torch.inference_mode()
def cached_loop(
    model: Qwen3ForCausalLM, prompts: list[list[int]], mask_id: int, new_tokens: int = NEW_TOKENS
) -> tuple[list[list[int]], int]:
    """The new tokens and the forwards taken. All requests go in one batch, a finished block is stored by the next
    one's first forward, and the head runs only on masked rows."""
    starts = [len(prompt) // BLOCK * BLOCK for prompt in prompts]
    cache = prefilled(model, [prompt[:start] for prompt, start in zip(prompts, starts, strict=True)])
    width, offset, forwards = new_tokens + BLOCK * any(len(prompt) % BLOCK for prompt in prompts), max(starts), 0
    tokens = torch.tensor([(prompt[s:] + [mask_id] * width)[:width] for prompt, s in zip(prompts, starts, strict=True)])
    origins = torch.tensor(starts)[:, None]
    for end in range(BLOCK, width + 1, BLOCK):
        block = tokens[:, end - BLOCK : end]
        while (masked := block == mask_id).any():
            rows, keys = torch.arange(cache.get_seq_length() - offset, end), torch.arange(-offset, end)
            visible = (keys // BLOCK <= rows[:, None] // BLOCK) & (keys >= -origins)[:, None]
            hidden = model.model(tokens[:, rows], visible[:, None], origins + rows, cache).last_hidden_state
            cache.crop(-BLOCK)
            forwards += int(masked.any(1).sum())
            probabilities = model.lm_head(hidden[:, -BLOCK:][masked]).float().softmax(-1)
            probabilities[:, mask_id] = 0
            confidence, best = torch.full(block.shape, -1.0), block.clone()
            confidence[masked], best[masked] = probabilities.max(-1)
            kept = confidence.argsort(descending=True, stable=True)[:, :PER_STEP]
            block.scatter_(1, kept, best.gather(1, kept))
    return [row[len(p) % BLOCK :][:new_tokens] for row, p in zip(tokens.tolist(), prompts, strict=True)], forwards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    count = parser.parse_args().requests
    torch.manual_seed(0)
    rng = random.Random(0)
    prompts = [[rng.randrange(32000) for _ in range(rng.randint(32, 256))] for _ in range(count)]
    model = Qwen3ForCausalLM(Qwen3Config(**SMALL_SDAR | {"model_type": "qwen3"})).eval()
    with tempfile.TemporaryDirectory() as scratch:
        model.bfloat16().save_pretrained(scratch)  # as published weights are stored
        weights = model.state_dict()
        tokens = {"mask_token_id": SMALL_SDAR["vocab_size"] - 1, "eos_token_id": []}  # there is no tokenizer
        llm = LLM(model_folder(SMALL_SDAR | tokens, Path(scratch)), device="cpu", enable_prefix_caching=False)
    model = Qwen3ForCausalLM(model.config).float().eval()  # the cast above also rounded the rotary frequencies
    model.load_state_dict(weights)
    mask_id = llm.engine.scheme.mask_id
    params = SamplingParams(
        max_tokens=NEW_TOKENS, temperature=0, commit="static", block_size=BLOCK, steps=BLOCK // PER_STEP
    )
    llm.generate(prompts[0], params, use_tqdm=False)
    cached_loop(model, prompts[:1], mask_id)

    started = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    ours = time.perf_counter() - started
    expected, their_forwards = cached_loop(model, prompts, mask_id)
    theirs = time.perf_counter() - started - ours

    tokens = count * NEW_TOKENS
    print(f"{hardware()}; {count} requests, {sum(map(len, prompts))} prompt tokens, {tokens} new tokens\n")
    print("| | seconds | tokens/s | tokens per forward of a request |\n|---|---|---|---|")
    for name, seconds, forwards in (
        ("transformers, batched", theirs, their_forwards),
        ("unmask", ours, sum(output.metrics.forwards for output in outputs)),
    ):
        print(f"| {name} | {seconds:.1f} | {tokens / seconds:.0f} | {tokens / forwards:.2f} |")
    same = sum(output.outputs[0].token_ids == ids for output, ids in zip(outputs, expected, strict=True))
    print(f"\nunmask is {theirs / ours:.1f}x as fast; {same} of {count} answers are the same token for token")


if __name__ == "__main__":
    main()
