"""`unmask bench`: its options, and which of them go together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from unmask import EngineConfig, SamplingParams
from unmask.batch.input.columns import Columns
from unmask.batch.options import InputOptions
from unmask.cli.bench.shapes import SHAPES
from unmask.config.options import flag_of, given_options, option
from unmask.errors import ParameterError

MAX_RANDOM_TOKENS = 2**24  # in all prompts together
DEFAULT_REQUESTS = 64
_FOR_ROWS = {"input_format", "delimiter", "quoting", "answer_column", "score", "extract"}
_NOT_EMPTY = ("url", "tasks", "output", "answers", "plots")


@dataclass(frozen=True, kw_only=True)
class BenchOptions(InputOptions):
    url: str | None = option(None, "Measure the OpenAI-compatible server at this address, instead of an engine here.")
    timeout: float | None = option(
        None, "Seconds that the server may stay silent before a request fails; by default 300.", above=0, high=86400
    )
    shape: str | None = option(None, f"Dummy weights in a model's shape: {', '.join(SHAPES)}.")

    answer_column: str | None = option(None, "The input's right answers; by default `answer`.")
    score: str | None = option(
        None, "exact (the default), number (the last one), or your FILE.py:FUNCTION of (answer, row), from 0 to 1."
    )
    extract: str | None = option(None, "Score only the last match of this regular expression, or its group.")
    tasks: str | None = option(
        None, "The demo's tasks: all, some such as sort,reverse, or demo-reasoning's: arithmetic."
    )
    prompt_tokens: str | None = option(None, "Random prompts of this length, or of lengths in a range such as 32-256.")
    shared_tokens: int = option(0, "Start every random prompt with this many more tokens, the same in each.", low=0)
    requests: int | None = option(
        None,
        f"Requests per run; by default the whole input, or {DEFAULT_REQUESTS} or the top concurrency if that is more.",
        low=1,
        high=10**6,
    )

    concurrency: str | None = option(None, "The most requests in flight; 1,8,32 is three runs. By default no limit.")
    rate: str | None = option(None, "Arrivals per second; 2,4 is two runs. By default all are there at the start.")
    sweep: Sequence[str] = option((), "Settings to try in every combination: 'commit=threshold threshold=0.5,0.9'.")
    warmup: int | None = option(None, "Untimed requests before each run; by default 1, and all on a GPU here.", low=0)

    profile: bool = option(False, "Repeat each run, and show the time of each stage of a step and each kernel.")
    output: str | None = option(None, "Write the results, hardware and versions to this new JSON file.")
    answers: str | None = option(None, "Write each request's answer and score in each run to this new .jsonl file.")
    plots: str | None = option(
        None, "Draw throughput.png and accuracy.png into this folder, which may not have them yet."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shape is not None and self.shape not in SHAPES:
            raise ParameterError("shape", f"--shape must be one of {', '.join(SHAPES)}; got {self.shape!r}")
        _refuse({name for name in _NOT_EMPTY if getattr(self, name) == ""}, "is empty")

    def check_with(self, columns: Columns, config: EngineConfig) -> None:
        """Refuses the flags that do not go together."""
        given, of_engine = set(given_options(self)), set(given_options(config))
        if len(sources := sorted(given & {"input", "tasks", "prompt_tokens"})) > 1:
            raise ParameterError(sources[0], f"give only one of {' and '.join(map(flag_of, sources))}")
        if not self.input:
            _refuse((given & _FOR_ROWS) | set(given_options(columns)), "needs --input")
        if not (lengths := self.random_lengths):
            _refuse(given & {"shared_tokens"}, "needs --prompt-tokens")
        elif (lengths[1] + self.shared_tokens) * (self.requests or DEFAULT_REQUESTS) > MAX_RANDOM_TOKENS:
            raise ParameterError("prompt_tokens", f"the random prompts are past {MAX_RANDOM_TOKENS:,} tokens in all")
        if self.url:
            _refuse(given & {"shape", "profile"}, "needs an engine in this process; leave out --url")
            _refuse(of_engine - {"model"}, "is for the server to set; it cannot be honoured with --url")
        else:
            _refuse(given & {"timeout"}, "needs --url")
        if self.shape:
            _refuse(of_engine & {"model", "revision"}, "cannot be combined with --shape")

    @property
    def random_lengths(self) -> tuple[int, int] | None:
        """The shortest and longest prompt, if the prompts are random."""
        if self.prompt_tokens is None:
            return (32, 256) if self.shape and not (self.input or self.tasks) else None
        found = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", self.prompt_tokens)
        if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
            raise ParameterError("prompt_tokens", f"--prompt-tokens is like 128 or 32-256; got {self.prompt_tokens!r}")
        return int(found[1]), int(found[2] or found[1])


def bench(
    context: typer.Context,
    columns: Columns,
    options: BenchOptions,
    config: EngineConfig,
    params: SamplingParams,
    api_key: Annotated[str | None, typer.Option(envvar="UNMASK_API_KEY", help="The bearer token for --url.")] = None,
) -> int:
    """Measure throughput, latency and accuracy, offline or against a running server."""
    from unmask.cli.bench.job import run_benchmark

    named = context.params["model"] is not None  # `config` cannot tell `--model demo` from no flag
    return run_benchmark(options, columns, config, params, named, api_key)


def _refuse(names: set[str], reason: str) -> None:
    if names:
        raise ParameterError(min(names), f"{flag_of(min(names))} {reason}")
