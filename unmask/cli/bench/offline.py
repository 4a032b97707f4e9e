"""Puts an engine in this process under a load, and counts and times its work.

The engine's parts are wrapped from outside, so that the step loop carries no timers.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from unmask.cli.bench.machine import clock, peak_memory
from unmask.cli.bench.results import EngineFigures, Outcome, Run, Share
from unmask.cli.bench.shapes import Json, model_folder
from unmask.cli.bench.workload import Item, Load
from unmask.config.engine import EngineConfig
from unmask.engine.engine import Engine
from unmask.engine.output.records import RequestOutput
from unmask.errors import ParameterError
from unmask.kernels.interface import Kernels, Weight
from unmask.sampler.batch import SampleBatch

KERNELS = sorted(name for name in Kernels.__abstractmethods__ if not name.startswith("new_"))


def dummy_engine(shape: Json, config: EngineConfig) -> Engine:
    with TemporaryDirectory() as folder:
        return Engine(replace(config, model=str(model_folder(shape, Path(folder))), load_format="dummy"))


class Offline:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.flops_per_row = flops_per_row(engine)

    def run(self, items: Sequence[Item], load: Load) -> Run:
        """Sends the items, starting from an empty prefix cache. Tokenizing and detokenizing are part of the time."""
        engine = self.engine
        engine.reset_prefix_cache()
        waiting = deque(enumerate(load.arrivals(len(items))))
        in_flight: dict[str, tuple[int, float]] = {}  # request id -> its item's number, and when it arrived
        outcomes: dict[int, Outcome] = {}
        steps: list[float] = []
        before, pages, forwards = engine.stats(), 0, 0
        with counting_head_flops(engine) as head_flops:
            started = time.perf_counter()
            while waiting or in_flight:
                while waiting and len(in_flight) < (load.concurrency or len(items)):
                    (number, due), now = waiting[0], time.perf_counter()
                    arrival = now if due is None else started + due
                    if arrival > now and in_flight:
                        break
                    if arrival > now:
                        time.sleep(arrival - now)
                    waiting.popleft()
                    try:
                        in_flight[self._add(items[number])] = number, arrival
                    except ParameterError as error:
                        outcomes[number] = Outcome(str(error))
                now = time.perf_counter()
                outputs = engine.step()
                steps.append(time.perf_counter() - now)
                pages = max(pages, engine.stats().held_pages)
                for output in outputs:
                    number, arrival = in_flight.pop(output.request_id)
                    outcomes[number] = _outcome(output, arrival)
                    forwards += 0 if outcomes[number].error else sum(answer.forwards for answer in output.outputs)
            seconds = time.perf_counter() - started
        after = engine.stats()
        figures = EngineFigures(
            forwards=after.forwards - before.forwards,
            rows=after.rows - before.rows,
            preemptions=after.preemptions - before.preemptions,
            median_step_seconds=median(steps),
            matmul_flops=(after.rows - before.rows) * self.flops_per_row + sum(head_flops),
            peak_memory_bytes=peak_memory(engine.kernels.device),
            peak_kv_tokens=pages * engine.config.page_size,
        )
        ordered = [outcomes[number] for number in range(len(items))]
        return Run(ordered, seconds, sum(o.tokens for o in ordered) / forwards if forwards else None, figures)

    def _add(self, item: Item) -> str:
        processor = self.engine.input_processor
        parent = processor.prepare(processor.prompts.chat(item.prompt) if item.chat else item.prompt, item.params)
        self.engine.add(parent, caller=self)
        return parent.id


def _outcome(output: RequestOutput, arrival: float) -> Outcome:
    if errors := [answer.error for answer in output.outputs if answer.error]:
        return Outcome(errors[0])
    first, finished = output.metrics.first_token_time, output.metrics.finished_time
    assert finished is not None
    return Outcome(
        texts=[answer.text for answer in output.outputs],
        token_ids=[answer.token_ids for answer in output.outputs],
        tokens=sum(len(answer.token_ids) for answer in output.outputs),
        prompt_tokens=len(output.prompt_token_ids),
        cached_tokens=output.num_cached_tokens,
        first_token=None if first is None else first - arrival,
        latency=finished - arrival,
    )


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
        self._stages: dict[str, tuple[Any, ...]] = {  # each one's object, and then its methods
            "schedule": (engine.scheduler, "schedule"),
            "pack": (engine.runner, "forward"),
            "forward": (engine.runner, "execute", "execute_rest"),
            "publish pages": (engine.scheduler, "complete"),
            "propose": (engine.runner.head, "propose"),
            "commit": (engine.sampler, "commit"),
            "advance": (engine, "step"),
        }
        self._open = [Share("", None)]  # the stages that are running, innermost last
        self._in_kernel = False
        self._shares: dict[tuple[str, str | None], Share] = {}

    @contextmanager
    def recording(self) -> Iterator["Profile"]:
        """Times the steps inside the block, without CUDA graphs or the CPU's replays, which hide the kernels."""
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(self._engine.runner, graphs=None, tapes=None))
            for stage, (owner, *methods) in self._stages.items():
                for method in methods:
                    stack.enter_context(wrapped(owner, method, partial(self._stage, stage)))
            for kernel in KERNELS:
                stack.enter_context(wrapped(self._engine.kernels, kernel, partial(self._kernel, kernel)))
            yield self

    def shares(self) -> list[Share]:
        """Each stage in the order of a step, followed by its kernels, the costliest first."""
        found = sorted(self._shares.values(), key=lambda share: (share.kernel is not None, -share.seconds))
        return [share for stage in self._stages for share in found if share.stage == stage]

    def _stage(self, stage: str, method: Callable[..., Any], *arguments: Any) -> Any:
        self._open.append(self._shares.setdefault((stage, None), Share(stage, None)))
        result, seconds = self._timed(self._open[-1], partial(method, *arguments))
        self._open.pop()
        self._open[-1].seconds -= seconds
        return result

    def _kernel(self, kernel: str, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._in_kernel:  # one kernel may be built from others
            return method(*arguments, **named)
        key, self._in_kernel = (self._open[-1].stage, kernel), True
        share = self._shares.setdefault(key, Share(*key))
        share.flops += matmul_flops(kernel, (*arguments, *named.values()))
        result, _ = self._timed(share, partial(method, *arguments, **named))
        self._in_kernel = False
        return result

    def _timed(self, share: Share, call: Callable[[], Any]) -> tuple[Any, float]:
        started = clock(self._engine.kernels.device)
        result = call()
        seconds = clock(self._engine.kernels.device) - started
        share.seconds += seconds
        share.calls += 1
        return result, seconds
