"""A whole `unmask bench`: sets up the requests and their target, measures, and prints and saves the results."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unmask.batch.input.columns import Columns
from unmask.batch.input.files import SUFFIXES, InputOptions, Shard
from unmask.batch.input.listing import find_shards
from unmask.batch.input.survey import survey
from unmask.cli.bench.client import Client
from unmask.cli.bench.machine import describe_machine, matmul_ceilings
from unmask.cli.bench.offline import Offline, Profile, dummy_engine
from unmask.cli.bench.options import DEFAULT_REQUESTS, BenchOptions
from unmask.cli.bench.results import Report, Result, Run, answer_lines, scores_of, summarize
from unmask.cli.bench.scoring import ANSWER, Scorer
from unmask.cli.bench.shapes import SHAPES
from unmask.cli.bench.workload import (
    OWN_TASKS,
    Item,
    Load,
    Point,
    points_of,
    random_items,
    row_items,
    spread,
    task_items,
    words,
)
from unmask.config.engine import EngineConfig
from unmask.config.sampling import SamplingParams
from unmask.engine.engine import Engine
from unmask.errors import ParameterError, require_extra

RANDOM_PROMPT_DEFAULTS = SamplingParams(max_tokens=64, ignore_eos=True)
SERVER_VOCABULARY = 256  # a server does not report its vocabulary size, and every model has these ids
MAX_REASONS = 5
NOTHING_TO_SEND = "say what to send: --input FILE, --tasks all or --prompt-tokens 32-256"


def run_benchmark(
    options: BenchOptions,
    input: InputOptions,
    columns: Columns,
    config: EngineConfig,
    params: SamplingParams,
    model_is_named: bool,
    api_key: str | None,
) -> Report:
    """Runs every point of the sweep. The checks that need no model are made before it loads."""
    options.check_source(input, columns)
    options.check_engine_options(config)
    points = points_of(options.concurrency, options.rate, options.sweep)
    most = max(point.load.concurrency or 0 for point in points)
    if not (options.requests or input.input):
        options = replace(options, requests=max(DEFAULT_REQUESTS, most))
    count, lengths = options.requests or 0, options.random_lengths(input)
    items = task_items(words(options.tasks), count) if options.tasks else []
    with find_shards(input) as shards:
        items = _row_items(options, shards, columns) if shards else items
        _check_inputs_are_safe(options, shards)
    if not (items or lengths or options.url or config.model in OWN_TASKS):
        raise ParameterError("input", NOTHING_TO_SEND)
    _prepare_outputs(options)

    target = _target(options, config, model_is_named, api_key)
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
        items = task_items(words(OWN_TASKS[model]), count)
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
        workload=f"{len(items):,} requests: {_source(options, input)}",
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
            sent = point.apply(items, params)
            run = _measure(target, point, sent, options)
            scores = scores_of(sent, run)
            if options.answers:
                with Path(options.answers).expanduser().open("ab" if number > 1 else "xb") as file:
                    file.writelines(answer_lines(number, point, sent, run, scores))
            result = summarize(point, run, scores, max(ceilings.values(), default=None))
            if engine and options.profile and result.failed < result.requests:
                with Profile(engine).recording() as profile:  # in a second run, since timing each kernel slows it down
                    target.run(sent, point.load)
                result = replace(result, profile=profile.shares())
            report = replace(report, results=[*report.results, result])
            _note(f"run {number} of {len(points)}: {result.seconds:.1f} s", *_failures(result))
    finally:  # after Ctrl-C, the finished runs are still shown and saved
        if report.results:
            try:
                report.show()
            finally:  # standard output may be a pipe that has closed
                _save(report, options)
    return report


def _measure(target: Offline | Client, point: Point, items: list[Item], options: BenchOptions) -> Run:
    engine, warmup = target.engine if isinstance(target, Offline) else None, options.warmup
    if warmup is None:  # a GPU compiles kernels and captures graphs when it first meets each batch size
        warmup = len(items) if engine and engine.kernels.device.type == "cuda" else 1
    if warmup:
        target.run(items[:warmup], Load(point.load.concurrency))
    return target.run(items, point.load)


def _row_items(options: BenchOptions, shards: Sequence[Shard], columns: Columns) -> list[Item]:
    scorer = Scorer(options.score, options.extract, options.answer_column)
    rows = survey(shards, columns).rows
    if rows < (options.requests or 0):
        raise ParameterError("requests", f"--requests is past the {rows:,} rows of the input")
    items = row_items(shards, columns, scorer, options.requests)
    scored = sum(item.check is not None for item in items)
    if not scored and (options.answer_column or options.score or options.extract):
        raise ParameterError("answer_column", f"no row has an answer in {options.answer_column or ANSWER!r}")
    _note(*(note for shard in shards for note in shard.notes))
    if 0 < scored < len(items):
        _note(f"Accuracy is over the {scored:,} of {len(items):,} rows that have an answer.")
    return items


def _source(options: BenchOptions, input: InputOptions) -> str:
    if lengths := options.random_lengths(input):
        shared = f" after {options.shared_tokens} shared" if options.shared_tokens else ""
        return f"{' to '.join(map(str, dict.fromkeys(lengths)))} random tokens{shared}"
    return ", ".join(input.input) or f"the demo's tasks ({options.tasks})"


def _target(options: BenchOptions, config: EngineConfig, model_is_named: bool, api_key: str | None) -> Offline | Client:
    if options.url:
        return Client(options.url, config.model if model_is_named else None, api_key, options.timeout or 300)
    return Offline(dummy_engine(SHAPES[options.shape], config) if options.shape else Engine(config))


def _check_inputs_are_safe(options: BenchOptions, shards: Sequence[Shard]) -> None:
    path = Path(options.output or "").expanduser()
    if options.output and (path.is_dir() or any(shard.is_at(path) for shard in shards)):
        raise ParameterError("output", f"--output cannot be a folder or the input, and {path} is")


def _prepare_outputs(options: BenchOptions) -> None:
    if options.plots:
        require_extra("plot", "matplotlib")
        Path(options.plots).expanduser().mkdir(parents=True, exist_ok=True)
    paths = [Path(name).expanduser() for name in (options.answers, options.output) if name]
    if options.answers and (SUFFIXES.get(paths[0].suffix) != "jsonl" or paths[0].exists() or paths[0] in paths[1:]):
        raise ParameterError("answers", f"--answers must be a new .jsonl file of its own, and {paths[0]} is not")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():  # fail before the runs if it cannot be written
            path.touch()
            path.resolve().unlink()


def _failures(result: Result) -> list[str]:
    lines = [f"unmask: {count} of {result.requests} requests failed: {why}" for why, count in result.errors.items()]
    more = len(lines) - MAX_REASONS
    return lines[:MAX_REASONS] + [f"unmask: and {more} more reasons, which --output keeps"] * (more > 0)


def _save(report: Report, options: BenchOptions) -> None:
    if options.output:
        report.write(Path(options.output).expanduser())
    if options.plots:
        from unmask.cli.bench.plots import write_plots

        _note(*(f"wrote {path}" for path in write_plots(report, Path(options.plots).expanduser())))


def _note(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)
