"""The requests of a benchmark: rows of a file, the demo's tasks, or random token ids."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from unmask.batch.columns import TEMPLATE, is_set, prompt_of, settings_of
from unmask.batch.readers import Format, Record, format_of, read_records, unreadable
from unmask.demo import arithmetic
from unmask.demo.tasks import MAX_UNSEEN, TASKS
from unmask.errors import ParameterError
from unmask.reasoning import boxed_answer
from unmask.sampler.params import SamplingParams

ANSWER = "answer"
OWN_TASKS = {"demo": "all", "demo-reasoning": "arithmetic"}  # what each built-in model is sent by default
_UNSEEN: dict[str, Callable[[int], Sequence[Any]]] = {name: task.unseen for name, task in TASKS.items()}
_UNSEEN["arithmetic"] = arithmetic.unseen


@dataclass(frozen=True, slots=True)
class Item:
    """One request."""

    prompt: Any  # text, token ids, or with `chat` a list of messages
    chat: bool = False
    params: SamplingParams = field(default_factory=SamplingParams)
    check: Callable[[str], bool] | None = None  # whether an answer is right


def random_items(lengths: Sequence[int], vocabulary: int, shared: int = 0) -> list[Item]:
    """All prompts start with the same `shared` tokens, which `lengths` do not count."""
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


@dataclass(frozen=True, slots=True)
class PromptFile:
    """Rows as `unmask batch` reads them, which may also have an answer."""

    path: Path
    format: Format | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    chat: bool = False

    def items(self, limit: int | None) -> list[Item]:
        """A broken row stops the benchmark, since skipping it would change the workload."""
        items = []
        for record in islice(read_records(self.path, self.format or format_of(self.path), self.prompt_column), limit):
            try:
                items.append(self._item(record))
            except ParameterError as error:
                raise unreadable(self.path, f"on line {record.line}, {error}") from None
        if not items:
            raise ParameterError("input", f"{self.path} has no rows, so there is nothing to measure")
        if self.answer_column and not any(item.check for item in items):
            raise ParameterError("answer_column", f"no row of {self.path} has an answer in {self.answer_column!r}")
        return items

    def _item(self, record: Record) -> Item:
        fields = record.fields
        if record.fault:
            raise ParameterError("input", record.fault)
        prompt, chat = prompt_of(fields, self.prompt_column, self.chat)
        if template := [name for name in TEMPLATE if is_set(fields.get(name))]:
            raise ParameterError("input", f"a benchmark does not take {template[0]}")
        params = SamplingParams(**settings_of(fields, self.prompt_column))
        return Item(prompt, chat, params, self._check(fields))

    def _check(self, fields: dict[str, Any]) -> Callable[[str], bool] | None:
        column = (self.answer_column or ANSWER).casefold()
        answer = next((value for name, value in fields.items() if name.casefold() == column and is_set(value)), "")
        if isinstance(answer, bool) or not isinstance(answer, str | int | float):
            raise ParameterError("input", "an answer must be text or a number")
        return partial(_matches, expected) if (expected := str(answer).strip()) else None


def _matches(expected: str, answer: str) -> bool:
    """6 matches "6.0", as tables write integers in a column with gaps. Accents match however they are composed."""
    expected, answer = normalize("NFC", expected), normalize("NFC", answer)
    spellings = {expected, re.sub(r"^(-?[0-9]+)\.0$", r"\1", expected)}
    return not spellings.isdisjoint((answer.strip(), boxed_answer(answer)))
