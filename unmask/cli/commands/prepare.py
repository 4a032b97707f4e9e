"""The commands that get a machine and a model ready: `doctor`, `tune` and `quantize`."""

import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from unmask import EngineConfig, GenerationError, SamplingParams


def doctor(
    config: EngineConfig,
    quick: Annotated[bool, typer.Option("--quick", help="Run one small case of each kernel.")] = False,
) -> int:
    """Report the backend, check each of its kernels against the reference, and run the model."""
    from unmask import LLM
    from unmask.cli.bench.machine import describe_machine
    from unmask.engine.worker.start import kernels_for
    from unmask.kernels.check import check_kernels
    from unmask.models.loading.folder import ModelFolder

    kernels = kernels_for(config, ModelFolder.find(config.model, config.revision))
    machine = describe_machine(kernels)
    print(f"{machine}\n{', '.join(f'{name} {version}' for name, version in machine.versions.items())}\n")
    failed = []
    for kernel, group in groupby(check_kernels(kernels, quick), lambda finding: finding.kernel):
        findings = list(group)
        faults = [f"  {finding.case}: {finding.fault}" for finding in findings if finding.fault]
        counts = f"{len(findings) - len(faults):2} of {len(findings):2} cases pass"
        largest = max(finding.error for finding in findings)
        verdict = "FAILED" if faults else "ok"
        print(f"{kernel:16} {verdict:7} {counts}, largest error {largest:.0e}", *faults, sep="\n", flush=True)
        failed += [kernel] * bool(faults)
    if failed:
        print(f"unmask: {', '.join(failed)} failed; --backend reference runs without these kernels", file=sys.stderr)
        return 1
    with LLM(**vars(config)) as llm:
        (output,) = llm.generate([0], SamplingParams(max_tokens=1, ignore_eos=True), use_tqdm=False)
        if error := output.outputs[0].error:
            raise GenerationError(f"{config.model} loads, but a request fails: {error}")
        print(f"\nA request ran through {llm.engine.describe()}")
    return 0


def tune(config: EngineConfig) -> None:
    """Find the fastest kernel tiles for a model on this GPU. Give the options that you will run the model with."""
    from unmask.engine.worker.tuning import tune

    outcomes, path = tune(config)
    for outcome in sorted(outcomes, key=lambda each: (each.problems[0].operation, each.problems[0].shape)):
        problem = outcome.problems[0]
        case = f"{problem.operation} {'x'.join(map(str, problem.shape))} {problem.stored}, {problem.rows} rows"
        if outcome.tile:
            print(f"{case:56}{outcome.untuned_seconds * 1e6:10,.0f} ->{outcome.seconds * 1e6:8,.0f} us")
        if outcome.refused:
            print(f"{case}: passed over {outcome.refused} tiles that disagree with the reference")
    faster = sum(outcome.tile is not None for outcome in outcomes)
    print(f"{faster} of {len(outcomes)} cases got a faster tile. Later starts read them from {path}", file=sys.stderr)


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
