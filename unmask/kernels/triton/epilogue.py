"""What follows a matmul: the sum of its parts in a fixed order, the bias and the gated activation."""

import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import Activation, Matrix
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.quantize import format_of, pointers, row_width, store_rows

WIDEST_QUANTIZED = 16384  # The gates and ups of a longer row do not fit in one program's registers.


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "silu":
        y = x / (1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "sigmoid")
        y = 1 / (1 + tl.exp(-x))
    return y


@triton.jit(do_not_specialize=["count", "rows"])
def _finish(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tuple,
    count: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < features)
    width = features if ACTIVATION is None else 2 * features
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    up = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for part in range(count):
        place = parts + (row * count + part) * width + column
        total += tl.load(place, inside, 0.0).to(tl.float32)
        if ACTIVATION is not None:
            up += tl.load(place + features, inside, 0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, column < features, 0.0).to(tl.float32)
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION) * up
    store_rows(out, total, row, column, rows, features, FORMAT)


def finish(
    launch: Launcher, parts: Tensor, out: Matrix, bias: Tensor | None = None, activation: Activation | None = None
) -> None:
    """Sums contiguous [rows, parts, width] into `out`. With an activation, a part holds the gates and then the ups."""
    rows, features = out.shape
    tile = launch.target.elementwise(min(features, 1024) if isinstance(out, Tensor) else row_width(out))
    grid = ceil_div(rows, tile.rows), ceil_div(features, tile.columns)
    arguments = parts, bias, pointers(out), parts.shape[1], rows, features, activation, format_of(out)
    launch(_finish, grid, *arguments, tile.rows, tile.columns, num_warps=tile.warps)
