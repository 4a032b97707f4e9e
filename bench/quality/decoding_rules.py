"""Accuracy, tokens per forward and time of each way of decoding, on problems that `demo` never saw in training."""

import argparse
from functools import partial
from statistics import mean

from bench.timing import best_seconds, hardware
from unmask import LLM, SamplingParams
from unmask.demo.tasks import TASKS

WAYS = {
    "one shot": SamplingParams(commit="static", steps=1),
    "refinement, 2 rounds": SamplingParams(commit="refine", seed=0),
    "refinement, 4 rounds": SamplingParams(commit="refine", steps=4, seed=0),
    "left to right, 1 a step": SamplingParams(commit="left_to_right"),
    "static, 1 a step": SamplingParams(commit="static"),
    "static, 2 a step": SamplingParams(commit="static", min_tokens_per_step=2),
    "static, 4 a step": SamplingParams(commit="static", min_tokens_per_step=4),
    "ancestral": SamplingParams(commit="ancestral", seed=0),
    "entropy bound 0.1": SamplingParams(commit="entropy_bound", entropy_bound=0.1),
    "threshold 0.9": SamplingParams(commit="threshold", threshold=0.9),
    "threshold 0.3": SamplingParams(commit="threshold", threshold=0.3),
    "threshold 0.3, edits 0.5": SamplingParams(commit="threshold", threshold=0.3, edit_threshold=0.5),
    **{f"APD {level}": SamplingParams(commit="apd", apd_aggressiveness=level) for level in (0, 0.25, 0.5, 0.75)},
    "threshold 0.9, 2 open blocks": SamplingParams(commit="threshold", threshold=0.9, max_open_blocks=2),
    "threshold 0.9, 2 open at once": SamplingParams(
        commit="threshold", threshold=0.9, max_open_blocks=2, open_block_threshold=0
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=100, help="per task")
    parser.add_argument("--rounds", type=int, default=2, help="timed runs, of which the fastest counts")
    arguments = parser.parse_args()
    llm = LLM("demo", enable_prefix_caching=False)
    problems = [problem for task in TASKS.values() for problem in task.unseen(arguments.problems)]
    chats = [[{"role": "user", "content": problem.prompt}] for problem in problems]
    prompts = [llm.prompts.chat(chat) for chat in chats]
    outputs = {}

    def run(way: str) -> None:
        outputs[way] = llm.generate(prompts, WAYS[way], use_tqdm=False)

    times = best_seconds(*(partial(run, way) for way in WAYS), rounds=arguments.rounds, seconds=1e-3)
    print(f"{hardware()}; {arguments.problems} problems per task, in one batch\n")
    print(f"| decoding | {' | '.join(TASKS)} | all | tokens per forward | seconds |")
    print("|---" * (len(TASKS) + 4) + "|")
    for way, seconds in zip(WAYS, times, strict=True):
        answers = [output.outputs[0] for output in outputs[way]]
        right = [(problem.task, problem.check(answer.text)) for problem, answer in zip(problems, answers, strict=True)]
        scores = [mean(ok for own, ok in right if own is task) for task in TASKS.values()]
        accuracy = " | ".join(f"{score:.0%}" for score in [*scores, mean(scores)])
        per_forward = sum(len(answer.token_ids) for answer in answers) / sum(answer.forwards for answer in answers)
        print(f"| {way} | {accuracy} | {per_forward:.2f} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
