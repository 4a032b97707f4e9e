"""`unmask quantize`: writes an NVFP4 checkpoint."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def quantize(
    output: Annotated[Path, typer.Option(help="A new or empty folder.")],
    model: Annotated[str, typer.Option(help="A Hub id, a folder, or a built-in model.")] = "demo",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a Hub model.")] = None,
    variant: Annotated[str | None, typer.Option(help="The way of decoding to record; by default by name.")] = None,
    layout: Annotated[str, typer.Option(metavar="modelopt|compressed-tensors", help="The tensor names.")] = "modelopt",
) -> None:
    """Write a copy of a model with NVFP4 weights."""
    from unmask.models.loading.quantize import quantize_checkpoint

    size = quantize_checkpoint(model, output, layout, revision, variant=variant)
    print(f"Wrote {size / 1e6:,.1f} MB of weights to {output}", file=sys.stderr)
