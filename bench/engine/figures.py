"""The engine's CPU figures that need no peer, each beside its baseline: `python -m bench.engine.figures [names]`."""

import argparse
from dataclasses import replace

from bench.shapes import SMALL_LLADA, SMALL_SDAR, TINY_LLADA, TINY_SDAR
from bench.timing import run_named
from unmask import EngineConfig, SamplingParams
from unmask.cli.bench.machine import matmul_ceilings
from unmask.cli.bench.offline import Offline, Profile, dummy_engine
from unmask.cli.bench.results import Run, profile_table, table
from unmask.cli.bench.workload import Item, Load, random_items, spread

PER_STEP = {4: 2, 32: 4}  # tokens that the static rule keeps in a step, by block size


def static_rule(block: int, new_tokens: int) -> SamplingParams:
    steps = block // PER_STEP[block]
    return SamplingParams(
        max_tokens=new_tokens, block_size=block, commit="static", steps=steps, ignore_eos=True, seed=0
    )


def small_sdar(args: argparse.Namespace, **options: bool) -> Offline:
    offline = Offline(dummy_engine(TINY_SDAR if args.tiny else SMALL_SDAR, EngineConfig(device="cpu", **options)))
    offline.run([Item([1] * 64, params=static_rule(4, 4))], Load())
    return offline


def measure(offline: Offline, items: list[Item], params: SamplingParams, profiled: bool) -> Run:
    items = [replace(item, params=params) for item in items]
    run = offline.run(items, Load())
    assert [outcome.tokens for outcome in run.outcomes] == [params.max_tokens] * len(items), run.outcomes[0]
    if profiled:
        with Profile(offline.engine).recording() as profile:
            offline.run(items, Load())
        print(profile_table(profile.shares()) + "\n")
    return run


def needed_rows(prompt: int, new_tokens: int, block: int) -> tuple[int, int]:
    """The rows that block diffusion cannot do without: through the layers, and through the head.

    All but the last block are stored once. Each step runs its whole block, and the head on the masked rows alone.
    """
    starts = range(prompt // block * block, prompt + new_tokens, block)
    masked = [left for start in starts for left in range(min(start + block - prompt, block), 0, -PER_STEP[block])]
    return starts[-1] + block * len(masked), sum(masked)


def flops(args: argparse.Namespace) -> None:
    """Useful FLOP/s: two per weight for each row that the rule needs and the engine ran, over wall time.

    Attention, norms and sampling take time and count as none.
    """
    offline, rows = small_sdar(args), []
    model, lengths = offline.engine.model, spread(32, 256, args.requests or 64)
    ceilings = [matmul_ceilings(model.kernels)]
    for block in args.blocks:
        run = measure(offline, random_items(lengths, model.vocab_size - 1), static_rule(block, 64), args.profile)
        ceilings.append(matmul_ceilings(model.kernels))
        layers, head = map(sum, zip(*(needed_rows(length, 64, block) for length in lengths), strict=True))
        needed = layers * offline.flops_per_row + head * 2 * model.vocab_size * model.hidden_size
        useful = min(needed, run.engine.matmul_flops)  # a request can end before its last block is full
        ceiling = max(*ceilings[-2].values(), *ceilings[-1].values())  # from just before the run and just after
        share = useful / run.seconds / ceiling
        speed = f"{64 * len(lengths) / run.seconds:.0f}", f"{run.tokens_per_forward:.2f}"
        rates = f"{useful / run.engine.matmul_flops:.1%}", f"{useful / run.seconds / 1e9:.0f}", f"{ceiling / 1e9:.0f}"
        rows.append([str(block), *speed, *rates, f"{share:.1%}"])
    best = ", ".join(f"{name} {max(each[name] for each in ceilings) / 1e9:.0f}" for name in ceilings[0])
    print(f"{len(lengths)} prompts of 32 to 256 tokens, 64 new tokens each. Matmuls reach, in GFLOP/s: {best}\n")
    header = ["block", "tokens/s", "tokens/forward", "useful work", "useful GFLOP/s", "ceiling", "share"]
    print(table(header, rows))


def prefix(args: argparse.Namespace) -> None:
    """Prompts that share 1,000 tokens and add 20, sent together to an empty cache, against the same with no cache."""
    runs, lengths = [], [20] * (args.requests or 32)
    for cached in (False, True):
        offline = small_sdar(args, enable_prefix_caching=cached)
        items = random_items(lengths, offline.engine.model.vocab_size - 1, shared=1000)
        runs.append(measure(offline, items, static_rule(4, 16), args.profile and cached))
    rows = []
    for name, run in zip(("off", "on"), runs, strict=True):
        ratio = runs[0].seconds / run.seconds
        speed = f"{run.seconds:.2f}", f"{16 * len(lengths) / run.seconds:.0f}", f"{run.tokens_per_forward:.2f}"
        rows.append([name, f"{run.engine.rows:,}", *speed, f"{ratio:.1f}x"])
    print(f"{len(lengths)} prompts, 16 new tokens each, in blocks of 4\n")
    print(table(["prefix cache", "rows", "seconds", "tokens/s", "tokens/forward", "ratio"], rows))
    if [o.token_ids for o in runs[0].outcomes] != [o.token_ids for o in runs[1].outcomes]:
        raise SystemExit("the prefix cache changed the answers")
    print("\nThe answers are the same token for token.")


def caches(args: argparse.Namespace) -> None:
    """LLaDA's approximate caches against its exact decoder: 512 + 128 tokens, in blocks of 32, one token a step."""
    offline = Offline(dummy_engine(TINY_LLADA if args.tiny else SMALL_LLADA, EngineConfig(device="cpu")))
    prompt, new, block = (16, 8, 4) if args.tiny else (512, 128, 32)
    items = [Item([1 + number] * prompt) for number in range(args.requests or 4)]
    exact = SamplingParams(max_tokens=new, block_size=block, commit="static", ignore_eos=True)
    measure(offline, items, replace(exact, max_tokens=1), False)
    rows, baseline = [], 0.0
    for cache in (None, "prefix", "dual"):
        before = offline.engine.stats().rows
        seconds = measure(offline, items, replace(exact, approximate_cache=cache), args.profile).seconds
        ratio = (baseline := baseline or seconds) / seconds
        run_rows = offline.engine.stats().rows - before
        rows.append([cache or "none", f"{run_rows:,}", f"{seconds:.2f}", f"{ratio:.1f}x"])
    print(table(["cache", "rows", "seconds", "speed-up"], rows))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, help="in place of each figure's own count")
    parser.add_argument("--blocks", type=int, nargs="+", choices=PER_STEP, default=list(PER_STEP), help="for flops")
    parser.add_argument("--profile", action="store_true", help="run again, and show where the time goes")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to check that this script runs")
    if run_named(parser, arguments, flops, prefix, caches).tiny:
        print("\nThese figures are from a toy model.")


if __name__ == "__main__":
    main()
