"""Throughput figures for a batch of requests, and a progress bar that shows them."""

import time
from typing import Self

from rich import progress
from rich.console import Console, RenderableType

from unmask.engine.output.records import RequestOutput


class Progress:
    """The bar is drawn on standard error, and only if that is a terminal."""

    def __init__(self, total: int | None, visible: bool = True) -> None:
        self.tokens = 0
        self.forwards = 0
        self._started = time.perf_counter()
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not (visible and console.is_terminal),
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def add(self, output: RequestOutput) -> None:
        """Counts a finished request."""
        self.tokens += sum(len(answer.token_ids) for answer in output.outputs)
        self.forwards += sum(answer.forwards for answer in output.outputs)
        self._bar.update(self._task, advance=1, description=self.summary())

    def renderable(self) -> RenderableType:
        """The bar, for a caller that draws its own screen."""
        return self._bar.get_renderable()

    def summary(self) -> str:
        """Tokens per forward is per answer, so batching does not inflate it: an autoregressive model gets about 1."""
        seconds = time.perf_counter() - self._started
        return (
            f"{self.tokens:,} tokens in {seconds:.2f} s: {self.tokens / seconds:,.0f} tokens/s, "
            f"{self.tokens / max(self.forwards, 1):.1f} tokens per forward"
        )
