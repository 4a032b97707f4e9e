"""`unmask doctor`: reports the backend, and checks its kernels and a model on the device at hand."""

import sys
from itertools import groupby
from typing import Annotated

import typer

from unmask import EngineConfig, GenerationError, SamplingParams
from unmask.cli.flags import with_flags


@with_flags(config=EngineConfig)
def doctor(
    config: EngineConfig,
    quick: Annotated[bool, typer.Option("--quick", help="Run one small case of each kernel.")] = False,
) -> int:
    """Report the backend, check each of its kernels against the reference, and run the model."""
    from unmask import LLM
    from unmask.cli.bench.machine import describe_machine
    from unmask.engine.worker.backend import kernels_for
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
