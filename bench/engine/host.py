"""What the host adds to a step: `python -m bench.engine.host`."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any, get_args
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from bench.engine.figures import static_rule
from bench.shapes import TINY_SDAR, model_folder
from bench.timing import hardware
from unmask import EngineConfig, SamplingParams
from unmask.cli.bench.offline import Profile
from unmask.cli.bench.results import profile_table, table
from unmask.cli.bench.workload import random_items
from unmask.engine.engine import Engine
from unmask.engine.output.logs import tail
from unmask.engine.request import OutputKind
from unmask.heap import full_collections_postponed
from unmask.kernels.interface import Sampled, Stat
from unmask.protocol.parse import parse_request
from unmask.sampler.output import Proposals

BLOCK, STEPS_PER_BLOCK = 32, 8
STREAMED_BLOCK = 8  # of the whole runs. Small blocks settle tokens in most steps, which is a stream's worst case
ORDINARY_IDS = 1000  # the special tokens come after these
PENALTY = 1.2
MIN_UNREAD = 50  # the fewest rows that SDAR-8B leaves out on a GPU
PROMPT = 8  # tokens, in the shortest

Row = list[str]


def write_model(folder: Path) -> Path:
    """One layer, and a byte-level BPE tokenizer trained on the English of Python's own help."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, size = pre_tokenizers.ByteLevel.alphabet(), TINY_SDAR["vocab_size"] - 1
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(topics.values(), trainer)
    tokenizer.add_special_tokens(["<|MASK|>"])
    tokenizer.save(str(model_folder(TINY_SDAR, folder) / "tokenizer.json"))
    return folder


def options_for(requests: int, tokens: int) -> dict[str, Any]:
    """Those of an engine that holds this many requests of this length at once, and runs them all in each forward."""
    pages = requests * (tokens + 4 * BLOCK) // 16
    sizes = {"num_pages": pages, "page_size": 16, "max_num_batched_tokens": requests * 2 * tokens}
    return {"device": "cpu", "load_format": "dummy", **sizes}


def new_engine(folder: Path, requests: int, tokens: int) -> Engine:
    return Engine(EngineConfig(model=str(folder), **options_for(requests, tokens)))


def prompts_of(count: int, length: int) -> list[Any]:
    """They differ in length, so that some requests finish a block in every step."""
    return [item.prompt for item in random_items([length + number % BLOCK for number in range(count)], ORDINARY_IDS)]


def add_requests(engine: Engine, count: int, length: int, params: SamplingParams, report: OutputKind) -> None:
    for number, prompt in enumerate(prompts_of(count, length)):
        engine.add(engine.input_processor.prepare(prompt, replace(params, seed=number), str(number), report))


def best_of(rounds: int, runs: dict[Any, Callable[[], Any]]) -> tuple[dict[Any, float], dict[Any, Any]]:
    """Each run's least CPU time on this thread, and its last result. They take turns, so a slow spell touches all."""
    seconds, results = dict.fromkeys(runs, float("inf")), {}
    for name, run in [*runs.items()] * rounds:
        started = time.thread_time()
        results[name] = run()
        seconds[name] = min(seconds[name], time.thread_time() - started)
    return seconds, results


def row(work: str, seconds: float, against: float) -> Row:
    return [work, f"{seconds * 1e3:,.2f}", f"{against * 1e3:,.2f}", f"{seconds / against:.2f}x"]


def require(same: bool, what: str) -> None:
    if not same:
        raise SystemExit(f"the outputs differ: {what}")


class Run:
    """Requests on an engine of their own, with the network. A streaming caller reads the new text of every output."""

    def __init__(self, folder: Path, requests: int, params: SamplingParams, report: OutputKind) -> None:
        self.engine = new_engine(folder, requests, params.max_tokens or 0)
        self.seconds = 0.0
        self.answers: list[Any] = [None] * requests  # token ids and text
        self._texts = [""] * requests
        add_requests(self.engine, requests, PROMPT, params, report)

    def run_steps(self) -> None:
        started = time.thread_time()
        for _ in range(STEPS_PER_BLOCK):
            for output in self.engine.step():
                number, answer = int(output.request_id), output.outputs[0]
                self._texts[number] += tail(answer, "text", len(self._texts[number]))
                if output.finished:
                    self.answers[number] = [answer.token_ids, self._texts[number]]
        self.seconds += time.thread_time() - started


def whole_runs(folder: Path, requests: int, tokens: int) -> list[Row]:
    """The runs take turns, a few steps at a time, so a slow spell touches all."""
    params = replace(static_rule(BLOCK, tokens), block_size=STREAMED_BLOCK, steps=STREAMED_BLOCK // 4)
    with_penalty = replace(params, repetition_penalty=PENALTY)
    plain, streamed, drafts = (Run(folder, requests, params, report) for report in get_args(OutputKind))
    penalised, overlapped = Run(folder, requests, with_penalty, "final"), Run(folder, requests, with_penalty, "text")
    overlapped.engine.overlap = True
    runs = [plain, streamed, drafts, penalised, overlapped]
    while any(run.engine.has_work for run in runs):
        for run in runs:
            run.run_steps()
    require(all(len(ids) == tokens for run in runs for ids, _ in run.answers), "an answer ended early")
    require(plain.answers == streamed.answers == drafts.answers, "plain, streamed and with drafts")
    require(penalised.answers == overlapped.answers, "penalised, and the same streamed with overlap")
    modes = {"streamed": streamed, "with drafts": drafts, "penalised": penalised}
    work = f"{requests} answers of {tokens:,} tokens in blocks of {STREAMED_BLOCK}"
    return [row(f"{work}, {mode}, against plain", run.seconds, plain.seconds) for mode, run in modes.items()]


@contextmanager
def without_device(engine: Engine, rows: int, on_launch: Callable[[], object] = lambda: None) -> Iterator[Engine]:
    """The layers and the vocabulary kernels return at once, and steps overlap as on a GPU. All else runs as it does."""
    runner, stats = engine.runner, torch.rand(rows, len(Stat), generator=torch.Generator().manual_seed(0))
    stats[:, : Stat.PROBABILITY] = (stats[:, :1] * ORDINARY_IDS).floor()

    def first_part(*_: object) -> torch.Tensor:
        on_launch()
        return runner.hidden

    def sample(rows: torch.Tensor, *_: object) -> Sampled:
        return Sampled(stats[: len(rows)], None)

    engine.overlap, runner.min_unread = True, MIN_UNREAD
    with (
        patch.multiple(engine.model, run=first_part, first_part=first_part, second_part=lambda x, *_: x),
        patch.multiple(runner, hidden=torch.zeros(runner.max_rows, 1), tapes=None),
        patch.object(engine.model, "logits", lambda *_: None),
        patch.object(engine.kernels, "penalize", lambda *_, **__: None),
        patch.object(engine.kernels, "sample_hidden", sample),
        patch.object(engine.kernels, "sample_logits", sample),
    ):
        yield engine


def run_blocks(engine: Engine, blocks: int = 1) -> None:
    for _ in range(blocks * STEPS_PER_BLOCK):
        engine.step()


def growth(folder: Path, requests: int, contexts: tuple[int, int], rounds: int, profiled: bool) -> Row:
    """The contexts are generated, not given as prompts, since a long answer is what can make a stream slow."""
    with ExitStack() as stack:
        engines = {}
        for context in contexts:
            tokens = context + (rounds + 4) * BLOCK
            engine = stack.enter_context(without_device(new_engine(folder, requests, tokens), requests * BLOCK))
            params = replace(static_rule(BLOCK, tokens), repetition_penalty=PENALTY)
            add_requests(engine, requests, PROMPT, params, "text")
            run_blocks(engine, max(context // BLOCK - rounds // 2, 1))  # so the middle round has this context
            engines[context] = engine
        seconds, _ = best_of(rounds, {context: lambda e=engine: run_blocks(e) for context, engine in engines.items()})
        for context, engine in engines.items():
            assert engine.stats().running == requests and not engine.stats().preemptions
            if profiled:
                with Profile(engine).recording() as profile:
                    run_blocks(engine)
                print(f"{context:,} tokens of context\n\n{profile_table(profile.shares())}\n")
    short, long = (seconds[context] / STEPS_PER_BLOCK for context in contexts)
    work = f"host step, {requests} requests, streamed and penalised, {contexts[1]:,} tokens against {contexts[0]:,}"
    return row(work, long, short)


def idle_part(folder: Path, requests: int, context: int, rounds: int) -> Row:
    """A device would idle from the end of the step's wait until the next forward is launched."""
    waits, launches, to_host = list[float](), list[float](), Proposals.to_host

    def wait(proposals: Proposals) -> Any:
        result = to_host(proposals)
        waits.append(time.thread_time())
        return result

    def idle_in_a_block() -> None:
        del waits[:], launches[:]
        run_blocks(engine)
        idle.append(sum(launch - end for end, launch in zip(waits, launches, strict=True)))

    tokens, idle = (rounds + 4) * BLOCK, list[float]()
    prompt = max(context - tokens // 2, 1)
    engine = new_engine(folder, requests, context + tokens)
    with (
        without_device(engine, requests * BLOCK, lambda: launches.append(time.thread_time())),
        patch.object(Proposals, "to_host", wait),
    ):
        add_requests(engine, requests, prompt, static_rule(BLOCK, tokens), "final")
        run_blocks(engine)
        seconds, _ = best_of(rounds, {"whole": idle_in_a_block})
    part, whole = min(idle) / STEPS_PER_BLOCK, seconds["whole"] / STEPS_PER_BLOCK
    return row(
        f"plain host step, {requests} requests: the part in which a device idles, against the whole", part, whole
    )


def scored_stream(folder: Path, lengths: tuple[int, int], rounds: int) -> Row:
    """One answer, from its request's body to the JSON of its chunks. The network runs too."""
    engine = new_engine(folder, 1, max(lengths))

    def run(tokens: int, stream: bool) -> list[Any]:
        body = static_rule(BLOCK, tokens).given() | {"prompt": "The", "logprobs": 5, "stream": stream}
        call = parse_request("/v1/completions", body, engine.input_processor, "model")
        engine.reset_prefix_cache()
        engine.add(*call.requests)
        chunker, sent = call.chunker("id"), []
        while engine.has_work:
            for output in engine.step():
                sent += map(json.dumps, chunker.chunks(0, output) if stream else [call.response("id", [output])])
        return sent

    seconds, streams = best_of(rounds, {tokens: lambda tokens=tokens: run(tokens, True) for tokens in lengths})
    for tokens, stream in streams.items():
        (whole,), parts = ([json.loads(body)["choices"][0] for body in sent] for sent in (run(tokens, False), stream))
        joined = {key: [item for part in parts for item in part["logprobs"][key]] for key in whole["logprobs"]}
        same = joined == whole["logprobs"] and "".join(part["text"] for part in parts) == whole["text"]
        require(same and len(joined["tokens"]) == tokens, "a plain response with logprobs, and its stream")
    work = f"a streamed answer with logprobs 5, {lengths[1]:,} tokens against {lengths[0]:,}"
    return row(work, seconds[lengths[1]], seconds[lengths[0]])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="of all but the whole runs; the best one counts")
    parser.add_argument("--profile", action="store_true", help="show where the streamed and penalised step's time goes")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to check that this script runs")
    args = parser.parse_args(arguments)
    shrink = 25 if args.tiny else 1
    torch.set_num_threads(1)  # so that this thread's CPU time is all of the work
    print(
        f"{hardware()}\nOne thread, blocks of {BLOCK} unless stated, 4 tokens a forward{', toy sizes' * args.tiny}\n",
        flush=True,
    )
    with TemporaryDirectory() as name, full_collections_postponed():  # as in `LLM`
        folder = write_model(Path(name))
        rows = [
            *whole_runs(folder, 64 // shrink, 2000 // shrink),
            growth(folder, 256 // shrink, (400 // shrink, 4000 // shrink), args.rounds, args.profile),
            idle_part(folder, 256 // shrink, 400 // shrink, args.rounds),
            scored_stream(folder, (300 // shrink, 3000 // shrink), args.rounds),
        ]
    print(table(["work", "ms", "against, ms", "ratio"], rows))
    print("\nThe outputs are the same in every mode.")


if __name__ == "__main__":
    main()
