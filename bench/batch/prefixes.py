"""Shuffled rows over 40 long prefixes, with a pool that holds 8: ordered by prefix, and in the file's order."""

import argparse
import json
import random
import string
import sys
import tempfile
from pathlib import Path

from bench.batch.common import demo_prompts, run_command, write_prompts
from bench.timing import hardware

PREFIXES, HELD, TOKENS, PAGE = 40, 8, 400, 16  # for `demo`, a token is a byte
UNORDERED = "from unmask.batch.input import survey; from unmask.cli.main import main; survey.MIN_PROMPT = 10**9; main()"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--baseline", type=Path, help="A checkout of another version, with its kernels built.")
    options, rng = parser.parse_args(), random.Random(0)
    prefixes = ["".join(rng.choices(string.ascii_lowercase + " ", k=TOKENS)) for _ in range(PREFIXES)]
    prompts = [prefixes[n % PREFIXES] + text for n, text in enumerate(demo_prompts(options.rows))]
    rng.shuffle(prompts)
    setups = {"ordered by prefix": {}, "in the file's order": {"program": ("-c", UNORDERED)}}
    setups |= {"the baseline": {"checkout": options.baseline}} if options.baseline else {}
    flags = ("--max-tokens", 8, "--page-size", PAGE, "--num-pages", HELD * TOKENS // PAGE, "--ordered")
    seconds, answers = [], []
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        input = write_prompts(Path(folder, "in.jsonl"), prompts)
        for number, (name, setup) in enumerate(setups.items()):
            run = run_command(input, output := Path(folder, f"{number}.jsonl"), *flags, **setup)
            seconds.append(run.answering_seconds)
            answers.append([json.loads(line)["text"] for line in output.read_text().splitlines()])
            same = sum(one == other for one, other in zip(answers[0], answers[-1], strict=True))
            print(f"{name}: {seconds[-1]:.2f} s, {seconds[-1] / seconds[0]:.2f}x; {same:,} equal answers", flush=True)
    if answers[0] != answers[1]:
        sys.exit("the order changed the answers")


if __name__ == "__main__":
    main()
