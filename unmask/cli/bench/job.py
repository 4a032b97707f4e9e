"""A whole `unmask bench`: sets up the requests and their target, measures, and prints and saves the results."""

from pathlib import Path

from unmask.batch.input.columns import Columns
from unmask.batch.input.files import SUFFIXES, say
from unmask.cli.bench.client import Client
from unmask.cli.bench.machine import describe_machine, matmul_ceilings
from unmask.cli.bench.offline import Offline, Profile, dummy_engine
from unmask.cli.bench.results import Report, Result, answer_lines, score_of
from unmask.cli.bench.shapes import SHAPES
from unmask.cli.bench.workload import Item, Load, Point, points_of, random_items, row_items, spread, task_items
from unmask.cli.commands.bench import DEFAULT_REQUESTS, BenchOptions
from unmask.config.engine import EngineConfig
from unmask.config.sampling import SamplingParams
from unmask.engine.engine import Engine
from unmask.errors import ParameterError, require_extra

OWN_TASKS = {"demo": "all", "demo-reasoning": "arithmetic"}  # what each built-in model is sent by default
RANDOM_PROMPT_DEFAULTS = SamplingParams(max_tokens=64, ignore_eos=True)
SERVER_VOCABULARY = 256  # a server does not report its vocabulary size, and every model has these ids
MAX_REASONS = 5


def run_benchmark(
    options: BenchOptions,
    columns: Columns,
    config: EngineConfig,
    params: SamplingParams,
    model_is_named: bool,
    api_key: str | None,
) -> int:
    """Runs every point of the sweep, and returns the exit status. What needs no model is checked before it loads."""
    options.check_with(columns, config)
    points = points_of(options.concurrency, options.rate, options.sweep)
    most = max(point.load.concurrency or 0 for point in points)
    count, lengths = options.requests or max(DEFAULT_REQUESTS, most), options.random_lengths
    _prepare_outputs(options)
    target: Offline | Client | None = None
    model = f"{options.shape} (dummy)" if options.shape else config.model
    if options.url:
        target = Client(options.url, model if model_is_named else None, api_key, options.timeout or 300)
        model = target.model

    if options.input:
        items, source = row_items(options, columns), ", ".join(options.input)
    elif not lengths:
        if not (tasks := options.tasks or OWN_TASKS.get(model)):
            raise ParameterError("input", "say what to send: --input FILE, --tasks all or --prompt-tokens 32-256")
        items, source = task_items(tasks, count), f"the demo's tasks ({tasks})"
    engine = None
    if target is None:
        engine = dummy_engine(SHAPES[options.shape], config) if options.shape else Engine(config)
        target = Offline(engine)
    if lengths:  # these come after the engine, since they need its vocabulary
        vocabulary = engine.model.vocab_size if engine else SERVER_VOCABULARY
        items = random_items(spread(*lengths, count), vocabulary, options.shared_tokens)
        source = f"{' to '.join(map(str, dict.fromkeys(lengths)))} random tokens"
        source += f" after {options.shared_tokens} shared" if options.shared_tokens else ""
        params = params.over(RANDOM_PROMPT_DEFAULTS)
        say("On random tokens, a rule that goes by confidence misstates real speed: compare tokens/forward.")
    elif engine and not engine.tokenizer and any(item.check or item.chat for item in items):
        raise ParameterError("input", "chats and answers need a tokenizer, and this model has none")
    if most > len(items):
        say(f"With {len(items):,} requests, a concurrency of {most:,} is never reached.")

    shape = {"model": options.shape, "load_format": "dummy"} if options.shape else {}
    report = Report(
        model=model,
        url=options.url,
        workload=f"{len(items):,} requests: {source}",
        machine=describe_machine(engine.kernels if engine else None),
        engine=vars(config) | shape if engine else None,
        sampling_params=params.given(),
        matmul_flops_per_second=matmul_ceilings(engine.kernels) if engine else {},
    )
    print(report.heading() + "\n", flush=True)
    for point in points:  # settings that the model refuses are found before the first run
        first = point.apply(items, params)[0]
        if engine:
            engine.input_processor.resolve(first.params)
    try:
        for number, point in enumerate(points, 1):
            report.results.append(result := _measure(target, point, point.apply(items, params), options, report))
            say(f"run {number} of {len(points)}: {result.seconds:.1f} s", *_failures(result))
    finally:  # after Ctrl-C, the finished runs are still shown and saved
        if report.results:
            try:
                report.show()
            finally:  # standard output may be a pipe that has closed
                _save(report, options)
    return int(any(result.failed for result in report.results))


def _measure(
    target: Offline | Client, point: Point, items: list[Item], options: BenchOptions, report: Report
) -> Result:
    """Makes the report's next run, after its warm-up."""
    warmup = options.warmup
    if warmup is None:  # a GPU compiles kernels and captures graphs when it first meets each batch size
        warmup = len(items) if report.machine.gpu else 1
    if warmup:
        target.run(items[:warmup], Load(point.load.concurrency))
    run = target.run(items, point.load)
    scores = list(map(score_of, items, run.outcomes))
    if options.answers:
        with Path(options.answers).expanduser().open("ab") as file:
            file.writelines(answer_lines(len(report.results) + 1, point, items, run, scores))
    result = Result(point, run, scores, max(report.matmul_flops_per_second.values(), default=None))
    if isinstance(target, Offline) and options.profile and result.failed < result.requests:
        with Profile(target.engine).recording() as profile:  # in a second run, since timing each kernel slows it down
            target.run(items, point.load)
        result.profile = profile.shares()
    return result


def _prepare_outputs(options: BenchOptions) -> None:
    """Refuses, before any run, a file that cannot be written or that would replace one with contents."""
    if options.answers and SUFFIXES.get(Path(options.answers).suffix) != "jsonl":
        raise ParameterError("answers", f"--answers must be a new .jsonl file of its own, and {options.answers} is not")
    files = [("output", options.output), ("answers", options.answers)]
    if options.plots:
        require_extra("plot", "matplotlib")
        files += [("plots", f"{options.plots}/{name}.png") for name in ("throughput", "accuracy")]
    taken = set()
    for flag, path in ((flag, Path(name).expanduser()) for flag, name in files if name):
        if path.is_dir() or (path.is_file() and path.stat().st_size) or path.resolve() in taken:
            raise ParameterError(flag, f"--{flag} would replace {path}; give a new name, or delete it first")
        taken.add(path.resolve())
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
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

        say(*(f"wrote {path}" for path in write_plots(report, Path(options.plots).expanduser())))
