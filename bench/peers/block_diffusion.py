"""Block diffusion in the engine, against a KV-cached loop over transformers' Qwen3 that takes one request at a time.

Both run the same random weights in the small SDAR's shape, in float32 on the CPU, under the static rule.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch
from transformers import DynamicCache, Qwen3Config, Qwen3ForCausalLM

from bench.shapes import SMALL_SDAR, model_folder
from bench.timing import hardware
from unmask import LLM, SamplingParams

BLOCK, PER_STEP, NEW_TOKENS = 4, 2, 64


@torch.inference_mode()
def cached_loop(model: Qwen3ForCausalLM, prompt: list[int], mask_id: int) -> tuple[list[int], int]:
    """The new tokens and the forwards taken. As in SDAR's own script, a finished block is stored by a forward of its
    own; unlike there, the head runs only on masked rows."""
    end = len(prompt) + NEW_TOKENS
    positions = torch.arange(end + -end % BLOCK)
    visible = positions[None, :] // BLOCK <= positions[:, None] // BLOCK
    tokens = torch.tensor(prompt + [mask_id] * (len(positions) - len(prompt)))
    cache, forwards = DynamicCache(config=model.config), 0

    def run(start: int, stop: int) -> torch.Tensor:
        nonlocal forwards
        forwards += 1
        mask = visible[None, None, start:stop, :stop]
        return model.model(tokens[None, start:stop], mask, None, cache).last_hidden_state[0]

    for start in range(len(prompt) // BLOCK * BLOCK, end, BLOCK):
        run(cache.get_seq_length(), start)
        masked = positions[max(start, len(prompt)) : start + BLOCK]
        while len(masked):
            probabilities = model.lm_head(run(start, start + BLOCK)[masked - start]).softmax(-1)
            cache.crop(-BLOCK)
            probabilities[:, mask_id] = 0
            confidence, best = probabilities.max(-1)
            order = confidence.argsort(descending=True, stable=True)
            tokens[masked[order[:PER_STEP]]] = best[order[:PER_STEP]]
            masked = masked[order[PER_STEP:].sort().values]
    return tokens[len(prompt) : end].tolist(), forwards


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
        llm = LLM(model_folder(SMALL_SDAR, Path(scratch)), device="cpu", enable_prefix_caching=False)
    model = Qwen3ForCausalLM(model.config).float().eval()  # the cast above also rounded the rotary frequencies
    model.load_state_dict(weights)
    mask_id = llm.engine.scheme.mask_id
    params = SamplingParams(
        max_tokens=NEW_TOKENS, temperature=0, commit="static", block_size=BLOCK, steps=BLOCK // PER_STEP
    )
    llm.generate(prompts[0], params, use_tqdm=False)
    cached_loop(model, prompts[0], mask_id)

    started = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    ours = time.perf_counter() - started
    expected = [cached_loop(model, prompt, mask_id) for prompt in prompts]
    theirs = time.perf_counter() - started - ours

    tokens = count * NEW_TOKENS
    print(f"{hardware()}; {count} requests, {sum(map(len, prompts))} prompt tokens, {tokens} new tokens\n")
    print("| | seconds | tokens/s | tokens per forward of a request |\n|---|---|---|---|")
    for name, seconds, forwards in (
        ("transformers, one at a time", theirs, sum(forwards for _, forwards in expected)),
        ("unmask", ours, sum(output.metrics.forwards for output in outputs)),
    ):
        print(f"| {name} | {seconds:.1f} | {tokens / seconds:.0f} | {tokens / forwards:.2f} |")
    same = sum(output.outputs[0].token_ids == ids for output, (ids, _) in zip(outputs, expected, strict=True))
    print(f"\nunmask is {theirs / ours:.1f}x as fast; {same} of {count} answers are the same token for token")


if __name__ == "__main__":
    main()
