"""A batch job against `LLM.generate` on the same prompts. Loading the model is left out of both."""

import argparse
import contextlib
import io
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from bench.batch_common import arguments, demo_prompts, write_prompts
from bench.timing import hardware
from unmask import LLM, SamplingParams
from unmask.cli.main import run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--max-num-seqs", type=int, default=32, help="well below --rows, so that the job has to refill")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    prompts = demo_prompts(options.rows)
    flags = ("--model", options.model, "--max-num-seqs", options.max_num_seqs, "--num-pages", 256)
    flags += ("--max-tokens", 16, "--temperature", 0)
    api, job = [], []
    with tempfile.TemporaryDirectory() as folder:
        input = write_prompts(Path(folder, "in.jsonl"), prompts)
        for number in range(options.rounds):
            llm = LLM(options.model, max_num_seqs=options.max_num_seqs, num_pages=256)  # cold, as the job's engine is
            started = time.perf_counter()
            outputs = llm.generate(prompts, SamplingParams(max_tokens=16, temperature=0), use_tqdm=False)
            api.append(time.perf_counter() - started)
            with contextlib.redirect_stderr(log := io.StringIO()):
                status = run(arguments(input, output := Path(folder, f"{number}.out"), "--ordered", *flags))
            if status or not (figures := re.search(r"rows in ([\d.]+) s: .*, (.*)", log.getvalue())):
                sys.exit(log.getvalue())
            job.append(float(figures[1]))
            texts = [json.loads(line)["text"] for line in output.read_text().splitlines()]
            if texts != [each.outputs[0].text for each in outputs]:
                sys.exit("the answers differ")
    tokens = sum(len(each.outputs[0].token_ids) for each in outputs)
    print(f"{hardware()}; {options.rows} rows, {tokens:,} tokens, {figures[2]}; the answers are equal")
    for name, seconds in (("LLM.generate", api), ("unmask batch", job)):
        print(f"{name}: {tokens / min(seconds):,.0f} tokens/s at best; seconds: {[round(s, 2) for s in seconds]}")
    print(f"the job has {min(api) / min(job):.1%} of the throughput")


if __name__ == "__main__":
    main()
