"""Counts and times an engine's work by wrapping its parts from outside, so that the step loop carries no timers."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from unmask.cli.bench.machine import clock
from unmask.cli.bench.results import Share
from unmask.engine.engine import Engine
from unmask.kernels.interface import Kernels, Weight
from unmask.sampler.batch import SampleBatch

KERNELS = sorted(name for name in Kernels.__abstractmethods__ if not name.startswith("new_"))


def wrapped(owner: object, name: str, around: Callable[..., Any]) -> AbstractContextManager[object]:
    """Inside the context, a call of that method becomes `around(method, *arguments)`."""
    return patch.object(owner, name, partial(around, getattr(owner, name)))


def matmul_flops(kernel: str, arguments: tuple[Any, ...]) -> int:
    """A kernel call's FLOPs: two for each weight and row. Attention has no weights, and counts as nothing."""
    weights = sum(math.prod(argument.shape[-2:]) for argument in arguments if isinstance(argument, Weight))
    rows = arguments[3].numel() if kernel == "experts" else 0 if kernel == "embed" else len(arguments[0])
    return 2 * rows * weights


def flops_per_row(engine: Engine) -> int:
    """The layers' FLOPs, without the vocabulary head, counted on a forward of one row of padding."""
    with Profile(engine).recording() as profile, torch.inference_mode():
        engine.runner.execute_padding(1)
    return sum(share.flops for share in profile.shares() if share.kernel)


@contextmanager
def counting_head_flops(engine: Engine) -> Iterator[list[int]]:
    """The FLOPs of the head in each step. It counts proposals, so it also sees the work inside CUDA graphs."""
    per_row, steps = 2 * engine.model.vocab_size * engine.model.hidden_size, list[int]()

    def count(propose: Callable[..., Any], hidden: torch.Tensor, rows: Any, batch: SampleBatch) -> Any:
        mixed = sum(len(block.candidates) for block in batch.blocks if block.wants_expected_embedding)
        steps.append(per_row * (len(rows) + mixed))
        return propose(hidden, rows, batch)

    with wrapped(engine.runner.head, "propose", count):
        yield steps


class Profile:
    """Times each stage of a step, and each kernel. A stage's time includes its kernels, but no other stage."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stages = {
            "schedule": (engine.scheduler, "schedule"),
            "pack": (engine.runner, "forward"),
            "forward": (engine.runner, "execute"),
            "publish pages": (engine.scheduler, "complete"),
            "propose": (engine.runner.head, "propose"),
            "commit": (engine.sampler, "commit"),
            "advance": (engine, "step"),
        }
        self._open = [""]  # the stages that are running, innermost last
        self._in_kernel = False
        self._seconds: dict[tuple[str, str | None], float] = defaultdict(float)
        self._calls: Counter[tuple[str, str | None]] = Counter()
        self._flops: Counter[tuple[str, str | None]] = Counter()

    @contextmanager
    def recording(self) -> Iterator["Profile"]:
        """Times the steps inside the block, without CUDA graphs or the CPU's replays, which hide the kernels."""
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(self._engine.runner, graphs=None, tapes=None))
            for stage, (owner, method) in self._stages.items():
                stack.enter_context(wrapped(owner, method, partial(self._stage, stage)))
            for kernel in KERNELS:
                stack.enter_context(wrapped(self._engine.kernels, kernel, partial(self._kernel, kernel)))
            yield self

    def shares(self) -> list[Share]:
        """Each stage in the order of a step, followed by its kernels, the costliest first."""
        found = [Share(*key, calls, self._seconds[key], self._flops[key]) for key, calls in self._calls.items()]
        found.sort(key=lambda share: (share.kernel is not None, -share.seconds))
        return [share for stage in self._stages for share in found if share.stage == stage]

    def _stage(self, stage: str, method: Callable[..., Any], *arguments: Any) -> Any:
        self._open.append(stage)
        result, seconds = self._timed((stage, None), partial(method, *arguments))
        self._open.pop()
        self._seconds[self._open[-1], None] -= seconds
        return result

    def _kernel(self, kernel: str, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._in_kernel:  # one kernel may be built from others
            return method(*arguments, **named)
        key, self._in_kernel = (self._open[-1], kernel), True
        self._flops[key] += matmul_flops(kernel, (*arguments, *named.values()))
        result, _ = self._timed(key, partial(method, *arguments, **named))
        self._in_kernel = False
        return result

    def _timed(self, key: tuple[str, str | None], call: Callable[[], Any]) -> tuple[Any, float]:
        device = self._engine.kernels.device
        started = clock(device)
        result = call()
        seconds = clock(device) - started
        self._seconds[key] += seconds
        self._calls[key] += 1
        return result, seconds
