"""transformers' `generate` and the engine, each made to show its logits, and both given the same noise."""

from itertools import count
from unittest.mock import patch

import numpy as np
import torch
from transformers import DiffusionGemmaForBlockDiffusion
from transformers.models.diffusion_gemma.generation_diffusion_gemma import EntropyBoundSampler

from tests.diffusion_gemma.tiny import CANVAS, VOCABULARY
from unmask.sampler.random import Stream, random_bits, uniform


def load(folder):
    return DiffusionGemmaForBlockDiffusion.from_pretrained(folder, dtype=torch.float32).eval()


def generate(model, prompt, seed, greedy=False, **options):
    """The new tokens, and each step's logits. Only the source of randomness is replaced."""
    own_seed = random_bits(seed, [0], 0, Stream.SAMPLE)
    logits, canvases, starts = [], count(), []
    prepare = model._prepare_denoiser_inputs

    def next_canvas(**arguments):
        starts.append(len(prompt) + next(canvases) * CANVAS)
        return prepare(**arguments)

    def noise(self, batch_size, device):
        bits = random_bits(own_seed, starts[-1] + np.arange(CANVAS), len(logits), Stream.NOISE)
        return torch.from_numpy((bits % VOCABULARY).astype(np.int64))[None]

    def draw(probabilities, num_samples):
        if greedy:
            return probabilities.argmax(dim=-1, keepdim=True)
        at = torch.from_numpy(uniform(own_seed, starts[-1] + np.arange(CANVAS), len(logits) - 1, Stream.TOKEN))
        cdf = probabilities.double().cumsum(dim=-1)
        return (cdf <= at[:, None] * cdf[:, -1:]).sum(dim=-1, keepdim=True)

    with (
        model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0].clone())),
        patch.object(model, "_prepare_denoiser_inputs", next_canvas),
        patch.object(EntropyBoundSampler, "initialize_canvas", noise),
        patch.object(torch, "multinomial", draw),
    ):
        sequences = model.generate(torch.tensor([prompt]), **{"eos_token_id": [VOCABULARY]} | options).sequences
    return sequences[0, len(prompt) :].tolist(), logits


def run(llm, prompt, params):
    """The engine's output for one request, and each step's logits.

    They are computed from the hidden states that the head is given, since a replayed graph calls no Python.
    """
    model, head, logits = llm.engine.model, llm.engine.runner.head, []
    propose = head.propose

    def record(hidden, rows, batch):
        out = torch.empty(len(rows), model.vocab_size, device=hidden.device)
        model.logits(hidden[rows.tolist()], out)
        logits.append(out.cpu())
        return propose(hidden, rows, batch)

    with patch.object(head, "propose", record):
        return llm.generate([prompt], params)[0], logits


def assert_same(ours, theirs):
    (output, logits), (tokens, expected) = ours, theirs
    assert len(logits) == len(expected)
    torch.testing.assert_close(torch.stack(logits), torch.stack(expected), atol=1e-3, rtol=0)
    assert output.outputs[0].token_ids == tokens
