"""The Triton backend beside its oracle: the reference in float32 on the CPU, given the same rounded inputs."""

import dataclasses

import torch

from unmask.kernels.formats import format_named
from unmask.kernels.reference import ReferenceKernels
from unmask.kernels.triton import TritonKernels
from unmask.kernels.triton.launch import Launcher
from unmask.kernels.triton.tiles import Target

F32, BF16, F16 = DTYPES = torch.float32, torch.bfloat16, torch.float16
# Of the result's largest magnitude. TF32 would miss the first by a factor of 20.
TOLERANCE = {F32: 2e-5, BF16: 2e-2, F16: 2e-3}


class Pair:
    """With `gpu_tiles`, the interpreter runs a GPU's tiles, splits and weight layout in place of its own."""

    def __init__(self, device, dtype=F32, gpu_tiles=True, processors=132, capability=90, **options):
        self.device, self.dtype = torch.device(device), dtype
        self.triton = TritonKernels(self.device, dtype).configure(**options)
        self.reference = ReferenceKernels(torch.device("cpu"), F32)
        self.generator = torch.Generator().manual_seed(0)
        if gpu_tiles and self.device.type == "cpu":
            self.triton.launch = Launcher(self.device, Target(capability, processors))

    def force(self, tile):
        """From now on every kernel takes this tile, as if a table gave it."""

        class Forced(Target):
            def measured(self, problem):
                return tile

        target = self.triton.launch.target
        self.triton.launch = Launcher(self.device, Forced(target.capability, target.processors))

    def random(self, *shape, scale=1.0):
        """float32 values that the backend's type holds exactly."""
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype).float()

    def activations(self, x):
        """A copy for the backend, with rows that are not adjacent and NaN between them."""
        wide = torch.full((len(x), x.shape[1:].numel() + 16), torch.nan, dtype=self.dtype, device=self.device)
        return wide[:, :-16].view(x.shape).copy_(x)

    def vector(self, x):
        return None if x is None else x.to(self.device, self.dtype)

    def metadata(self, record):
        """A copy of a dataclass whose tensors start at odd addresses, as slices of one buffer do."""
        tensors = {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}
        moved = {
            n: torch.cat([t.new_zeros(1), t]).to(self.device)[1:] for n, t in tensors.items() if torch.is_tensor(t)
        }
        return dataclasses.replace(record, **moved)

    def weights(self, shape, format=None):
        """One random weight in both backends, written in two pieces with different matrix scales."""
        both = [k.new_weight(shape, format or self.dtype) for k in (self.triton, self.reference)]
        experts, features, depth = (1, *shape)[-3:]
        for expert in range(experts):
            for start, end, scale in (0, features // 3, 2.0), (features // 3, features, 0.7):
                rows = self.random(end - start, depth, scale=scale * depth**-0.5)
                if format:
                    rows = format_named(format).of(rows)
                for weight in both:
                    weight.write(start, rows, expert)
        return both

    def check(self, actual, expected):
        assert actual.dtype == self.dtype
        limit = TOLERANCE[self.dtype] * float(expected.abs().max())
        torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=limit)
