"""Draws throughput against load, and accuracy against speed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from textwrap import fill

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from unmask.cli.bench.results import Report, Result
from unmask.cli.bench.workload import Load


@rc_context({"text.parse_math": False})  # a $ in a model's name or a setting is not LaTeX
def write_plots(report: Report, folder: Path) -> list[Path]:
    """Writes the plots, and returns their paths. Runs in which every request failed are left out."""
    served = [result for result in report.results if result.tokens_per_second is not None]
    scored = [result for result in served if result.accuracy is not None]
    throughput = _throughput if len({result.point.load for result in served}) > 1 else _bars
    paths = []
    for name, draw, results in (("throughput", throughput, served), ("accuracy", _accuracy, scored)):
        if results:
            figure = Figure(figsize=(8, 4.8), layout="constrained")
            axes = figure.subplots()
            draw(axes, results)
            axes.set_title(report.heading(), loc="left", fontsize=9, wrap=True)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
            axes.set_axisbelow(True)
            if any(axes.get_legend_handles_labels()):
                figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
            paths.append(folder / f"{name}.png")
            figure.savefig(paths[-1], dpi=150)
    return paths


def _throughput(axes: Axes, results: Sequence[Result]) -> None:
    by_rate = len({result.point.load.rate for result in results}) > 1

    def load(result: Result) -> float:
        in_flight = min(result.point.load.concurrency or result.requests, result.requests)
        return (result.point.load.rate or 0) if by_rate else in_flight

    def name(result: Result) -> str:
        limit = result.point.load.concurrency
        return f"{result.point.label} concurrency {limit}".strip() if by_rate and limit else result.point.label

    for label, line in _grouped(sorted(results, key=load), name).items():
        axes.plot([load(r) for r in line], [r.tokens_per_second or 0 for r in line], "o-", label=label)
    ticks = sorted(set(map(load, results)))
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(0, 1.1 * max(result.tokens_per_second or 1 for result in results))
    axes.set(xlabel="arrivals per second" if by_rate else "concurrent requests", ylabel="returned tokens per second")


def _bars(axes: Axes, results: Sequence[Result]) -> None:
    """A bar for each setting. It takes the curve's place when all runs have the same load."""
    speeds = [result.tokens_per_second or 0 for result in results]
    labels = [fill(result.point.label, 36) for result in results]
    axes.bar_label(axes.barh(range(len(results)), speeds, height=0.6, tick_label=labels), fmt="{:,.1f}", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(xlabel=f"returned tokens per second; {_load_name(results[0].point.load)}")


def _load_name(load: Load) -> str:
    return f"concurrency {load.concurrency or 'all'}" + (f"; {load.rate:g} arrivals/s" if load.rate else "")


def _accuracy(axes: Axes, results: Sequence[Result]) -> None:
    """A line for each sweep under each load. Its points are marked with the values that differ along it."""
    several_loads = len({result.point.load for result in results}) > 1

    def name(result: Result) -> str:
        return "; ".join(filter(None, [result.point.series, _load_name(result.point.load) * several_loads]))

    for label, line in _grouped(results, name).items():
        places = [(result.tokens_per_second or 0, result.accuracy or 0) for result in line]
        (drawn,) = axes.plot(*zip(*places, strict=True), "o-", label=label)
        varied = [key for key in line[0].point.settings if len({str(r.point.settings[key]) for r in line}) > 1]
        for result, place in zip(line, places, strict=True):
            axes.vlines(place[0], *result.accuracy_interval or (0, 0), color=drawn.get_color(), alpha=0.4)
            mark = ", ".join(str(result.point.settings[key]) for key in varied)
            axes.annotate(mark, place, (5, 5), textcoords="offset points", fontsize=8, color=drawn.get_color())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(0.08)
    low, high = axes.get_ylim()
    room = (high - low) / 20  # for a point at 0 or 100%, and its mark
    axes.set_ylim(max(low, -room), min(high, 1 + room))
    axes.set(xlabel="returned tokens per second", ylabel="accuracy, with its 95% interval")


def _grouped(results: Sequence[Result], name: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[name(result)].append(result)
    return groups
