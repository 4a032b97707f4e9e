"""The Triton KV write and paged attention equal the reference."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.triton_pair import BF16, F16, F32, Pair
from unmask.kernels.interface import AttentionBatch, HeadTransform, KVCache
from unmask.kernels.triton import TritonKernels
from unmask.kernels.triton.tables import Tile


def causal(start, end):
    return [(p, p + 1, p) for p in range(start, end)]


def blocks(start, end, size):
    return [(p, min(end, (p // size + 1) * size), p) for p in range(start, end)]


def canvas(start, end):
    return [(p, end, start) for p in range(start, end)]


# A request is its rows, each as (position, hi, anchor).
PADDING = [(0, 0, 0)] * 3
MIXED = [causal(0, 13), [], causal(70, 71), blocks(32, 44, 4), causal(20, 23) + canvas(23, 31), PADDING, [], []]
ZIGZAG = [[(40, 41, 40), (41, 0, 41), (42, 45, 36), (43, 3, 43), (44, 42, 44)]]  # two rows see nothing in a window
LONG = [blocks(556, 560, 4), causal(2, 3), PADDING]
CROWD = [[]] * 255 + [causal(4, 6), causal(0, 3)]


def pack(requests, page_size):
    """The batch on shuffled pages, and for each request the slots of its positions."""
    lengths = [max((hi for _, hi, _ in rows), default=0) for rows in requests]
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(0))[2:]
    tables = [(table[:, None] * page_size + torch.arange(page_size)).flatten() for table in pages.split(counts)]
    slots = [
        int(table[p]) if len(table) else -1 for table, rows in zip(tables, requests, strict=True) for p, *_ in rows
    ]
    positions, hi, anchors = zip(*(row for rows in requests for row in rows), strict=True)
    starts = [0, *accumulate(map(len, requests))], [0, *accumulate(counts)][:-1]
    fields = positions, slots, hi, anchors, *starts, pages.tolist()
    return AttentionBatch(*(torch.tensor(field, dtype=torch.int32) for field in fields)), tables


@pytest.fixture
def poisoned_scratch(monkeypatch):
    """New buffers hold NaN, so reading what no program wrote shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **options):
        buffer = new_empty(*args, **options)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def poisoned_caches(pair, batch, *shape):
    caches = [kernels.new_kv_cache(len(batch.pages) + 2, *shape) for kernels in (pair.triton, pair.reference)]
    for cache in caches:
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    return caches


def check_attention(pair, requests, heads, kv_heads, head_dim, page_size, window):
    """Every slot that no row sees holds NaN."""
    pair.reference.configure(kv_cache_dtype=pair.triton.kv_cache_dtype)
    batch, tables = pack(requests, page_size)
    ours, theirs = poisoned_caches(pair, batch, page_size, kv_heads, head_dim)
    for rows, table in zip(requests, tables, strict=True):
        seen = sorted({p for _, hi, anchor in rows for p in range(max(0, anchor - window + 1) if window else 0, hi)})
        for pages in theirs.keys, theirs.values:
            pages.flatten(0, 1)[table[seen]] = pair.random(len(seen), kv_heads, head_dim).to(pages.dtype)
    ours.keys.copy_(theirs.keys)
    ours.values.copy_(theirs.values)
    q, scale = pair.random(len(batch.hi), heads, head_dim), 2 * head_dim**-0.5
    actual = pair.triton.attend(pair.activations(q), ours, pair.metadata(batch), scale, window)
    pair.check(actual, pair.reference.attend(q, theirs, batch, scale, window))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "requests", "heads", "kv_heads", "head_dim", "page_size", "window", "gpu_tiles"),
    [
        (F32, MIXED, 4, 2, 32, 16, 0, False),
        (F32, MIXED, 3, 1, 16, 1, 9, True),
        (F16, MIXED, 14, 2, 80, 5, 0, True),
        (BF16, MIXED, 2, 2, 256, 16, 20, True),
        (F16, [canvas(30, 39)], 8, 1, 512, 32, 0, True),
        (BF16, [canvas(300, 310), PADDING], 2, 1, 320, 16, 0, True),  # slices, splits and a ragged head
        (BF16, [canvas(70, 150), PADDING], 2, 1, 128, 16, 0, True),
        (F16, [causal(0, 90)], 3, 1, 24, 7, 33, True),
        (F32, ZIGZAG, 24, 8, 16, 4, 6, False),
        (F32, ZIGZAG, 2, 1, 32, 4, 6, True),
        (F16, LONG, 4, 2, 48, 16, 0, True),  # a split in which only the first request has keys for several parts
        (F32, LONG, 2, 1, 64, 48, 520, True),
        (F32, CROWD, 1, 1, 16, 4, 0, False),  # more requests than a program searches at a time
    ],
)
@pytest.mark.usefixtures("poisoned_scratch")
def test_attention(device, dtype, requests, heads, kv_heads, head_dim, page_size, window, gpu_tiles):
    pair = Pair(device, dtype, gpu_tiles, processors=20)  # On a small chip, some of these split and some do not.
    check_attention(pair, requests, heads, kv_heads, head_dim, page_size, window)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "kv", "requests", "heads", "kv_heads", "head_dim", "page_size", "window", "tile"),
    [
        (BF16, "auto", [canvas(0, 64), causal(37, 75), PADDING], 2, 2, 32, 16, 0, Tile(32, 32, fill=0)),
        (F16, "auto", [canvas(100, 111), blocks(96, 120, 4)], 7, 1, 24, 5, 0, Tile(32, 32)),
        (F32, "auto", [causal(150, 170), *ZIGZAG], 4, 2, 16, 8, 100, Tile(16, 32, heads=2)),
        (F32, "auto", [canvas(131, 140), causal(90, 110)], 3, 1, 16, 7, 70, Tile(16, 16)),
        (F16, "auto", [canvas(131, 140)], 2, 1, 48, 64, 90, Tile(16, 32, slices=2)),  # pages of two steps
        (F32, "auto", [causal(700, 704), causal(2, 3)], 2, 1, 16, 16, 600, Tile(16, 64, fill=1)),  # three parts
        (F16, "auto", LONG, 2, 1, 16, 1, 0, Tile(16, 64, fill=1)),
        (BF16, "fp8", [canvas(131, 140), PADDING], 2, 1, 32, 16, 90, Tile(16, 32)),
        (F32, "fp8", [blocks(64, 80, 8)], 2, 1, 20, 3, 0, Tile(16, 16)),
    ],
)
@pytest.mark.usefixtures("poisoned_scratch")
def test_attention_that_masks_only_the_edges(
    device, dtype, kv, requests, heads, kv_heads, head_dim, page_size, window, tile
):
    pair = Pair(device, dtype, kv_cache_dtype=kv)
    pair.force(replace(tile, interior=True))
    check_attention(pair, requests, heads, kv_heads, head_dim, page_size, window)


@pytest.mark.parametrize(("kv_heads", "head_dim", "window"), [(8, 256, 1024), (2, 512, 0)])
def test_an_h100_takes_one_canvas_in_one_launch_that_fills_it(kv_heads, head_dim, window):
    kernels, grids = TritonKernels(torch.device("meta"), BF16), []
    target = kernels.launch.target
    kernels.launch = lambda kernel, grid, *arguments, **options: grids.append(grid)
    kernels.launch.target = target
    batch, _ = pack([canvas(1024, 1280), []], page_size=16)
    q = torch.empty(256, 16, head_dim, dtype=BF16, device="meta")
    kernels.attend(q, kernels.new_kv_cache(100, 16, kv_heads, head_dim), batch, 1.0, window)
    ((tiles, heads_and_slices, splits),) = grids
    assert ((tiles - 2) * heads_and_slices, splits) == (128, 1)  # Each request has a spare tile, which stops at once.


@pytest.mark.parametrize("gpu_tiles", [False, True])
def test_stale_pages_before_the_window_and_spare_table_entries_change_no_bit(device, gpu_tiles):
    pair = Pair(device, F16, gpu_tiles)
    batch, _ = pack([causal(700, 703) + PADDING], page_size=16)
    cache, _ = poisoned_caches(pair, batch, 16, 1, 32)
    for pages in cache.keys, cache.values:
        pages[batch.pages] = pair.vector(pair.random(*pages[batch.pages].shape))
    (unused, _) = set(range(len(cache.keys))) - set(batch.pages.tolist())  # It still holds NaN.
    q, window = pair.activations(pair.random(6, 2, 32)), 541
    stale = F.pad(batch.pages, (0, 5000), value=unused)
    stale[: (700 - window + 1) // 16] = unused
    expected, actual = (
        pair.triton.attend(q, cache, pair.metadata(replace(batch, pages=pages)), 0.2, window)
        for pages in (batch.pages, stale)
    )
    assert expected[:3].all() and torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "turned", "qk_norm", "v_norm"),
    [(F32, 32, 32, True, False), (F32, 40, 12, True, True), (F16, 24, 0, False, False), (BF16, 64, 64, False, True)],
)
@pytest.mark.parametrize("halves", [False, True])
def test_store_kv(device, dtype, head_dim, turned, qk_norm, v_norm, halves):
    pair = Pair(device, dtype)
    batch, _ = pack(MIXED, page_size=5)
    ours, theirs = poisoned_caches(pair, batch, 5, 2, head_dim)
    q, k, v = (pair.random(len(batch.hi), heads, head_dim) for heads in (3, 2, 2))
    our_q, our_k, our_v = map(pair.activations, (q, k, v))
    if v_norm:
        v, our_v = k, our_k
    rotary = pair.random(80, turned) if turned else None
    norms = [pair.random(head_dim) if qk_norm else None for _ in "qk"]
    scales = None if v_norm else pair.random(80, 1, 1)
    transform = HeadTransform(rotary, *norms, v_norm, 0.1, scales)
    our_rotary = rotary.to(device) if turned else None
    our_transform = HeadTransform(our_rotary, *map(pair.vector, norms), v_norm, 0.1, pair.vector(scales))

    rest, none = (our_transform, ours, pair.metadata(batch)), our_q[:, :0]
    if halves:
        pair.triton.store_kv(none, our_k, our_v, *rest)
    actual = pair.triton.store_kv(our_q, *((none, none) if halves else (our_k, our_v)), *rest)
    expected = pair.reference.store_kv(q, k, v, transform, theirs, batch)

    real = batch.slots >= 0
    pair.check(actual[real], expected[real])
    assert actual.is_contiguous() and actual.isfinite().all()
    for written, wanted in (ours.keys, theirs.keys), (ours.values, theirs.values):
        assert torch.equal(written.isnan().cpu(), wanted.isnan())
        pair.check(written.nan_to_num(), wanted.nan_to_num())
    assert torch.equal(our_k.float().cpu(), k) and torch.equal(our_q.float().cpu(), q)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_an_fp8_cache_holds_the_nearest_values(device, dtype):
    pair = Pair(device, dtype, kv_cache_dtype="fp8")
    values = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (values[1:] + values[:-1]) / 2
    sizes = torch.cat([values, ties, ties * 0.99, ties * 1.01, torch.tensor([1e-30, 449, 470, 1e9, torch.inf])])
    k = sizes.to(dtype).float().view(17, 1, 30)
    batch, _ = pack([causal(0, 17)], page_size=4)
    cache = pair.triton.new_kv_cache(7, 4, 1, 30)
    pair.triton.store_kv(*map(pair.activations, (k, k, -k)), HeadTransform(), cache, pair.metadata(batch))
    for pages, written in (cache.keys, k), (cache.values, -k):
        expected = written.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        assert torch.equal(pages.view(torch.uint8).flatten(0, 1).cpu()[batch.slots], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "capability", "head_dim", "window"),
    [(F32, 80, 24, 0), (F32, 90, 32, 9), (F16, 80, 64, 9), (BF16, 90, 512, 0)],
)
def test_attention_over_an_fp8_cache(device, dtype, capability, head_dim, window):
    pair = Pair(device, dtype, capability=capability, processors=4, kv_cache_dtype="fp8")
    pair.reference.configure(kv_cache_dtype="fp8")
    batch, _ = pack([causal(0, 13), blocks(0, 40, 4), PADDING], page_size=16)
    ours, theirs = poisoned_caches(pair, batch, 16, 1, head_dim)
    q, k, v = (pair.random(len(batch.hi), heads, head_dim) for heads in (2, 1, 1))
    pair.triton.store_kv(*map(pair.activations, (q, k, v)), HeadTransform(), ours, pair.metadata(batch))
    pair.reference.store_kv(q, k, v, HeadTransform(), theirs, batch)
    actual = pair.triton.attend(pair.activations(q), ours, pair.metadata(batch), head_dim**-0.5, window)
    pair.check(actual, pair.reference.attend(q, theirs, batch, head_dim**-0.5, window))


def test_pages_beyond_two_to_the_31_elements(device):
    pair = Pair(device, F16)
    batch, _ = pack([causal(0, 6)], page_size=4)
    skipped = 2**31 // (4 * 64)
    pool = torch.empty(skipped + 4, 4, 1, 64, dtype=F16, device=device)  # On a CPU, untouched memory costs nothing.
    far = pair.metadata(replace(batch, pages=batch.pages + skipped, slots=batch.slots + 4 * skipped))
    # The interpreter copies all of an argument's storage, so it gets one that is the first page alone.
    start = pool if pool.is_cuda else torch.from_numpy(pool[:1].numpy())
    ours, theirs = KVCache(start, start, 4), pair.reference.new_kv_cache(4, 4, 1, 64)
    x = pair.random(6, 1, 64)
    q = pair.triton.store_kv(*[pair.activations(x)] * 3, HeadTransform(), ours, far)
    pair.reference.store_kv(x, x, x, HeadTransform(), theirs, batch)
    pair.check(pool.flatten(0, 1)[far.slots], x)
    pair.check(pair.triton.attend(q, ours, far, 0.02), pair.reference.attend(x, theirs, batch, 0.02))
