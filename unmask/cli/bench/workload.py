"""What a benchmark sends, and how.

Its requests are rows of a data set, the demo's tasks, or random token ids. It sends them at each of its points: every
load under every decoding setting.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, product
from typing import Any

from unmask.batch.input.columns import FORM, SETTINGS, TEMPLATE, Columns, from_cell
from unmask.batch.input.files import say, unreadable
from unmask.batch.input.listing import find_shards
from unmask.batch.input.readers import Record, read_records
from unmask.batch.input.survey import Survey
from unmask.cli.bench.scoring import ANSWER, Check, Scorer
from unmask.cli.commands.bench import BenchOptions
from unmask.config.options import construct
from unmask.config.sampling import SamplingParams
from unmask.demo import arithmetic
from unmask.demo.tasks import MAX_UNSEEN, TASKS
from unmask.errors import ParameterError

_UNSEEN: dict[str, Callable[[int], Sequence[Any]]] = {name: task.unseen for name, task in TASKS.items()}
_UNSEEN["arithmetic"] = arithmetic.unseen
MAX_POINTS = 1000
MAX_CONCURRENCY = 4096


@dataclass(frozen=True, slots=True)
class Item:
    """One request."""

    prompt: Any  # text, token ids, or with `chat` a list of messages
    chat: bool = False
    params: SamplingParams = field(default_factory=SamplingParams)
    check: Check | None = None
    id: Any = None
    expected: Any = None  # the row's own answer


def random_items(lengths: Sequence[int], vocabulary: int, shared: int = 0) -> list[Item]:
    """Prompts of random ids. All start with the same `shared` tokens, which `lengths` do not count."""
    rng = random.Random(0)
    prefix = rng.choices(range(vocabulary), k=shared)
    return [Item(prefix + rng.choices(range(vocabulary), k=length)) for length in lengths]


def spread(shortest: int, longest: int, count: int) -> list[int]:
    rng = random.Random(0)
    return [rng.randint(shortest, longest) for _ in range(count)]


def task_items(tasks: str, count: int) -> list[Item]:
    """Problems that the built-in models never saw in training, from each task in turn. "all" is those of `demo`."""
    names = list(TASKS if _words(tasks) == ["all"] else dict.fromkeys(_words(tasks)))
    if not names or set(names) - _UNSEEN.keys():
        raise ParameterError("tasks", f"--tasks takes all, or some of {', '.join(_UNSEEN)}; got {tasks!r}")
    if count > MAX_UNSEEN * len(names):
        raise ParameterError("requests", f"--requests is past the {MAX_UNSEEN} problems that each task has")
    in_turn = zip(*(_UNSEEN[name](-(-count // len(names))) for name in names), strict=True)
    problems = islice(chain.from_iterable(in_turn), count)
    return [Item([{"role": "user", "content": p.prompt}], chat=True, check=p.check) for p in problems]


def row_items(options: BenchOptions, columns: Columns) -> list[Item]:
    """Rows as `unmask batch` reads them. A broken one stops the benchmark, since a skip would change the workload."""
    scorer, items = Scorer(options.score, options.extract, options.answer_column), []
    with find_shards(options) as shards:
        if (rows := Survey(shards, columns).rows) < (options.requests or 0):
            raise ParameterError("requests", f"--requests is past the {rows:,} rows of the input")
        for record in islice(read_records(shards, columns), options.requests):
            try:
                items.append(_item(record, columns, scorer))
            except ParameterError as error:
                raise unreadable(record.file or shards[0].name, f"on line {record.line}, {error}") from None
    scored = sum(item.check is not None for item in items)
    if not scored and (options.answer_column or options.score or options.extract):
        raise ParameterError("answer_column", f"no row has an answer in {options.answer_column or ANSWER!r}")
    say(*(note for shard in shards for note in shard.notes))
    if 0 < scored < len(items):
        say(f"Accuracy is over the {scored:,} of {len(items):,} rows that have an answer.")
    return items


def _item(record: Record, columns: Columns, scorer: Scorer) -> Item:
    fields = record.fields
    if record.fault:
        raise ParameterError("input", record.fault)
    prompt, chat = columns.prompt_of(fields)
    if others := columns.settings_of(fields, (*TEMPLATE, *FORM)):
        raise ParameterError("input", f"a benchmark does not take {min(others)}")
    params = SamplingParams(**columns.settings_of(fields))
    return Item(prompt, chat, params, scorer.check_for(fields), record.id, scorer.expected(fields))


@dataclass(frozen=True, slots=True)
class Load:
    concurrency: int | None = None  # the most requests in flight; None is no limit
    rate: float | None = None  # arrivals per second; None sends a request as soon as there is room

    def arrivals(self, count: int) -> Sequence[float | None]:
        """Poisson arrival times, in seconds from the start. Latency counts from arrival, so it includes queueing."""
        if self.rate is None:
            return [None] * count
        rng = random.Random(0)
        gaps = [rng.expovariate(1) for _ in range(count - 1)]
        stretch = len(gaps) / self.rate / (sum(gaps) or 1)  # so that even a short run has the given mean rate
        return list(accumulate((gap * stretch for gap in gaps), initial=0.0))


@dataclass(frozen=True, slots=True)
class Point:
    load: Load = Load()
    settings: dict[str, Any] = field(default_factory=dict)  # the swept fields of `SamplingParams`
    series: str = ""  # the sweep that it came from

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.settings.items())

    def apply(self, items: Sequence[Item], base: SamplingParams) -> list[Item]:
        """The items with their final settings. A shared seed is varied by item, so that their draws differ."""
        if clash := {name for item in items for name in item.params.given()} & self.settings.keys():
            raise ParameterError("sweep", f"{min(clash)} cannot be swept, since rows of the input set their own")
        shared = replace(base, **self.settings)
        seeded = (shared if shared.seed is None else replace(shared, seed=shared.seed ^ n) for n in range(len(items)))
        return [replace(item, params=item.params.over(own)) for item, own in zip(items, seeded, strict=True)]


def points_of(concurrency: str | None, rate: str | None, sweeps: Sequence[str]) -> list[Point]:
    """Parses the flags. A sweep is `name=a,b other=c`, and stands for every combination."""
    counts = _numbers("concurrency", concurrency, int, 1, MAX_CONCURRENCY)
    rates = _numbers("rate", rate, float, 1e-3, 1e6)
    parsed = [(sweep, _choices(sweep)) for sweep in sweeps] or [("", {})]
    if len(counts) * len(rates) * sum(math.prod(map(len, choices.values())) for _, choices in parsed) > MAX_POINTS:
        raise ParameterError("sweep", f"the sweep has more than {MAX_POINTS} runs")
    return [
        Point(Load(count, each), dict(zip(choices, values, strict=True)), sweep)
        for sweep, choices in parsed
        for values, count, each in product(product(*choices.values()), counts, rates)
    ]


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _numbers(name: str, text: str | None, kind: type, low: float, high: float) -> list[Any]:
    if text is None:
        return [None]
    try:
        numbers = [kind(word) for word in _words(text)]
    except ValueError:
        numbers = []
    if not numbers or not all(low <= number <= high for number in numbers):
        raise ParameterError(name, f"--{name} takes numbers from {low:g} to {high:.0f}, such as 1,8,32; got {text!r}")
    return numbers


def _choices(sweep: str) -> dict[str, list[Any]]:
    choices: dict[str, list[Any]] = {}
    name, valid = "", True
    for word in _words(sweep.replace(" =", "=").replace("=", "= ")):
        if word.endswith("="):
            name = word[:-1].replace("-", "_")
            valid &= name not in choices
            choices[name] = []
        elif valid := valid and bool(name):
            choices[name].append(from_cell(word, SETTINGS.get(name, str)))
            construct(SamplingParams, {name: choices[name][-1]})
    if not (valid and choices and all(choices.values())):
        raise ParameterError("sweep", f"--sweep names each setting once, as in 'threshold=0.5,0.9'; got {sweep!r}")
    return choices
