"""lm-eval's scores through unmask and through its own `hf` model: `python -m bench.quality.harness [MODEL]`."""

import os
import sys

os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # read on import

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import unmask.lm_eval  # noqa: F401 - registers the model

TASKS = {"unmask_choose": "acc,none", "unmask_read": "bits_per_byte,none", "unmask_write": "exact_match,trimmed"}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    manager = TaskManager(include_path="deploy/lm_eval", include_defaults=False)
    arguments, choices = {"pretrained": model, "dtype": "float32"}, []
    for name in ("hf", "unmask"):
        run = simple_evaluate(name, dict(arguments), list(TASKS), device="cpu", batch_size=8, task_manager=manager)
        print(name, {task: round(float(run["results"][task][metric]), 5) for task, metric in TASKS.items()})
        choices.append([choice for sample in run["samples"]["unmask_choose"] for choice in sample["filtered_resps"]])
    pairs = list(zip(*choices, strict=True))
    print(f"{len(pairs)} choices differ by at most {max(abs(a[0] - b[0]) for a, b in pairs):.1e} nats")
    print(f"is_greedy agrees on {sum(a[1] == b[1] for a, b in pairs)}, and holds for {sum(a[1] for a, _ in pairs)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
