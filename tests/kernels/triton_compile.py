"""Compiles the Triton backend at real model shapes for a GPU that need not be present, and prints a JSON line a kernel.

    python -m tests.kernels.triton_compile 90 [part of a case's name]

It needs a process in which TRITON_INTERPRET is not set.
"""

import json
import sys
from dataclasses import asdict
from functools import partial

import torch

from bench.gpu.compiler import Compiler, report
from unmask.kernels.interface import AttentionBatch, HeadTransform, SamplingMetadata
from unmask.kernels.triton.tiles import Target

META = torch.device("meta")
ints = partial(torch.empty, dtype=torch.int32, device=META)
floats = partial(torch.empty, dtype=torch.float32, device=META)


def activations(kernels, *shape):
    return torch.empty(shape, dtype=kernels.dtype, device=META)


def batch(rows, requests):
    """Its tensors move to other alignments as the counts change."""
    sizes = [rows] * 4 + [requests + 1, requests, 256 * requests]
    return AttentionBatch(*ints(sum(sizes)).split(sizes))


def attend(kernels, rows, requests, heads, kv_heads, head_dim, window=0):
    cache = kernels.new_kv_cache(100_000, 16, kv_heads, head_dim)
    kernels.attend(activations(kernels, rows, heads, head_dim), cache, batch(rows, requests), 1.0, window)


def store_kv(kernels, rows, heads, kv_heads, head_dim, norms):
    qkv = activations(kernels, rows, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], dim=1)
    norm = activations(kernels, head_dim) if norms else None
    transform = HeadTransform(floats(4096, head_dim), norm, norm, v_norm=norms)
    kernels.store_kv(*qkv, transform, kernels.new_kv_cache(100_000, 16, kv_heads, head_dim), batch(rows, 1))


def linear(kernels, rows, features, depth):
    kernels.linear(activations(kernels, rows, depth), kernels.new_weight((features, depth), "nvfp4"))


def gated(kernels, rows, features, depth, storage="nvfp4"):
    kernels.gated_linear(activations(kernels, rows, depth), kernels.new_weight((2 * features, depth), storage), "silu")


def logits(kernels, rows, vocabulary, depth):
    head = kernels.new_weight((vocabulary, depth), kernels.dtype)
    kernels.logits(activations(kernels, rows, depth), head, floats(rows, vocabulary))


def experts(kernels, rows, storage="nvfp4"):
    weights = [kernels.new_weight(shape, storage) for shape in [(128, 1408, 2816), (128, 2816, 704)]]
    kernels.experts(activations(kernels, rows, 2816), *weights, ints(rows, 8).long(), floats(rows, 8), "gelu_tanh")


def norm(kernels, rows, features):
    x = activations(kernels, rows, features)
    kernels.add_rms_norm(x, x, x[0], 1e-6)


def vocab(kernels, rows, vocabulary, soft_cap, floored):
    temperature, uniform, floor = floats(3, rows)
    sampling = SamplingMetadata(temperature, uniform, floor if floored else None, soft_cap=soft_cap)
    if floored:
        kernels.logit_floor(floats(rows, vocabulary), sampling, *floats(2, rows))
    kernels.reduce_vocab(floats(rows, vocabulary), sampling, keep_probabilities=True)


SDAR, SMOL, GEMMA_SLIDING, GEMMA_FULL = (32, 8, 128), (9, 3, 64), (16, 8, 256), (16, 2, 512)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CASES = {
    "attention sdar block": (BF16, attend, 4, 1, *SDAR),
    "attention sdar blocks": (BF16, attend, 2048, 64, *SDAR),
    "attention sdar prefill": (BF16, attend, 8192, 4, *SDAR),
    "attention smol decode": (F16, attend, 16, 16, *SMOL),
    "attention gemma sliding row": (BF16, attend, 1, 1, *GEMMA_SLIDING, 1024),
    "attention gemma sliding canvas": (BF16, attend, 256, 1, *GEMMA_SLIDING, 1024),
    "attention gemma full row": (BF16, attend, 1, 1, *GEMMA_FULL),
    "attention gemma full canvases": (BF16, attend, 2048, 8, *GEMMA_FULL),
    "attention float32 smol": (F32, attend, 1400, 16, *SMOL),
    "attention float32 gemma full": (F32, attend, 2048, 8, *GEMMA_FULL),
    "kv smol": (F16, store_kv, 16, *SMOL, False),
    "kv gemma full": (BF16, store_kv, 256, *GEMMA_FULL, True),
    "linear sdar row": (BF16, linear, 1, 4096, 12288),
    "linear smol": (F16, linear, 64, 960, 576),
    "linear sdar prefill": (BF16, gated, 8192, 12288, 4096),
    "linear float32 smol": (F32, linear, 1400, 960, 576),
    "gate unquantized": (BF16, gated, 256, 2112, 2816, BF16),
    "logits sdar block": (BF16, logits, 4, 151_936, 4096),
    "logits gemma canvas": (BF16, logits, 256, 262_144, 2816),
    "experts canvas": (BF16, experts, 256),
    "experts canvases": (BF16, experts, 8192),
    "experts unquantized canvas": (BF16, experts, 256, BF16),
    "norm gemma": (BF16, norm, 256, 2816),
    "vocab sdar": (BF16, vocab, 4, 151_936, 0.0, False),
    "vocab gemma": (BF16, vocab, 256, 262_144, 30.0, True),
    # Other counts of rows and requests, for which nothing may be compiled anew.
    "again attention": (BF16, attend, 3, 3, *SDAR),
    "again kv": (F16, store_kv, 1, *SMOL, False),
    "again linear": (BF16, linear, 16, 6144, 4096),
    "again experts": (BF16, experts, 201),
    "again norm": (BF16, norm, 1, 2816),
    "again vocab": (BF16, vocab, 1, 151_936, 0.0, False),
}
# To save time: variants of kernels that other cases compile for every architecture.
SM_90_ONLY = "again", "kv smol", "vocab sdar", "attention float32 smol", "gate unquantized", "experts canvases"


def main(capability, only=""):
    compiler = Compiler(Target(int(capability), processors=132))
    for case, (dtype, run, *arguments) in CASES.items():
        if only in case and (capability == "90" or not case.startswith(SM_90_ONLY)):
            run(compiler.kernels(dtype), *arguments)
            while compiler.launched:
                print(json.dumps(asdict(report(case, compiler.launched.pop(0)))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
