"""`unmask doctor`: reports the backend, and checks its kernels on the device at hand."""

import sys
from itertools import groupby
from typing import Annotated, Literal

import typer


def doctor(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], typer.Option(help="The compute type.")
    ] = "auto",
    backend: Annotated[Literal["auto", "triton", "cpu", "reference"], typer.Option(help="The kernels.")] = "auto",
    quick: Annotated[bool, typer.Option("--quick", help="Run one small case of each kernel.")] = False,
) -> int:
    """Report the backend, and check each of its kernels against the reference."""
    from unmask.benchmark.machine import describe_machine
    from unmask.kernels.check import check_kernels
    from unmask.kernels.select import select_kernels

    kernels = select_kernels(device, dtype, backend)
    machine = describe_machine(kernels)
    print(f"{machine}\n{', '.join(f'{name} {version}' for name, version in machine.versions.items())}\n")
    failed = []
    for kernel, group in groupby(check_kernels(kernels, quick), lambda finding: finding.kernel):
        findings = list(group)
        faults = [f"  {finding.case}: {finding.fault}" for finding in findings if finding.fault]
        counts = f"{len(findings) - len(faults):2} of {len(findings):2} cases pass"
        largest = max(finding.error for finding in findings)
        verdict = "FAILED" if faults else "ok"
        print(f"{kernel:13} {verdict:7} {counts}, largest error {largest:.0e}", *faults, sep="\n", flush=True)
        failed += [kernel] * bool(faults)
    if failed:
        print(f"unmask: {', '.join(failed)} failed; --backend reference runs without these kernels", file=sys.stderr)
    return int(bool(failed))
