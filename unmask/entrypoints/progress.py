"""Throughput figures for a batch of requests, and a progress bar that shows them."""

import time
from typing import TYPE_CHECKING, Self

from rich import progress
from rich.console import Console, RenderableType

if TYPE_CHECKING:  # the driver of a batch job's replicas does without torch
    from unmask.engine.output.records import RequestOutput


class Progress:
    """Counts finished work. The bar is drawn on standard error, and only if that is a terminal."""

    def __init__(self, total: int | None, visible: bool = True, done: int = 0) -> None:
        """`done` is the part of `total` that an earlier run did."""
        self.finished = self.tokens = self.forwards = 0  # in this run
        self._started = time.perf_counter()
        console = Console(stderr=True)
        self.is_drawn = visible and console.is_terminal
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not self.is_drawn,
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.is_drawn:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def tokens_per_forward(self) -> float:
        """For each answer, so that batching does not inflate it: an autoregressive model gets about 1."""
        return self.tokens / max(self.forwards, 1)

    def add(self, output: "RequestOutput") -> None:
        """Counts a finished request."""
        answers = output.outputs
        self.count(1, sum(len(answer.token_ids) for answer in answers), sum(answer.forwards for answer in answers))

    def count(self, finished: int, tokens: int, forwards: int) -> None:
        self.finished += finished
        self.tokens += tokens
        self.forwards += forwards
        self._bar.update(self._task, advance=finished, description=self.summary())

    def renderable(self) -> RenderableType:
        """The bar, for a caller that draws its own screen."""
        return self._bar.get_renderable()

    def summary(self) -> str:
        return (
            f"{self.tokens:,} tokens in {self.seconds:.2f} s: {self.tokens / self.seconds:,.0f} tokens/s, "
            f"{self.tokens_per_forward:.1f} tokens per forward"
        )
