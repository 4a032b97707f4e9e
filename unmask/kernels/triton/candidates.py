"""The tiles that `unmask tune` tries for a problem. Some will not fit a given chip."""

from itertools import product

from unmask.kernels.triton.tables import LIBRARY, Problem, Tile
from unmask.kernels.triton.tiles import power_of_two

SUMS_A_THREAD = 128  # more do not fit in its registers


def candidates(problem: Problem) -> list[Tile]:
    if problem.inputs == "float32":  # It is there for exactness, and some tiles would give it less.
        return []
    if problem.operation == "attention":
        return _attention(problem)
    if problem.operation == "head":
        shapes = (64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 256, 8), (256, 128, 8)
        return [LIBRARY, *(Tile(*shape, stages) for shape, stages in product(shapes, (3, 4)))]
    return [LIBRARY] * (problem.operation in ("linear", "gated")) + _matmul(problem)


def _matmul(problem: Problem) -> list[Tile]:
    rows, routed = power_of_two(problem.rows), problem.operation == "experts"
    # Experts get unequal shares of the rows, so theirs may want a taller tile. A dense product may want more tiles.
    heights = {min(max(height, 16), 128) for height in ((rows, 2 * rows) if routed else (rows // 4, rows // 2, rows))}
    if rows > 128:
        heights.add(256)
    fills = (0,) if routed or rows > 512 else (0, 1, 2, 3)
    return [
        Tile(height, columns, warps, stages, fill=fill)
        for height, columns, warps, stages, fill in product(sorted(heights), (64, 128, 256), (4, 8), (3, 4, 6), fills)
        if height * columns <= SUMS_A_THREAD * 32 * warps
        and (warps == 4 or height * columns >= 128 * 128)
        and columns >= 16 * warps
        and (stages < 6 or height <= 64)
    ]


def _attention(problem: Problem) -> list[Tile]:
    if problem.rows <= 64:  # So few queries run at the memory's speed in any tile.
        return []
    width = power_of_two(problem.shape[-1])
    slices = [count for count in (1, 2, 4) if min(width, 128) <= width // count <= 256]
    # A tile that never splits is slow over a long context, unless the problem's size says that the chip is full anyway.
    fills = (0, 1) if width > 128 and problem.rows > 2048 else (1,)
    return [
        Tile(queries, keys, queries // 16, stages, slices=count, interior=True, fill=fill)
        for queries, keys, stages, count, fill in product((64, 128), (32, 64, 128), (2, 3, 5), slices, fills)
        if keys * width <= 16384
    ]
