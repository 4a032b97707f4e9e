"""What one step asks of a GPU, counted without one: python -m bench.gpu.counts

The engine runs real steps on the meta device, where tensors have shapes and no values. A launch is a Triton kernel, a
PyTorch operation or a copy; a library may split an operation into several. These are counts, not timings.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.gpu.compiler import CompiledKernel, Compiler, report
from unmask import LLM, SamplingParams
from unmask.cli.bench.shapes import SHAPES, model_folder
from unmask.kernels.interface import Kernels, RoutedRows, Weight
from unmask.kernels.triton import TritonKernels
from unmask.kernels.triton.tiles import Target

TARGETS = Target(90, processors=132), Target(100, processors=148)  # an H100 and a B200
PROMPT = 1024  # tokens of each request
NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "resize_", "set_")  # prefixes of operations' names


@dataclass(frozen=True)
class Workload:
    shape: str
    quantization: str | None
    requests: int


WORKLOADS = [
    *(Workload("diffusion-gemma-26b", "nvfp4", requests) for requests in (1, 4)),
    *(Workload("sdar-8b", None, requests) for requests in (1, 32)),
]


@dataclass
class Counts:
    """Of one step."""

    operations: Counter[str] = field(default_factory=Counter)  # PyTorch's launches
    kernels: list[tuple[Any, tuple, dict]] = field(default_factory=list)  # Triton's, each with its arguments
    syncs: int = 0
    read: Counter[str] = field(default_factory=Counter)  # bytes

    @property
    def launches(self) -> int:
        return self.operations.total() + len(self.kernels)


class Meter(TorchDispatchMode):
    """Counts PyTorch's work while it is entered, and stands in for the Triton backend's launcher.

    Each read of the device by the host is a sync, and is answered with 0.5: token 0, at middling confidence.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.device, self.target, self.counts = torch.device("meta"), target, Counts()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        if 0 not in grid:
            self.counts.kernels.append((kernel, (grid, *args), options))

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        with self:  # In inference mode, operations that are made of others arrive whole.
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if (result := self._answer(name, args, kwargs)) is not None:
            self.counts.syncs += 1
            self.counts.operations["copy to the host"] += 1
            return result
        result = operation(*args, **kwargs)
        written = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_meta and leaf.numel()]
        if written and not operation.is_view and not name.startswith(NO_LAUNCH):
            self.counts.operations[name] += 1
        return result

    def _answer(self, name: str, args: tuple, kwargs: dict) -> Any:
        """None if it reads nothing. An operation whose result's shape depends on values, such as `nonzero`, raises."""
        if name == "_local_scalar_dense" and args[0].is_meta:
            return torch.tensor(0.5).to(args[0].dtype).item()
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.full(args[0].shape, 0.5).to(kwargs.get("dtype") or args[0].dtype)
        if name == "copy_" and args[0].is_cpu and args[1].is_meta:
            return args[0].fill_(0.5)
        return None


class Weighed(TritonKernels):
    """Adds up the weights that it makes, and the bytes of each operation's inputs."""

    def __init__(self, meter: Meter) -> None:
        super().__init__(torch.device("meta"), torch.bfloat16)
        self.launch, self.weight_bytes, self._nested = meter, 0, False
        for name, member in vars(Kernels).items():
            if callable(member) and not name.startswith(("_", "new_")):
                setattr(self, name, self._weighing(name, getattr(self, name)))

    def new_weight(self, shape: tuple[int, ...], storage: Any) -> Weight:
        weight = super().new_weight(shape, storage)
        self.weight_bytes += weight.nbytes
        return weight

    def _weighing(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._nested:
                return method(*args, **kwargs)
            self.launch.counts.read += bytes_read(name, signature(method).bind(*args, **kwargs).arguments)
            self._nested = True
            try:
                return method(*args, **kwargs)
            finally:
                self._nested = False

        return run


def bytes_read(operation: str, arguments: dict[str, Any]) -> Counter[str]:
    """Each input once. Routing is taken to be even, and each request to see its prompt."""
    if isinstance(routed := arguments.get("routed"), RoutedRows):
        arguments = arguments | {name: getattr(routed, name) for name in routed.__slots__}
    read: Counter[str] = Counter()
    for name, value in arguments.items():
        if name in ("out", "counts", "scratch", "consumer"):  # These are written, or only looked at for their format.
            continue
        if isinstance(value, Tensor):
            read["activations"] += value.nbytes
        elif isinstance(value, Weight) and len(value.shape) == 3:
            rows, k = arguments["topk_ids"].shape
            read["weights"] += round(value.nbytes * (1 - (1 - k / value.shape[0]) ** rows))
        elif isinstance(value, Weight):
            rows = len(arguments["ids"]) if operation == "embed" else value.shape[0]
            read["weights"] += value.nbytes * rows // value.shape[0]
    if operation == "attend":
        cache, requests = arguments["cache"], len(arguments["batch"].page_starts) - 1  # the last owns the padding
        tokens = requests * min(PROMPT, arguments.get("window") or PROMPT) + len(arguments["q"])
        read["KV"] += tokens * (cache.keys[0].nbytes + cache.values[0].nbytes) // cache.page_size
    return read


def count_step(workload: Workload, target: Target) -> tuple[Counts, int]:
    """The costliest of three steps that follow the prompts' own, and the size of the model's matrices in bytes."""
    meter, requests = Meter(target), workload.requests
    kernels = Weighed(meter)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("unmask.engine.worker.start.select_kernels", lambda *_: kernels),
    ):
        model = model_folder(SHAPES[workload.shape], Path(folder))
        options = {"max_model_len": 2 * PROMPT, "max_num_seqs": requests, "num_pages": 256 * requests}
        engine = LLM(model, load_format="dummy", quantization=workload.quantization, **options).engine
    engine.runner.use_static_buffers()  # as on a GPU, where steps are padded to the graphs' sizes
    for number in range(requests):
        params = SamplingParams(max_tokens=PROMPT // 2, ignore_eos=True, seed=number)
        engine.add(engine.input_processor.prepare([number + 1] * PROMPT, params))
    steps = []
    while len(steps) < 3:
        meter.counts, before = Counts(), engine.stats()
        with meter:
            if ended := engine.step():
                raise RuntimeError(f"a request ended before the steps were counted: {ended[0]}")
        if before.proposing_forwards >= requests and not before.waiting:
            steps.append(meter.counts)
    return max(steps, key=lambda counts: (counts.syncs, counts.launches)), kernels.weight_bytes


def compile_step(counts: Counts, target: Target) -> list[tuple[CompiledKernel, int]]:
    """Each binary, with the number of its launches."""
    compiler = Compiler(target)
    for kernel, args, options in counts.kernels:
        compiler(kernel, *args, **options)
    return [(report("", binary), launches) for binary, launches in Counter(compiler.launched).items()]


def main() -> None:
    print(f"Counts, not timings: one step in bfloat16, after prompts of {PROMPT:,} tokens.")
    for workload in WORKLOADS:
        for target in TARGETS:
            counts, weights = count_step(workload, target)
            binaries = compile_step(counts, target)
            spilled = sum(binary.spilled for binary, _ in binaries)
            name = f"{workload.shape} {workload.quantization or 'unquantized'}"
            print(f"\n## {name}, requests: {workload.requests}, sm_{target.capability}\n")
            print(f"launches: {counts.launches}")
            print(f"host-device syncs: {counts.syncs}")
            print(f"bytes spilled: {spilled}")
            parts = ", ".join(f"{kind} {size / 1e9:.2f}" for kind, size in counts.read.most_common())
            total = counts.read.total()
            print(f"read: {total / 1e9:.2f} GB ({parts}), {total / weights:.2f}x the {weights / 1e9:.2f} GB of weights")
            print("PyTorch's launches:", ", ".join(f"{op} {n}" for op, n in counts.operations.most_common()))
            print("\n| Triton kernel | launches | registers | bytes spilled | shared memory |\n" + "|---" * 5 + "|")
            for binary, launches in binaries:
                print(f"| {binary.kernel} | {launches} | {binary.registers} | {binary.spilled} | {binary.shared} |")


if __name__ == "__main__":
    main()
