"""What asking for trajectories costs: `python -m bench.engine.trajectories [MODEL]`.

The demo model is so small that the host's work shows as much as it can. The two sides take turns.
"""

import sys
import time
from statistics import median

from bench.timing import hardware
from unmask import LLM, SamplingParams

REQUESTS, TOKENS, ROUNDS = 64, 32, 21


def main(model: str = "demo") -> None:
    llm = LLM(model, enable_prefix_caching=False)
    prompts = [f"sort {number} 7 3 9 1" for number in range(REQUESTS)]

    def seconds(traced: bool) -> float:
        params = SamplingParams(max_tokens=TOKENS, temperature=1.0, seed=0, ignore_eos=True, return_trajectory=traced)
        started = time.process_time()
        llm.generate(prompts, params, use_tqdm=False)
        return time.process_time() - started

    seconds(True)
    rounds = [{traced: seconds(traced) for traced in (number % 2 == 0, number % 2 == 1)} for number in range(ROUNDS)]
    print(f"{model} on {hardware()}")
    for traced in (False, True):
        rate = REQUESTS * TOKENS / median(each[traced] for each in rounds)
        print(f"return_trajectory={traced}: {rate:,.0f} tokens per CPU second")
    print(f"cost: {median(1 - each[False] / each[True] for each in rounds):.1%}, the median of {ROUNDS} pairs")


if __name__ == "__main__":
    main(*sys.argv[1:])
