"""The requests of a benchmark: rows of a data set, the demo's tasks, or random token ids."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from unmask.batch.input.columns import FORM, TEMPLATE, Columns
from unmask.batch.input.files import Shard, unreadable
from unmask.batch.input.readers import Record, read_records
from unmask.cli.bench.scoring import Check, Scorer
from unmask.config.sampling import SamplingParams
from unmask.demo import arithmetic
from unmask.demo.tasks import MAX_UNSEEN, TASKS
from unmask.errors import ParameterError

OWN_TASKS = {"demo": "all", "demo-reasoning": "arithmetic"}  # what each built-in model is sent by default
_UNSEEN: dict[str, Callable[[int], Sequence[Any]]] = {name: task.unseen for name, task in TASKS.items()}
_UNSEEN["arithmetic"] = arithmetic.unseen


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


def task_items(names: Sequence[str], count: int) -> list[Item]:
    """Problems that the built-in models never saw in training, from each task in turn. "all" is those of `demo`."""
    names = list(TASKS if list(names) == ["all"] else dict.fromkeys(names))
    if not names or set(names) - _UNSEEN.keys():
        raise ParameterError("tasks", f"--tasks takes all, or some of {', '.join(_UNSEEN)}; got {','.join(names)!r}")
    if count > MAX_UNSEEN * len(names):
        raise ParameterError("requests", f"--requests is past the {MAX_UNSEEN} problems that each task has")
    in_turn = zip(*(_UNSEEN[name](-(-count // len(names))) for name in names), strict=True)
    problems = islice(chain.from_iterable(in_turn), count)
    return [Item([{"role": "user", "content": p.prompt}], chat=True, check=p.check) for p in problems]


def row_items(shards: Sequence[Shard], columns: Columns, scorer: Scorer, limit: int | None) -> list[Item]:
    """Rows as `unmask batch` reads them. A broken one stops the benchmark, since a skip would change the workload."""
    items = []
    for record in islice(read_records(shards, columns), limit):
        try:
            items.append(_item(record, columns, scorer))
        except ParameterError as error:
            raise unreadable(record.file or shards[0].name, f"on line {record.line}, {error}") from None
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
