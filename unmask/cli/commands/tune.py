"""`unmask tune`: measures the GPU kernels' tiles for a model, and stores the fastest for later starts."""

import sys

from unmask import EngineConfig
from unmask.cli.flags import with_flags


@with_flags(config=EngineConfig)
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
