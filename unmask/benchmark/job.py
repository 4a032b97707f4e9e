"""A whole `unmask bench`: sets up the requests and their target, measures, and prints and saves the results."""

import sys
from dataclasses import replace
from pathlib import Path

from unmask.benchmark.client import Client
from unmask.benchmark.machine import describe_machine, matmul_ceilings
from unmask.benchmark.offline import Offline, dummy_engine
from unmask.benchmark.options import DEFAULT_REQUESTS, BenchOptions
from unmask.benchmark.probes import Profile
from unmask.benchmark.report import Report, profile_table, results_table
from unmask.benchmark.results import Result, summarize
from unmask.benchmark.shapes import SHAPES
from unmask.benchmark.sweep import Load, Point, points_of, words
from unmask.benchmark.workload import OWN_TASKS, Item, PromptFile, random_items, spread, task_items
from unmask.engine.config import EngineConfig
from unmask.engine.engine import Engine
from unmask.errors import ParameterError, require_extra
from unmask.sampler.params import SamplingParams

RANDOM_PROMPT_DEFAULTS = SamplingParams(max_tokens=64, ignore_eos=True)
SERVER_VOCABULARY = 256  # a server does not report its vocabulary size, and every model has these ids
MAX_REASONS = 5
NOTHING_TO_SEND = "say what to send: --input FILE, --tasks all or --prompt-tokens 32-256"


def run_benchmark(options: BenchOptions, config: EngineConfig, params: SamplingParams, api_key: str | None) -> Report:
    """Every check that needs no model is made before the model loads."""
    options.check_engine_options(config)
    points = points_of(options.concurrency, options.rate, options.sweep)
    most = max(point.load.concurrency or 0 for point in points)
    if not (options.requests or options.input):
        options = replace(options, requests=max(DEFAULT_REQUESTS, most))
    count, lengths = options.requests or 0, options.random_lengths
    items = _real_items(options, count) if options.input or options.tasks else []
    if not (items or lengths or options.url or config.model in OWN_TASKS):
        raise ParameterError("input", NOTHING_TO_SEND)
    _prepare_outputs(options)

    target = _target(options, config, api_key)
    engine = target.engine if isinstance(target, Offline) else None
    model = target.model if isinstance(target, Client) else config.model
    engine_options = vars(config)
    if options.shape:
        model = f"{options.shape} (dummy)"
        engine_options = vars(config) | {"model": options.shape, "load_format": "dummy"}
    if not (items or lengths):  # a server's model is not known until here
        if model not in OWN_TASKS:
            raise ParameterError("input", NOTHING_TO_SEND)
        options = replace(options, tasks=OWN_TASKS[model])
        items = _real_items(options, count)
    if lengths:
        vocabulary = engine.model.vocab_size if engine else SERVER_VOCABULARY
        items = random_items(spread(*lengths, count), vocabulary, options.shared_tokens)
        params = params.over(RANDOM_PROMPT_DEFAULTS)
        _note("On random tokens, a rule that goes by confidence misstates real speed: compare tokens/forward.")
    elif engine and not engine.tokenizer and any(item.check or item.chat for item in items):
        raise ParameterError("input", "chats and answers need a tokenizer, and this model has none")
    if most > len(items):
        _note(f"With {len(items):,} requests, a concurrency of {most:,} is never reached.")
    ceilings = matmul_ceilings(engine.kernels) if engine else {}
    report = Report(
        model=model,
        url=options.url,
        workload=f"{len(items):,} requests: {_source(options)}",
        machine=describe_machine(engine.kernels if engine else None),
        engine=engine_options if engine else None,
        sampling_params=params.given(),
        matmul_flops_per_second=ceilings,
        results=[],
    )
    print(report.heading() + "\n", flush=True)
    for point in points:  # settings that the model refuses are found before the first run
        first = point.apply(items, params)[0]
        if engine:
            engine.input_processor.resolve(first.params)
    try:
        for number, point in enumerate(points, 1):
            result = _measure(target, point, point.apply(items, params), options, max(ceilings.values(), default=None))
            report = replace(report, results=[*report.results, result])
            _note(f"run {number} of {len(points)}: {result.seconds:.1f} s", *_failures(result))
    finally:  # after Ctrl-C, the finished runs are still shown and saved
        if report.results:
            try:
                _show(report)
            finally:  # standard output may be a pipe that has closed
                _save(report, options)
    return report


def _measure(
    target: Offline | Client, point: Point, items: list[Item], options: BenchOptions, ceiling: float | None
) -> Result:
    engine, warmup = target.engine if isinstance(target, Offline) else None, options.warmup
    if warmup is None:  # a GPU compiles kernels and captures graphs when it first meets each batch size
        warmup = len(items) if engine and engine.kernels.device.type == "cuda" else 1
    if warmup:
        target.run(items[:warmup], Load(point.load.concurrency))
    result = summarize(point, items, target.run(items, point.load), ceiling)
    if not (engine and options.profile and result.failed < result.requests):
        return result
    with Profile(engine).recording() as profile:  # in a second run, since timing each kernel slows it down
        target.run(items, point.load)
    return replace(result, profile=profile.shares())


def _real_items(options: BenchOptions, count: int) -> list[Item]:
    if options.input is None:
        return task_items(words(options.tasks or "all"), count)
    path = Path(options.input).expanduser()
    file = PromptFile(path, options.input_format, options.prompt_column, options.answer_column, options.chat)
    items = file.items(options.requests)
    if len(items) < (options.requests or 0):
        raise ParameterError("requests", f"--requests is past the {len(items):,} rows of {path}")
    return items


def _source(options: BenchOptions) -> str:
    if lengths := options.random_lengths:
        shared = f" after {options.shared_tokens} shared" if options.shared_tokens else ""
        return f"{' to '.join(map(str, dict.fromkeys(lengths)))} random tokens{shared}"
    return options.input or f"the demo's tasks ({options.tasks})"


def _target(options: BenchOptions, config: EngineConfig, api_key: str | None) -> Offline | Client:
    if options.url:
        model = None if config.model == EngineConfig().model else config.model
        return Client(options.url, model, api_key, options.timeout or 300)
    return Offline(dummy_engine(SHAPES[options.shape], config) if options.shape else Engine(config))


def _prepare_outputs(options: BenchOptions) -> None:
    if options.plots:
        require_extra("plot", "matplotlib")
        Path(options.plots).expanduser().mkdir(parents=True, exist_ok=True)
    if options.output:
        path = Path(options.output).expanduser()
        if path.is_dir() or (options.input and path.exists() and path.samefile(Path(options.input).expanduser())):
            raise ParameterError("output", f"--output cannot be a folder or the input, and {path} is")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():  # fail before the runs if it cannot be written
            path.touch()
            path.resolve().unlink()


def _failures(result: Result) -> list[str]:
    lines = [f"unmask: {count} of {result.requests} requests failed: {why}" for why, count in result.errors.items()]
    more = len(lines) - MAX_REASONS
    return lines[:MAX_REASONS] + [f"unmask: and {more} more reasons, which --output keeps"] * (more > 0)


def _show(report: Report) -> None:
    print(results_table(report.results))
    if any(result.latency_seconds for result in report.results):
        print("\nTimes are the 50th / 90th / 99th percentiles.")
    for number, result in enumerate(report.results, 1):
        if result.profile:
            print(f"\nProfile of run {number}\n\n{profile_table(result.profile)}")


def _save(report: Report, options: BenchOptions) -> None:
    if options.output:
        report.write(Path(options.output).expanduser())
    if options.plots:
        from unmask.benchmark.plots import write_plots

        _note(*(f"wrote {path}" for path in write_plots(report, Path(options.plots).expanduser())))


def _note(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)
