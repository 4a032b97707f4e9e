"""A small DiffusionGemma with random weights: the engine against transformers' `generate`, at equal steps."""

import argparse
import tempfile

import torch
from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

from bench.shapes import SHAPES
from bench.timing import best_seconds, hardware
from unmask import LLM, SamplingParams

SHAPE = SHAPES["diffusion-gemma-small"]
CANVAS, VOCABULARY = SHAPE["canvas_length"], SHAPE["text_config"]["vocab_size"]
PROMPT, NEW_TOKENS, STEPS = 96, 128, 6
NEVER = 1e-30  # no canvas has so little entropy, so every one takes all its steps
VISION = {"model_type": "gemma4_vision", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}  # not run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    config = DiffusionGemmaConfig(text_config=dict(SHAPE["text_config"]), vision_config=VISION, canvas_length=CANVAS)
    peer = DiffusionGemmaForBlockDiffusion(config).eval()
    prompts = torch.randint(3, VOCABULARY, (args.batch, PROMPT))
    params = SamplingParams(max_tokens=NEW_TOKENS, steps=STEPS, confidence_threshold=NEVER, ignore_eos=True, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        llm = LLM(folder, device="cpu", enable_prefix_caching=False)
    forwards = NEW_TOKENS // CANVAS * STEPS

    def ours() -> None:
        outputs = llm.generate(prompts.tolist(), params, use_tqdm=False)
        assert {(len(o.outputs[0].token_ids), o.metrics.denoising_steps) for o in outputs} == {(NEW_TOKENS, forwards)}

    def theirs() -> None:
        settings = {"max_denoising_steps": STEPS, "confidence_threshold": NEVER, "eos_token_id": [VOCABULARY]}
        output = peer.generate(prompts, max_new_tokens=NEW_TOKENS, **settings)
        assert output.sequences.shape[1] == PROMPT + NEW_TOKENS
        assert output.tokens_per_forward.max() <= NEW_TOKENS / forwards + 1e-3

    seconds = best_seconds(ours, theirs, rounds=args.rounds)
    print(f"{hardware()}; {llm.engine.kernels.name} backend, float32")
    print(f"{args.batch} requests of {PROMPT} + {NEW_TOKENS} tokens, {NEW_TOKENS / forwards:.1f} tokens per forward")
    for name, taken in zip(("unmask", "transformers"), seconds, strict=True):
        print(f"{name:13} {args.batch * NEW_TOKENS / taken:7.1f} tokens/s  {seconds[1] / taken:.2f}x")


if __name__ == "__main__":
    main()
