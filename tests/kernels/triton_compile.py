"""Compiles the Triton backend for a GPU that need not be present, and prints a JSON line for each case and kernel.

    python -m tests.kernels.triton_compile 90 [part of a case's name] [--every-case]

A case with "engine" in its name builds all that an engine's own warm-up launches. The others are single calls, for what
no such engine covers. It needs a process in which TRITON_INTERPRET is not set.
"""

import argparse
import json
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from bench.gpu.compiler import Compiler, report
from tests.diffusion_gemma.tiny import tiny_config
from tests.support import DATA
from unmask import EngineConfig
from unmask.cli.bench.offline import dummy_engine
from unmask.cli.bench.shapes import SHAPES, model_folder
from unmask.engine.engine import Engine
from unmask.engine.worker.first_start import launch_everything
from unmask.kernels.interface import AttentionBatch, HeadTransform, SamplingMetadata
from unmask.kernels.routing import BlockRouting
from unmask.kernels.select import select_kernels
from unmask.kernels.triton import matmul
from unmask.kernels.triton.head import sample_hidden
from unmask.kernels.triton.packed import unpack
from unmask.kernels.triton.router import select_in_blocks
from unmask.kernels.triton.tables import Tile
from unmask.kernels.triton.tiles import Target
from unmask.models.base import SideInputs
from unmask.models.loading.build import load_model
from unmask.models.loading.folder import ModelFolder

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


def linear(kernels, rows, features, depth, storage="nvfp4"):
    kernels.linear(activations(kernels, rows, depth), kernels.new_weight((features, depth), storage))


def unpacked(kernels, *shape):
    unpack(kernels.launch, kernels.new_weight(shape, "nvfp4"))


def gated(kernels, rows, features, depth, storage="nvfp4"):
    kernels.gated_linear(activations(kernels, rows, depth), kernels.new_weight((2 * features, depth), storage), "silu")


def experts(kernels, rows, storage="nvfp4"):
    weights = [kernels.new_weight(shape, storage) for shape in [(128, 1408, 2816), (128, 2816, 704)]]
    kernels.experts(activations(kernels, rows, 2816), *weights, ints(rows, 8).long(), floats(rows, 8), "gelu_tanh")


def native(kernels, run, *arguments):
    run(kernels.configure(quantize_activations=True), *arguments)


def fp8_cache(kernels, rows, *shape):
    store_kv(kernels.configure(kv_cache_dtype="fp8"), rows, *shape, True)
    attend(kernels, rows, 1, *shape)


def block_router(kernels, rows):
    select_in_blocks(kernels.launch, floats(rows, 256), BlockRouting(8, floats(256), 32, 48, positions=ints(rows)))


def head(kernels, rows, vocabulary, soft_cap):
    logits, (temperature, uniform, top_k, top_p, repetition) = floats(rows, vocabulary), floats(5, rows)
    kernels.penalize(logits, ints(4, vocabulary), ints(rows), repetition)
    floor = kernels.logit_floor(logits, SamplingMetadata(temperature, uniform, soft_cap=soft_cap), top_k, top_p)
    kernels.sample_logits(logits, SamplingMetadata(temperature, uniform, floor, soft_cap=soft_cap), True)
    kernels.score_tokens(logits, None, ints(rows).long(), 5, soft_cap)
    x, matrix = activations(kernels, rows, 2816), activations(kernels, vocabulary, 2816)
    tile = {80: Tile(16, 128), 90: Tile(128, 256, 8, 4)}.get(kernels.launch.target.capability, Tile(128, 128, 8))
    sample_hidden(kernels.launch, x, matrix, tile, SamplingMetadata(temperature, uniform, soft_cap=soft_cap), True)


def one_layer_of_each_kind(name):
    config = SHAPES[name]
    if "text_config" in config:
        layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        return config | {"text_config": config["text_config"] | layers}
    depth = "n_layers" if "n_layers" in config else "num_hidden_layers"
    return config | {depth: 2}  # The last layer holds its queries apart, and LLaDA2's first has no experts.


def model(kernels, name, quantization, row_counts):
    """Forwards and logits of a real model, for one request and for many."""
    with tempfile.TemporaryDirectory() as path:
        folder = ModelFolder.find(str(model_folder(one_layer_of_each_kind(name), Path(path))))
        network = load_model(folder, kernels, EngineConfig(load_format="dummy", quantization=quantization))
    caches = [kernels.new_kv_cache(100_000, 16, *shape) for shape in network.kv_shapes]
    for rows in row_counts:
        for requests in 1, min(rows, 256):
            side = SideInputs(ints(rows), activations(kernels, rows, network.hidden_size))
            hidden = network.run(ints(rows), batch(rows, requests), caches, side)
        network.logits(hidden, floats(rows, network.vocab_size))


def engine(kernels, source, quantization=None):
    """Starts an engine with its default limits, on a model's name or folder or on a config with dummy weights."""
    dtype = str(kernels.dtype).removeprefix("torch.")
    config = EngineConfig(backend="triton", dtype=dtype, quantization=quantization)
    with (
        patch("unmask.engine.worker.start.select_kernels", lambda _, *settings: select_kernels("meta", *settings)),
        patch("unmask.kernels.triton.backend.target_of", lambda _: kernels.launch.target),
    ):
        started = dummy_engine(source, config) if isinstance(source, dict) else Engine(replace(config, model=source))
    started.kernels.launch = kernels.launch
    launch_everything(started.runner)


TINY_ENCODER = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 258}
TINY_ENCODER |= {"num_attention_heads": 4, "num_hidden_layers": 2, "mask_token_id": 4}
# The tests' checkpoints, and configs for the kinds of network whose checkpoints the tests make as they run.
SMALL_MODELS = {
    **{name: name for name in ("demo", "demo-reasoning")},
    **{file.parent.name: str(file.parent) for file in sorted(DATA.glob("*/model.safetensors"))},
    **{kind: TINY_ENCODER | {"model_type": kind} for kind in ("bert", "modernbert")},
    "diffusion_gemma": tiny_config() | {"vision_config": None},
}
REAL_MODELS = [
    *(("diffusion-gemma-26b", quantization) for quantization in ("nvfp4", "fp8")),
    *(("sdar-8b", quantization) for quantization in (None, "nvfp4", "fp8")),
    ("llada-8b", None),
    ("llada2-mini", None),
]
SDAR, SMOL, GEMMA_SLIDING, GEMMA_FULL = (32, 8, 128), (9, 3, 64), (16, 8, 256), (16, 2, 512)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ROW, PREFILL = (linear, 1, 4096, 12288), (gated, 8192, 12288, 4096)
BYTES = "int8", "fp8", "fp8_block"
ALL, ROOMY, SMALL = (80, 90, 100, 120), (90, 100), (80, 120)
# Compiling is slow, so a case names its architectures. sm_80 and sm_120 take the same tiles, and so share some cases.
# Those for sm_90 alone are built only with --every-case, which the tests give to the oldest allowed Triton.
CASES = {
    **{f"small engine {name}": ([90], BF16, engine, source) for name, source in SMALL_MODELS.items()},
    "small engine float32 sdar": ([90], F32, engine, SMALL_MODELS["sdar"]),
    **{
        f"engine {name} {quantization or 'bfloat16'}": ([90], BF16, engine, one_layer_of_each_kind(name), quantization)
        for name, quantization in REAL_MODELS
    },
    "largest gemma": ([100], BF16, model, "diffusion-gemma-26b", "nvfp4", [16384]),
    "canvas gemma": ([*SMALL, 90], BF16, model, "diffusion-gemma-26b", "nvfp4", [256]),
    "head gemma": (ALL, BF16, head, 256, 262_144, 30.0),
    **{f"head of a small vocabulary, {size}": ([90], BF16, head, 4, size, 0.0) for size in (17, 4096)},
    "attention sdar block": ([80, 100], BF16, attend, 4, 1, *SDAR),
    "attention sdar prefill": ([120], BF16, attend, 8192, 4, *SDAR),
    "attention gemma sliding row": ([80], BF16, attend, 1, 1, *GEMMA_SLIDING, 1024),
    "attention smol": ([90], F16, attend, 1400, 16, *SMOL),
    "attention float32 gemma full": ([90, 100], F32, attend, 2048, 8, *GEMMA_FULL),
    "kv smol": ([90], F16, store_kv, 16, *SMOL, False),
    "linear sdar row": (ALL, BF16, *ROW),
    "linear smol": ([90], F16, linear, 64, 960, 576),
    "linear sdar prefill": ([120], BF16, *PREFILL),
    "unpacked for a tuned table": ([80, 100, 120], BF16, unpacked, 4096, 12288),
    "linear float32 smol": (ALL, F32, linear, 1400, 960, 576),
    "experts canvas": (ALL, BF16, experts, 256),
    "experts unquantized canvas": (ROOMY, BF16, experts, 256, BF16),
    "router in blocks": (ALL, BF16, block_router, 32),
    # The 8-bit kernels, in the tiles that take the most registers.
    **{f"{format} row": ([80], BF16, *ROW, format) for format in BYTES},
    **{f"{format} prefill": ([90], BF16, *PREFILL, format) for format in BYTES},
    **{f"{format} experts": ([90], BF16, experts, 512, format) for format in BYTES},
    **{f"native {format} prefill": (ROOMY, BF16, native, *PREFILL, format) for format in BYTES},
    **{f"native {format} experts": ([90], BF16, native, experts, 8192, format) for format in BYTES},
    "native int8 row": ([80], BF16, native, *ROW, "int8"),
    "native fp8 row": ([89], BF16, native, *ROW, "fp8"),
    "native fp8_block row": ([89], BF16, native, *ROW, "fp8_block"),
    "native nvfp4 prefill": ([100, 120], BF16, native, *PREFILL),
    "native nvfp4 experts": ([100, 120], BF16, native, experts, 256),
    "fp8 cache sdar": ([80, 89, 90], BF16, fp8_cache, 4, *SDAR),
    "fp8 cache gemma sliding": ([90], BF16, fp8_cache, 256, *GEMMA_SLIDING),
    "fp8 cache gemma full": (ROOMY, BF16, fp8_cache, 256, *GEMMA_FULL),
}


def cases_for(capability, every_case):
    if every_case:
        return [case for case, (capabilities, *_) in CASES.items() if {capability, 90} & set(capabilities)]
    return [case for case, (capabilities, *_) in CASES.items() if capability in capabilities and capabilities != [90]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=[*ALL, 89])
    parser.add_argument("only", nargs="?", default="", help="part of a case's name")
    parser.add_argument("--every-case", action="store_true", help="also the cases for sm_90 alone, such as the engines")
    parser.add_argument("--no-wgmma-wait", action="store_true", help="take out the cure for the register race")
    options = parser.parse_args()
    if options.no_wgmma_wait:
        matmul.WGMMA_RACES = False
    compiler = Compiler(Target(options.capability, processors=132))
    reports = {}
    for case in cases_for(options.capability, options.every_case):
        _, dtype, run, *arguments = CASES[case]
        if options.only in case:
            run(compiler.kernels(dtype), *arguments)
            for binary, compiled in {compiled.hash: compiled for compiled in compiler.launched}.items():
                reports[binary] = reports.get(binary) or asdict(report(case, compiled))
                print(json.dumps(reports[binary] | {"case": case}), flush=True)
            compiler.launched.clear()


if __name__ == "__main__":
    main()
