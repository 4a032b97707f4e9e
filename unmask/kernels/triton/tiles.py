"""Chooses each kernel's tile: from the chip's tables if one covers the problem, and otherwise by rule.

The rules follow the compiler's reports of registers and shared memory, so that they fit every supported chip.
"""

from dataclasses import dataclass, field, replace

import torch

from unmask.kernels.triton.tables import LIBRARY, Problem, Table, Tile, read_tuned, shipped_table

MAX_SPLITS = 16


@dataclass(frozen=True, slots=True)
class Target:
    """The chip that tiles are chosen for."""

    capability: int  # 90 is sm_90
    processors: int
    name: str = ""
    tuned: Table = ()  # It goes before the shipped table.
    _found: dict[Problem, Tile | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def asked(self) -> list[Problem]:
        """The problems that it has been asked about so far."""
        return list(self._found)

    def measured(self, problem: Problem) -> Tile | None:
        """The tile that a table gives for the problem, if any does."""
        if problem not in self._found:
            entries = *self.tuned, *shipped_table(self.capability)
            self._found[problem] = next((entry.tile for entry in entries if entry.covers(problem)), None)
        return self._found[problem]

    @property
    def roomy(self) -> bool:
        """Whether it has warp-group tensor cores and 227 KB of shared memory. The others have at least 99 KB."""
        return self.capability // 10 in (9, 10)

    @property
    def run(self) -> int:
        """How many adjacent pairs of a decoded weight row one thread hands to the tensor cores."""
        return 1 if self.roomy else 2

    def splits(self, tile: Tile, programs: int, most: int) -> int:
        """Into how many parts to cut each program's loop, so that one wave of programs fills the chip."""
        fill = (3 if tile.warps <= 4 else 1) if tile.fill is None else tile.fill
        return max(1, min(fill * self.processors // max(programs, 1), most, MAX_SPLITS))

    def elementwise(self, columns: int) -> Tile:
        """Whole rows of at least `columns`, as many as make a program worth its launch."""
        width = power_of_two(columns)
        return Tile(max(1, 1024 // width), width, warps=min(16, max(4, width // 512)))

    def matmul(self, problem: Problem) -> Tile:
        """For the operations that multiply by a weight."""
        rows, quantized = problem.rows, problem.stored not in ("half", "float32")
        if problem.operation == "experts":
            rows = min(2 * rows, 128)  # Routing is uneven, and a second tile would read the expert's weights again.
        elif problem.operation in ("linear", "gated") and not quantized:
            # cuBLAS has no gate. Only in a product of about one wave of programs does a second launch for it show.
            tile = self._decoded_matmul(min(rows, 64), problem.inputs, False)
            programs = -(-rows // tile.rows) * -(-problem.shape[0] // tile.columns)
            short = problem.inputs == "half" and self.processors // 2 <= programs <= 2 * self.processors
            return replace(tile, fill=0) if problem.operation == "gated" and short else LIBRARY
        if problem.inputs in ("half", "float32"):
            return self._decoded_matmul(rows, problem.inputs, quantized)
        return self._native_matmul(rows, problem.stored)

    def _decoded_matmul(self, rows: int, inputs: str, packed: bool) -> Tile:
        """The loop takes 64 input features at a time."""
        if inputs == "float32" and self.capability // 10 in (10, 11):
            return Tile(16, 64, warps=2, stages=2)  # with 4 warps, Triton 3.6 uses TF32 there even when told not to
        if inputs == "float32":
            return Tile(16 if rows <= 16 else 32, 64, stages=2)
        if rows <= 32:
            return Tile(16 if rows <= 16 else 32, 128, stages=5 if packed else 4)
        if rows <= 64:
            return Tile(64, 128, stages=4)
        # Decoding a weight tile costs the same for any number of rows, so packed weights want tall tiles.
        return Tile(256 if packed and self.roomy and rows > 512 else 128, 128, warps=8)

    def _native_matmul(self, rows: int, format: str) -> Tile:
        """For quantized inputs. The loop takes 128 bytes at a time, as it does of an unquantized weight."""
        if rows > 512 and self.roomy and format in ("int8", "fp8"):
            return Tile(256, 128, warps=8)
        if format == "fp8_block" and rows > 32:  # A thread holds the total and also a step's unscaled sums.
            return Tile(64, 128, warps=8, stages=4)
        # The input scales of 16 rows are too few to be prefetched.
        return self._decoded_matmul(max(rows, 32) if format == "nvfp4" else rows, "half", packed=False)

    def attention(self, queries: int, head_dim: int, dtype: torch.dtype, fp8: bool) -> Tile:
        """For requests with about `queries` queries (rows x group size) per KV head, and a cache that may be `fp8`."""
        width = power_of_two(head_dim)
        if dtype == torch.float32:
            return Tile(
                16, 32 if width <= 64 else 16, warps=4 if width <= 128 else 8, stages=1, slices=max(1, width // 256)
            )
        # A key's address comes from the page table. That load takes half the stages, so it takes 5 to prefetch keys.
        if width > (512 if self.roomy else 256):
            return Tile(16, 16, stages=5)
        if width == 512 and fp8:  # FP8 tiles pass through registers, which leaves fewer for the sums.
            return Tile(128 if self.capability == 90 else 64, 16, warps=8, stages=5, slices=2)
        if width > 128 and self.roomy:  # Wide heads keep up with memory in a tall tile too, so one serves every batch.
            slices = width // 256
            rows, keys = (128, 32 // slices) if self.capability == 90 and not fp8 else (64, 32)
            return Tile(rows, keys, warps=8, stages=5, slices=slices, interior=not fp8)
        if queries <= 16:
            return Tile(16, 64 if width <= 128 else 32, stages=5)
        if queries > 256 and self.roomy:
            return Tile(128, 64, warps=8, stages=5, interior=True)
        rows = 64 if width <= 128 else 32
        if queries > 256:
            return Tile(rows, 64 if width <= 64 else 32, stages=5, interior=True)
        return Tile(rows, 32, stages=5)


class Interpreter(Target):
    """Triton's interpreter, whose time goes by the number of programs and hardly by their size."""

    def elementwise(self, columns: int) -> Tile:
        width = power_of_two(columns)
        return Tile(max(1, 16384 // width), width)

    def _decoded_matmul(self, rows: int, inputs: str, packed: bool) -> Tile:
        return Tile(min(256, max(16, power_of_two(rows))), 256)

    def attention(self, queries: int, head_dim: int, dtype: torch.dtype, fp8: bool) -> Tile:
        return Tile(128, 64, heads=4, interior=True)


def power_of_two(n: int) -> int:
    """The least one that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":  # Like sm_89, the interpreter multiplies int8 and FP8, but not NVFP4.
        return Interpreter(89, 0, "interpreter", read_tuned("interpreter"))
    if device.type == "meta":
        return Target(capability=90, processors=132)
    chip = torch.cuda.get_device_properties(device)
    return Target(10 * chip.major + chip.minor, chip.multi_processor_count, chip.name, read_tuned(chip.name))
