"""Shows a job's progress on standard error: a live line on a terminal, and a line now and then in a log."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from unmask.batch.output.lines import Result

LOG_SECONDS = 30.0
MAX_SHOWN_ERRORS = 5


class Meter:
    def __init__(self, total: int, done: int) -> None:
        self._total = total
        self._earlier = done
        self._rows = self._failed = self._tokens = self._forwards = 0  # in this run
        self._started = self._logged = time.perf_counter()
        self._warned: set[str] = set()
        self._console = Console(stderr=True)
        self._live = Live(
            console=self._console, get_renderable=lambda: Text(self.status()), transient=True, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def add(self, results: Sequence[Result]) -> None:
        for result in results:
            self._rows += 1
            self._tokens += result.tokens
            self._forwards += result.forwards
            if result.warning and result.warning not in self._warned:
                self._warned.add(result.warning)
                self._say(result.warning)
            if result.error:
                self._failed += 1
                if self._failed <= MAX_SHOWN_ERRORS:
                    self._say("".join(c if c.isprintable() else " " for c in result.error[:500]))
        if not self._console.is_terminal and time.perf_counter() - self._logged >= LOG_SECONDS:
            self._logged = time.perf_counter()
            self._say(self.status())

    def status(self) -> str:
        done, seconds = self._earlier + self._rows, time.perf_counter() - self._started
        status = f"{done:,} of {self._total:,} rows ({done * 100 // self._total}%)"
        if not self._rows:
            return status
        left = timedelta(seconds=round((self._total - done) * seconds / self._rows))
        return f"{status}, {self._rates(seconds)}, {left} left"

    def figures(self) -> str:
        seconds = time.perf_counter() - self._started
        per_forward = self._tokens / max(self._forwards, 1)
        return f"{self._rows:,} rows in {seconds:.2f} s: {self._rates(seconds)}, {per_forward:.1f} tokens per forward"

    def _rates(self, seconds: float) -> str:
        return f"{self._rows / seconds:,.1f} rows/s, {self._tokens / seconds:,.0f} tokens/s"

    def _say(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)
