"""A tiny model of every kind, which can be nudged to end its strings or made to want a given text."""

from functools import cache

import torch

from tests.diffusion_gemma import tiny
from tests.families.support import folder_of
from tests.reasoning.test_hybrid import SECTION
from tests.support import SDAR, edited_copy, tiny_llm
from unmask import SamplingParams
from unmask.logits_processors import LogitsProcessor

BLOCKS = ["sdar", "sdar_moe", "llada2", "llada2_1", "a2d_bd3lm"]
MASKED = [*BLOCKS, "llada2_2", "nemotron", "fast_dllm_v2", "llada", "dream", "a2d_mdlm"]
FAMILIES = [*MASKED, "autoregressive", "hybrid", "diffusion_gemma", "dmax", "idlm"]
RULES = [
    {"commit": "threshold", "threshold": 0.05},
    {"commit": "static", "steps": 2},
    {"commit": "apd", "steps": 3},
    {"commit": "ancestral", "steps": 3},
    {"commit": "left_to_right", "min_tokens_per_step": 3},
    {"commit": "entropy_bound", "entropy_bound": 6.0},
]


class Bias(LogitsProcessor):
    """extra_args["bias"] is {token: amount}. extra_args["wants"] is tokens that the answer's positions favour.

    The last of those, which may be None, holds for all later positions.
    """

    def start(self, request):
        args = request.params.extra_args
        if not args:
            return None
        bias = torch.zeros(self.context.vocab_size)
        bias[list(args.get("bias", ()))] = torch.tensor(list(args.get("bias", {}).values()))
        return bias, args.get("wants"), args.get("start")

    def process(self, state, logits, positions):
        bias, wants, start = state
        logits += bias
        for row, position in enumerate(positions.tolist() if wants else ()):
            if (token := wants[min(position - start, len(wants) - 1)]) is not None:
                logits[row, token] += 100


def models(folder):
    """A function from a family's name to an LLM, which it makes once unless it is given options."""

    @cache
    def path(family):
        if family == "diffusion_gemma":
            return tiny.build(folder / family)
        if family == "autoregressive":
            return edited_copy(SDAR, folder / family, {"model_type": "qwen3", "architectures": None})
        if family == "hybrid":
            return edited_copy(SDAR, folder / family, {"reasoning": SECTION})
        return folder_of(family.replace("mdlm", "bd3lm"))

    def new(family, **options):
        variant = {"variant": "mdlm"} if family == "a2d_mdlm" else {}
        return tiny_llm(path(family), **{"logits_processors": [Bias], "num_pages": 1024} | variant | options)

    shared = cache(new)
    return lambda family, **options: new(family, **options) if options else shared(family)


def encode(llm, text):
    return llm.prompts.encode(text, add_special_tokens=False)


def closing(llm, amount=9.0):
    """Random weights would never end a string."""
    tokens = [*(encode(llm, character)[0] for character in '"]},'), *llm.engine.scheme.stop_ids]
    return {"bias": dict.fromkeys(tokens, amount) | {encode(llm, space)[0]: -amount for space in " \t\n\r"}}


def wanting(llm, prompt_ids, text):
    """The free answer is this text, and then a stop token."""
    return {"wants": [*encode(llm, text), min(llm.engine.scheme.stop_ids)], "start": len(prompt_ids)}


def random_settings(family, rng):
    """Any way of decoding that the family has."""
    settings = {"temperature": rng.choice([0.0, 0.7, 1.0]), "seed": rng.randrange(2**32)}
    if family == "diffusion_gemma":
        return settings | {"steps": rng.choice([1, 4]), "entropy_bound": rng.choice([0.1, 8.0])}
    if family == "autoregressive":
        return settings
    if family == "idlm":
        return settings | {"block_size": rng.choice([2, 4])}
    if family == "dmax":
        return settings | {"block_size": rng.choice([4, 8]), "threshold": rng.choice([0.0, 0.5])}
    if family == "nemotron" and rng.random() < 0.4:
        return settings | {"mode": rng.choice(["autoregressive", "self_speculation"])}
    settings |= rng.choice(RULES)
    if family == "llada2_2":
        return settings | {"block_size": rng.choice([8, 16]), "max_edit_steps": 2}
    if family == "hybrid":
        return settings | {"thinking": rng.random() < 0.5}
    settings["block_size"] = rng.choice([4, 8, 16])
    if rng.random() < 0.15:
        return {name: settings[name] for name in ("temperature", "seed", "block_size")} | {"commit": "refine"}
    if rng.random() < 0.4:
        settings |= {"edit_threshold": rng.choice([0.0, 0.2]), "max_edit_steps": 2}
    if rng.random() < 0.2:
        settings["sub_block_size"] = 2
    if family in BLOCKS and rng.random() < 0.4:
        settings["max_open_blocks"] = 3
    if family in ("llada", "dream") and "edit_threshold" not in settings:
        settings["approximate_cache"] = rng.choice([None, "prefix", "dual"])
    if family == "fast_dllm_v2" and "edit_threshold" not in settings:
        settings |= {"approximate_cache": rng.choice([None, "dual"]), "sub_block_size": rng.choice([2, 4])}
    if family == "llada" and not settings.get("approximate_cache") and rng.random() < 0.3:
        settings["cfg_scale"] = 0.5
    return settings


def constraint_of(llm, form):
    parent = llm.engine.input_processor.prepare([1], SamplingParams(structured_outputs=form))
    return parent.answers[0].decoder.request.constraint
