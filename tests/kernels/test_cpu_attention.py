"""The CPU backend's KV write and paged attention."""

from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch

from tests.kernels.cpu_support import REFERENCE, assert_close, every_build, ints, normal, threads
from unmask.kernels.interface import AttentionBatch, HeadTransform

pytestmark = every_build

LENGTHS = [1, 37, 0, 530]
LONGEST = max(LENGTHS)
WHOLE = [(request, 0, length) for request, length in enumerate(LENGTHS)]
# (hi, anchor) of each position
PATTERNS = {
    "causal": lambda p, length: (p + 1, p),
    "blocks": lambda p, length: (min(length, p // 4 * 4 + 4), p),
    "canvas": lambda p, length: (min(length, p // 32 * 32 + 32), p // 32 * 32),
    "scattered": lambda p, length: (p * 7919 % (length + 1), p * 104729 % length),
}


@dataclass
class Scene:
    """Requests of LENGTHS on shuffled pages of a cache that starts full of NaN."""

    kernels: object
    heads: int = 6
    kv_heads: int = 2
    dim: int = 32
    page_size: int = 16
    pattern: str = "causal"
    window: int = 0
    transform: HeadTransform = HeadTransform()  # noqa: RUF009 (frozen)

    def __post_init__(self):
        self.pages_each = -(-LONGEST // self.page_size)
        self.pages = normal(len(LENGTHS) * self.pages_each).argsort().int()
        self.cache = self.kernels.new_kv_cache(len(self.pages), self.page_size, self.kv_heads, self.dim)
        self.cache.keys.fill_(torch.nan), self.cache.values.fill_(torch.nan)
        self.qkv = normal(len(LENGTHS), LONGEST, self.heads + 2 * self.kv_heads, self.dim)

    def batch(self, windows):
        rows = [(request, p) for request, start, end in windows for p in range(start, end)]
        requests, positions = ints(rows).T.contiguous()
        hi, anchors = ints([PATTERNS[self.pattern](p, LENGTHS[request]) for request, p in rows]).T.contiguous()
        pages = self.pages[requests * self.pages_each + positions // self.page_size]
        row_starts = ints([0, *accumulate(end - start for _, start, end in windows)])
        page_starts = ints([request * self.pages_each for request, _, _ in windows])
        slots = pages * self.page_size + positions % self.page_size
        batch = AttentionBatch(positions, slots, hi, anchors, row_starts, page_starts, self.pages)
        return batch, self.qkv[requests, positions].split([self.heads, self.kv_heads, self.kv_heads], dim=1)

    def run(self, windows=WHOLE):
        batch, qkv = self.batch(windows)
        q = self.kernels.store_kv(*qkv, self.transform, self.cache, batch)
        return self.kernels.attend(q, self.cache, batch, self.dim**-0.5, self.window)


def rotary(width):
    angles = normal(LONGEST, width // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size"),
    [(9, 3, 64, 16), (2, 2, 16, 1), (4, 1, 20, 7), (7, 1, 72, 24), (2, 1, 128, 256), (2, 1, 512, 32)],
)
def test_attention_matches_the_reference_at_any_shape(kernels, heads, kv_heads, dim, page_size):
    scene = Scene(kernels, heads, kv_heads, dim, page_size, "blocks")
    assert_close(scene.run(), replace(scene, kernels=REFERENCE).run())


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("window", [0, 1, 21, 150])
def test_attention_matches_the_reference_for_any_ranges(kernels, pattern, window):
    scene = Scene(kernels, pattern=pattern, window=window)
    assert_close(scene.run(), replace(scene, kernels=REFERENCE).run())


@pytest.mark.parametrize(
    "transform",
    [
        HeadTransform(rotary(32)),
        HeadTransform(rotary(10), q_norm=normal(32), eps=0.1),
        HeadTransform(rotary(32), normal(32), normal(32, seed=1), v_norm=True),
    ],
)
def test_heads_are_normed_and_rotated_like_the_reference(kernels, transform):
    scene = Scene(kernels, transform=transform)
    assert_close(scene.run(), replace(scene, kernels=REFERENCE).run())


def with_fp8_cache(kernels):
    return copy(kernels).configure(kv_cache_dtype="fp8")


@pytest.mark.parametrize(("dim", "page_size"), [(64, 16), (20, 7)])
def test_an_fp8_cache_matches_the_reference_and_keeps_a_nan(kernels, dim, page_size):
    scene = Scene(with_fp8_cache(kernels), dim=dim, page_size=page_size, window=40)
    expected = replace(scene, kernels=with_fp8_cache(REFERENCE)).run()
    assert_close(scene.run(), expected)
    assert torch.equal(scene.run([(3, 300, 301)]), scene.run()[-LONGEST:][300:301])
    scene.qkv[3, 101, 6] = scene.qkv[3, 301, 8] = torch.nan
    expected[-LONGEST:][101:141, : 3 * dim] = expected[-LONGEST:][301:341, : 3 * dim] = torch.nan
    assert_close(scene.run(), expected)


def test_an_fp8_cache_rounds_every_value_as_torch_does(kernels):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float().view(128, 1, 512)
    rows, kernels = ints(range(128)), with_fp8_cache(kernels)
    batch = AttentionBatch(rows, rows, rows + 1, rows, ints([0, 128]), ints([0]), ints(range(8)))
    cache, zeros = kernels.new_kv_cache(8, 16, 1, 512), torch.zeros_like(values)
    q = kernels.store_kv(zeros, zeros, values, HeadTransform(), cache, batch)
    expected = values[:, 0].clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert_close(kernels.attend(q, cache, batch, 1.0, window=1), expected, 0)


def test_the_kv_write_changes_no_input_and_skips_padding_rows(kernels):
    scene = Scene(kernels)
    batch, (q, k, _) = scene.batch([(1, 0, 5)])
    batch.slots[3:], batch.hi[3:], batch.row_starts[1] = -1, 0, 4
    before = q.clone(), k.clone()
    transform = HeadTransform(rotary(32), normal(32), normal(32), v_norm=True)
    out = kernels.attend(kernels.store_kv(q, k, k, transform, scene.cache, batch), scene.cache, batch, 1.0)
    assert torch.equal(q, before[0]) and torch.equal(k, before[1])
    assert scene.cache.keys.isfinite().sum() == scene.cache.values.isfinite().sum() == k[:3].numel()
    assert out[:3].isfinite().all() and not out[3:].any()


@pytest.mark.parametrize(("pattern", "window"), [("causal", 0), ("canvas", 50), ("scattered", 140)])
def test_a_row_does_not_depend_on_pages_threads_or_the_other_rows(kernels, pattern, window):
    scene = Scene(kernels, pattern=pattern, window=window, transform=HeadTransform(rotary(32), normal(32)))
    with threads(1):
        whole = scene.run()
    with threads(3):
        assert torch.equal(scene.run(), whole)
    for page_size in (1, 5, 40):
        assert torch.equal(replace(scene, page_size=page_size).run(), whole)
    cuts = [0, 1, 2, 6, 9, 41, 127, 255, 257, 258, 511, 529]
    pieces = [scene.run([(3, start, end)]) for start, end in zip(cuts, [*cuts[1:], LONGEST], strict=True)]
    assert torch.equal(torch.cat(pieces), whole[-LONGEST:])


@pytest.mark.parametrize("head", [6, 8], ids=["key", "value"])
def test_a_nan_reaches_only_the_rows_that_see_it(kernels, head):
    scene = Scene(kernels, window=20)
    expected = scene.run()
    scene.qkv[3, 101, head] = expected[-LONGEST:][101:121, : 3 * 32] = torch.nan
    assert_close(scene.run(), expected, 0)


@pytest.mark.parametrize("page_size", [16, 24])
def test_pages_that_a_window_has_left_behind_are_not_read(kernels, page_size):
    scene = Scene(kernels, page_size=page_size, window=10)
    expected = scene.run()[-5:]
    scene.pages[3 * scene.pages_each :][: (525 - 9) // page_size] = 2**30
    assert torch.equal(scene.run([(3, 525, 530)]), expected)
    scene.pages[3 * scene.pages_each :][: (525 - 9) // page_size] = scene.pages[2 * scene.pages_each]  # full of NaN
    assert torch.equal(scene.run([(3, 525, 530)]), expected)
