"""Checks every kernel, then times each at real shapes beside PyTorch's own (cuBLAS, SDPA) and its roofline.

The roofline is the longer of a kernel's FLOPs at the measured matmul ceiling and its bytes at the measured bandwidth.
PyTorch gets unquantized weights, contiguous KV and, for experts, rows that are already grouped.
"""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.timing import best_seconds
from unmask.cli.bench.machine import describe_machine, matmul_ceilings
from unmask.kernels.check import check_kernels
from unmask.kernels.formats import format_named
from unmask.kernels.interface import AttentionBatch, HeadTransform, Kernels, KVCache, SamplingMetadata, Weight
from unmask.kernels.select import select_kernels
from unmask.models.loading.checkpoint import DummyCheckpoint

PAGE = 16


@dataclass(frozen=True)
class Work:
    ours: Callable[[], object]
    theirs: Callable[[], object]
    flops: int
    traffic: int  # the bytes that must be read and written


def seconds(device: torch.device, run: Callable[[], object]) -> float:
    """On a GPU: as a CUDA graph, which leaves out the launches, and from a cold L2 cache, as in a real forward."""
    if device.type != "cuda":
        return best_seconds(run, rounds=1, seconds=1e-3)[0]
    from triton.testing import do_bench

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return do_bench(graph.replay, warmup=5, rep=30, return_mode="median") / 1e3


def random(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=kernels.dtype, device=kernels.device)


def dummy_weight(kernels: Kernels, nvfp4: bool, *shape: int) -> Weight:
    weight = kernels.new_weight(shape, "nvfp4" if nvfp4 else kernels.dtype)
    source = DummyCheckpoint(kernels.dtype, kernels.device)
    matrix = source.matrix("weight", shape[-2:])
    matrix = source.quantized([matrix], format_named("nvfp4"))[0] if nvfp4 else matrix
    rows = matrix.read(range(shape[-2]), range(shape[-1]))
    for expert in range(shape[0] if len(shape) == 3 else 1):
        weight.write(0, rows, expert)
    return weight


def linear(kernels: Kernels, rows: int, outputs: int, inputs: int, gated: bool = False) -> Work:
    x, dense = random(kernels, rows, inputs), random(kernels, outputs, inputs)
    weight = dummy_weight(kernels, True, outputs, inputs)
    ours = partial(kernels.gated_linear, x, weight, "silu") if gated else partial(kernels.linear, x, weight)
    theirs = (lambda: gate(F.linear(x, dense))) if gated else partial(F.linear, x, dense)
    return Work(ours, theirs, 2 * rows * dense.numel(), weight.nbytes + x.nbytes + ours().nbytes)


def gate(both: Tensor) -> Tensor:
    first, second = both.chunk(2, dim=-1)
    return F.silu(first) * second


def logits(kernels: Kernels, rows: int, vocabulary: int, hidden: int) -> Work:
    x, dense = random(kernels, rows, hidden), random(kernels, vocabulary, hidden)
    head, out = dummy_weight(kernels, False, vocabulary, hidden), torch.empty(rows, vocabulary, device=x.device)
    ours = partial(kernels.logits, x, head, out)
    return Work(ours, partial(F.linear, x, dense), 2 * rows * dense.numel(), head.nbytes + out.nbytes)


def experts(kernels: Kernels, rows: int, count: int, hidden: int, width: int, nvfp4: bool = True) -> Work:
    shapes, k = ((count, 2 * width, hidden), (count, hidden, width)), 8
    gate_up, down = (dummy_weight(kernels, nvfp4, *shape) for shape in shapes)
    first, second = (random(kernels, *shape).mT for shape in shapes)
    x, grouped = random(kernels, rows, hidden), random(kernels, count, -(-rows * k // count), hidden)
    topk_weights, topk_ids = torch.rand(rows, count, device=x.device).topk(k)
    ours = partial(kernels.experts, x, gate_up, down, topk_ids, topk_weights, "silu")
    traffic = (gate_up.nbytes + down.nbytes) * len(topk_ids.unique()) // count + 2 * x.nbytes
    return Work(ours, lambda: gate(grouped @ first) @ second, 6 * rows * k * hidden * width, traffic)


def paged(
    kernels: Kernels, requests: int, rows: int, context: int, kv_heads: int, size: int
) -> tuple[KVCache, AttentionBatch]:
    """Each request's last `rows` positions, which see all of its `context`."""
    pages, arange = context // PAGE, partial(torch.arange, dtype=torch.int32, device=kernels.device)
    cache = kernels.new_kv_cache(requests * pages, PAGE, kv_heads, size)
    cache.keys.normal_()
    cache.values.normal_()
    positions = arange(context - rows, context).repeat(requests)
    slots = positions + arange(requests).repeat_interleave(rows) * context
    paging = arange(requests + 1) * rows, arange(requests) * pages, arange(requests * pages)
    return cache, AttentionBatch(positions, slots, torch.full_like(slots, context), positions, *paging)


def attend(kernels: Kernels, requests: int, rows: int, context: int, heads: int, kv_heads: int, size: int) -> Work:
    cache, batch = paged(kernels, requests, rows, context, kv_heads, size)
    q, (k, v) = random(kernels, requests * rows, heads, size), random(kernels, 2, requests, kv_heads, context, size)
    # With no mask, a KV head's query heads are just more rows, which every backend of SDPA takes.
    theirs = partial(F.scaled_dot_product_attention, q.view(requests, kv_heads, -1, size), k, v)
    ours = partial(kernels.attend, q, cache, batch, size**-0.5)
    return Work(ours, theirs, 4 * q.numel() * context, 2 * (q.nbytes + k.nbytes))


def store_kv(kernels: Kernels, rows: int, heads: int, kv_heads: int, size: int) -> Work:
    """PyTorch only norms the heads."""
    cache, batch = paged(kernels, 1, rows, rows, kv_heads, size)
    qkv, norm = random(kernels, rows, heads + 2 * kv_heads, size), random(kernels, size)
    transform = HeadTransform(random(kernels, rows, size).float(), norm, norm)
    ours = partial(kernels.store_kv, *qkv.split([heads, kv_heads, kv_heads], 1), transform, cache, batch)
    return Work(ours, partial(F.rms_norm, qkv, (size,), norm), 0, 2 * qkv.nbytes)


def add_rms_norm(kernels: Kernels, rows: int, hidden: int) -> Work:
    (x, residual), weight = random(kernels, 2, rows, hidden), random(kernels, hidden)
    ours = partial(kernels.add_rms_norm, x, residual, weight, 1e-6)
    return Work(ours, lambda: F.rms_norm(residual.add_(x), (hidden,), weight), 0, 4 * x.nbytes)


def reduce_vocab(kernels: Kernels, rows: int, vocabulary: int) -> Work:
    """PyTorch only takes the softmax."""
    scores, half = random(kernels, rows, vocabulary).float(), torch.full((rows,), 0.5, device=kernels.device)
    ours = partial(kernels.reduce_vocab, scores, SamplingMetadata(half, half, soft_cap=30.0))
    return Work(ours, partial(scores.softmax, -1), 0, scores.nbytes)


def cases(small: bool) -> dict[str, Callable[[Kernels], Work]]:
    """The shapes of SDAR-8B and of DiffusionGemma 26B. `small` shrinks every long dimension."""

    def case(work: Callable[..., Work], *sizes: int, **options: bool) -> Callable[[Kernels], Work]:
        return lambda kernels: work(kernels, *(min(size, 32) if small else size for size in sizes), **options)

    return {
        **{f"NVFP4 linear 4096 x 12288, {n} rows": case(linear, n, 4096, 12288) for n in (4, 32, 512, 4096)},
        **{f"NVFP4 gated 24576 x 4096, {n} rows": case(linear, n, 24576, 4096, gated=True) for n in (4, 512)},
        "logits 151936 x 4096, 4 rows": case(logits, 4, 151936, 4096),
        "logits 262144 x 2816, 256 rows": case(logits, 256, 262144, 2816),
        **{f"NVFP4 experts, 8 of 128, {n} rows": case(experts, n, 128, 2816, 704) for n in (256, 2048, 8192)},
        "dense experts, 8 of 128, 256 rows": case(experts, 256, 128, 2816, 704, nvfp4=False),
        **{f"attend, heads of 128, {n} x 4 rows, 2048 keys": case(attend, n, 4, 2048, 32, 8, 128) for n in (1, 128)},
        **{f"attend, heads of 256, {n} x 256 rows, 1280 keys": case(attend, n, 256, 1280, 16, 8, 256) for n in (1, 32)},
        **{f"attend, heads of 512, {n} x 256 rows, 2048 keys": case(attend, n, 256, 2048, 16, 2, 512) for n in (1, 32)},
        "store_kv, heads of 256, 2048 rows": case(store_kv, 2048, 16, 8, 256),
        "add_rms_norm 2816, 2048 rows": case(add_rms_norm, 2048, 2816),
        "reduce_vocab 262144, 256 rows": case(reduce_vocab, 256, 262144),
    }


@torch.inference_mode()
def main(small: bool) -> int:
    kernels = select_kernels()
    device, findings = kernels.device, list(check_kernels(kernels, quick=small))
    faults = [f"FAILED {finding.kernel} ({finding.case}): {finding.fault}" for finding in findings if finding.fault]
    passed = f"{len(findings) - len(faults)} of {len(findings)} cases agree with the reference"
    print(describe_machine(kernels), passed, *faults, sep="\n")
    source, target = torch.ones(2, 2**20 if small else 2**28, device=device)
    bandwidth = 2 * source.nbytes / seconds(device, partial(target.copy_, source))
    ceiling = max(matmul_ceilings(kernels, rounds=1 if small else 5).values())
    print(f"measured: {ceiling / 1e12:.3g} TFLOP/s, {bandwidth / 1e12:.3g} TB/s{'; toy sizes below' * small}\n")
    print("| kernel | microseconds | PyTorch's | speed against PyTorch | share of the roofline |\n" + "|---" * 5 + "|")
    for name, build in cases(small).items():
        try:
            work = build(kernels)
            ours, theirs = seconds(device, work.ours), seconds(device, work.theirs)
        except Exception:  # noqa: BLE001 - the other kernels may still run
            faults.append(name)
            print(f"| {name} | FAILED | | | |\n{traceback.format_exc(limit=-3)}")
            continue
        roofline = max(work.flops / ceiling, work.traffic / bandwidth)
        print(f"| {name} | {ours * 1e6:.1f} | {theirs * 1e6:.1f} | {theirs / ours:.2f}x | {roofline / ours:.0%} |")
    return int(bool(faults))


if __name__ == "__main__":
    raise SystemExit(main("--small" in sys.argv))
