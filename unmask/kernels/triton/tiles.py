"""Tile sizes for each GPU architecture. They come from the compiler's reports of registers and shared memory."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Tile:
    """The share of one program. Sizes are powers of two."""

    rows: int
    columns: int  # output features in a matmul, keys in attention
    warps: int = 4
    stages: int = 3  # loop iterations whose loads are in flight


@dataclass(frozen=True, slots=True)
class Target:
    """The chip that tiles are chosen for."""

    capability: int  # 90 is sm_90
    processors: int

    @property
    def roomy(self) -> bool:
        """Whether a program may have 227 KB of shared memory. Every other chip from sm_80 on has at least 99 KB."""
        return self.capability // 10 in (9, 10)

    def splits(self, programs: int, most: int) -> int:
        """Into how many parts to cut each program's loop so that every processor gets about two programs."""
        return max(1, min(2 * self.processors // max(programs, 1), most, 16))

    def elementwise(self, columns: int) -> Tile:
        """Whole rows of at least `columns`, as many as make a program worth its launch."""
        width = power_of_two(columns)
        return Tile(max(1, 1024 // width), width, warps=min(16, max(4, width // 512)))

    def matmul(self, rows: int, dtype: torch.dtype, packed: bool) -> Tile:
        """For a weight that meets about `rows` rows. The loop takes 64 input features at a time."""
        if dtype == torch.float32:
            return Tile(16 if rows <= 16 else 32, 64, stages=2)
        if rows <= 32:
            return Tile(16 if rows <= 16 else 32, 128, stages=5 if packed else 4)
        if rows <= 64:
            return Tile(64, 128, stages=4)
        # Decoding a weight tile costs the same for any number of rows, so packed weights want tall tiles.
        if packed and self.roomy and rows > 512:
            return Tile(256, 128, warps=8)
        return Tile(128, 128, warps=8)

    def attention(self, queries: int, head_dim: int, dtype: torch.dtype) -> Tile:
        """For requests with about `queries` queries (rows x group size) per KV head."""
        width = power_of_two(head_dim)
        if dtype == torch.float32:
            return Tile(16, 32 if width <= 64 else 16, warps=4 if width <= 128 else 8, stages=1)
        if queries <= 16:
            return Tile(16, 64 if width <= 128 else 32, stages=3 if self.roomy or width <= 256 else 2)
        if width <= 128:
            return Tile(64, 64) if queries <= 256 or not self.roomy else Tile(128, 64, warps=8)
        if width <= 256:
            return Tile(64, 32) if self.roomy else Tile(32, 32)
        return Tile(32, 32, warps=8) if self.roomy else Tile(16, 32, stages=2)


class Interpreter(Target):
    """Triton's interpreter, whose time goes by the number of programs and hardly by their size."""

    def elementwise(self, columns: int) -> Tile:
        width = power_of_two(columns)
        return Tile(max(1, 16384 // width), width)

    def matmul(self, rows: int, dtype: torch.dtype, packed: bool) -> Tile:
        return Tile(min(256, max(16, power_of_two(rows))), 256)

    def attention(self, queries: int, head_dim: int, dtype: torch.dtype) -> Tile:
        return Tile(128, 64)


def power_of_two(n: int) -> int:
    """The least one that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return Interpreter(capability=0, processors=0)
    if device.type == "meta":
        return Target(capability=90, processors=132)
    chip = torch.cuda.get_device_properties(device)
    return Target(10 * chip.major + chip.minor, chip.multi_processor_count)
