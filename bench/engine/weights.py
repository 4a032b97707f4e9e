"""The time of a weight update beside a fresh start, the memory that sleep frees, and memory over many rounds.

python -m bench.engine.weights [--model NAME] [--quantization FORMAT] [--rounds 200]
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable

import psutil
import torch
from safetensors.torch import load_file

from bench.timing import hardware
from unmask import LLM, SamplingParams
from unmask.models.loading.record import tensors_in

PARAMS = SamplingParams(max_tokens=2, temperature=0.0, ignore_eos=True, logprobs=0)


def seconds(work: Callable[[], object], runs: int = 3) -> float:
    """The shortest of a few runs."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def own_megabytes() -> float:
    """This process's resident memory, without mapped files."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


@torch.inference_mode()
def fill_pages(llm: LLM) -> float:
    """Writes every KV page, since one that was never written takes no memory. Returns their megabytes."""
    return sum(tensor.zero_().nbytes for tensor in tensors_in(llm.engine.runner.caches)) / 1e6


def answer(llm: LLM) -> tuple[list[int], float | None]:
    (completion,) = llm.generate([1, 2, 3], PARAMS, use_tqdm=False)[0].outputs
    return completion.token_ids, completion.cumulative_logprob


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    options = {"quantization": arguments.quantization, "device": "cpu", "num_pages": 256}
    print(hardware())

    llm = LLM(arguments.model, **options)
    folder, expected = llm.engine.folder.path, answer(llm)
    tensors = {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    script = f"from unmask import LLM; LLM({str(folder)!r}, **{options})"
    times = {
        "start, in a new process": seconds(lambda: subprocess.run([sys.executable, "-c", script], check=True), 1),
        "start, with all imported": seconds(lambda: LLM(folder, **options).close()),
        "update from a folder": seconds(lambda: llm.update_weights(folder)),
        "update from tensors": seconds(lambda: llm.update_weights(tensors)),
    }
    for name, value in times.items():
        print(f"{name}: {value:.2f} s")

    for level in (1, 2):
        pages = fill_pages(llm)
        weights = sum(each.weight.nbytes for each in llm.engine.model.load_record.weights) / 1e6
        awake = own_megabytes()
        llm.sleep(level)
        freed = awake - own_megabytes()
        print(f"level {level} frees {freed:.0f} MB of {weights:.0f} MB of weights and {pages:.0f} MB of pages")
        llm.wake_up()

    asleep = []
    for _ in range(arguments.rounds):
        llm.update_weights(tensors)
        if answer(llm) != expected:
            sys.exit("the updated engine's answer differs from the fresh engine's")
        llm.sleep(2)
        asleep.append(own_megabytes())
        llm.wake_up()
    shown = {number: asleep[number - 1] for number in (1, 10, 50, 100, len(asleep)) if 0 < number <= len(asleep)}
    print("memory asleep, by round: " + ", ".join(f"{number}: {size:.1f} MB" for number, size in shown.items()))


if __name__ == "__main__":
    main()
