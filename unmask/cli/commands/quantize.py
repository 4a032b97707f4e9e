"""`unmask quantize`: writes a quantized checkpoint."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def quantize(
    output: Annotated[Path, typer.Option(help="A new or empty folder.")],
    model: Annotated[str, typer.Option(help="A Hub id, a folder, or a built-in model.")] = "demo",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a Hub model.")] = None,
    variant: Annotated[str | None, typer.Option(help="The variant to record; by default the one named.")] = None,
    layout: Annotated[str | None, typer.Option(help="compressed-tensors, or modelopt for nvfp4.")] = None,
    quantization: Annotated[str | None, typer.Option(help="nvfp4 (the default), int8 or fp8.")] = None,
) -> None:
    """Write a copy of a model with quantized weights."""
    from unmask.models.loading.quantize import quantize_checkpoint

    size = quantize_checkpoint(model, output, layout, revision, variant=variant, quantization=quantization)
    print(f"Wrote {size / 1e6:,.1f} MB of weights to {output}", file=sys.stderr)
