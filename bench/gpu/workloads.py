"""The models and requests that are timed on a GPU, and toys in their place for a check that the scripts run."""

import json
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.shapes import SHAPES, TINY_LLADA, TINY_SDAR, model_folder
from unmask import SamplingParams
from unmask.cli.bench.results import Run
from unmask.cli.bench.shapes import Json
from unmask.cli.bench.workload import Item, random_items

# Random weights have no confidence, so every request takes a fixed number of steps.
CANVASES = SamplingParams(max_tokens=256, steps=16, confidence_threshold=0, ignore_eos=True, seed=0)
SMALL_BLOCKS = SamplingParams(max_tokens=128, block_size=4, commit="static", steps=2, ignore_eos=True, seed=0)
LARGE_BLOCKS = replace(SMALL_BLOCKS, block_size=32, steps=8)

_TOY_SIZES = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 64}
_TOY_SIZES |= {"num_experts": 16, "moe_intermediate_size": 32}
_SMALL_GEMMA = SHAPES["diffusion-gemma-small"]
TOYS = {
    "diffusion_gemma": _SMALL_GEMMA | {"canvas_length": 8, "text_config": _SMALL_GEMMA["text_config"] | _TOY_SIZES},
    "sdar": TINY_SDAR,
    "llada": TINY_LLADA,
    "llada2_moe": SHAPES["llada2-mini"] | _TOY_SIZES | {"head_dim": 16},
}


@dataclass(frozen=True)
class Workload:
    config: Json
    quantization: str | None
    params: SamplingParams
    counts: tuple[int, ...]  # of requests that arrive together
    featured: int = 0  # the requests with which each sampling feature is timed, if any
    beside_transformers: tuple[int, ...] = ()  # some of `counts`
    prompt: int = 128  # tokens
    long_prompt: int = 8192
    rounds: int = 3

    @property
    def vocabulary(self) -> int:
        return self.config.get("text_config", self.config)["vocab_size"]

    def toy(self) -> "Workload":
        params = replace(self.params, max_tokens=8, steps=2, block_size=self.params.block_size and 4)
        counts = (1, 2), min(self.featured, 2), (2,) * bool(self.beside_transformers)
        return Workload(TOYS[self.config["model_type"]], self.quantization, params, *counts, 8, 24, rounds=1)

    def items(self, count: int, prompt: int, **changes: object) -> list[Item]:
        params = replace(self.params, **changes)
        return [replace(item, params=params) for item in random_items([prompt] * count, self.vocabulary - 1)]

    def write_model(self, folder: Path) -> str:
        """A config for dummy weights, with a tokenizer in which every id has text, so that detokenizing is timed."""
        special, alphabet = ["<pad>", "<eos>", "<mask>"], sorted(pre_tokenizers.ByteLevel.alphabet())
        words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))  # Ġ is a space
        tokens = [*special, *alphabet, *islice(words, self.vocabulary - len(special) - len(alphabet))]
        tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        tokenizer.add_special_tokens(special)
        model_folder(self.config | {"eos_token_id": 1}, folder)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "mask_token": "<mask>"}))
        return str(folder)


def tokens_per_second(items: list[Item], run: Run) -> float:
    """Ends the script if any request did less than its work."""
    if short := [got for item, got in zip(items, run.outcomes, strict=True) if got.tokens != item.params.max_tokens]:
        raise SystemExit(f"{len(short)} requests failed: {short[0].error or 'an answer was too short'}")
    return sum(outcome.tokens for outcome in run.outcomes) / run.seconds


_GEMMA, _SDAR = SHAPES["diffusion-gemma-26b"], SHAPES["sdar-8b"]
WORKLOADS = {
    "gemma-nvfp4": Workload(_GEMMA, "nvfp4", CANVASES, (1, 4, 16, 32), featured=8, beside_transformers=(1, 4)),
    "gemma-fp8": Workload(_GEMMA, "fp8", CANVASES, (1, 4, 16, 32)),
    "sdar": Workload(_SDAR, None, SMALL_BLOCKS, (1, 32, 128, 256), featured=128, beside_transformers=(1, 32, 128)),
    "sdar-fp8": Workload(_SDAR, "fp8", SMALL_BLOCKS, (1, 32, 128, 256)),
    "sdar-nvfp4": Workload(_SDAR, "nvfp4", SMALL_BLOCKS, (1, 32, 128)),
    "sdar-1.7b": Workload(SHAPES["sdar-1.7b"], None, SMALL_BLOCKS, (1, 32, 128, 256), featured=256),
    "llada": Workload(SHAPES["llada-8b"], None, LARGE_BLOCKS, (1, 8, 32), long_prompt=3968),  # its context is 4,096
    "llada2": Workload(SHAPES["llada2-mini"], None, LARGE_BLOCKS, (1, 32, 128)),
}
