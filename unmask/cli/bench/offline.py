"""Puts an engine in this process under a load."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from unmask.cli.bench.machine import peak_memory
from unmask.cli.bench.probes import counting_head_flops, flops_per_row
from unmask.cli.bench.results import EngineFigures, Outcome, Run
from unmask.cli.bench.shapes import Json, model_folder
from unmask.cli.bench.sweep import Load
from unmask.cli.bench.workload import Item
from unmask.config.engine import EngineConfig
from unmask.engine.engine import Engine
from unmask.engine.output.records import RequestOutput
from unmask.errors import ParameterError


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
        engine.pool.forget()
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
