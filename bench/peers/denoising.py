"""Bidirectional denoising on a CPU against llama.cpp: a LLaDA of SmolLM2-135M's shape writes 64 tokens after 128.

Each of the 16 steps runs all the rows, and keeps the 4 surest proposals. llama.cpp runs SmolLM2 itself without causal
attention, and is asked only for the masked rows' logits. Only its own calls are timed, and not the choice of tokens.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import llama_cpp
import numpy as np
import torch

from bench.peers.llama_cpp import open_context
from bench.peers.smollm import SMOLLM
from bench.shapes import model_folder
from bench.timing import hardware
from unmask import LLM, SamplingParams
from unmask.models.loading.folder import ModelFolder

PROMPT, NEW_TOKENS, STEPS, MASK = list(range(100, 228)), 64, 16, 3
SHAPE = {
    "model_type": "llada",
    "d_model": 576,
    "n_layers": 30,
    "n_heads": 9,
    "n_kv_heads": 3,
    "mlp_hidden_size": 1536,
    "vocab_size": 49152,
    "max_sequence_length": 2048,
    "rope_theta": 100000,
    "mask_token_id": MASK,
    "weight_tying": True,
    "dtype": "bfloat16",
}
PAIRS = {"int8": "Q8_0", "nvfp4": "Q4_0"}

Clock = Callable[[], float]
Run = Callable[[], float]  # writes the answer, and returns the seconds that it took


def ours(quantization: str, clock: Clock) -> Run:
    with TemporaryDirectory() as folder:
        model = model_folder(SHAPE, Path(folder))
        llm = LLM(model, load_format="dummy", device="cpu", quantization=quantization, quantize_activations=True)
    params = SamplingParams(max_tokens=NEW_TOKENS, block_size=NEW_TOKENS, steps=STEPS, temperature=0, ignore_eos=True)

    def run() -> float:
        start = clock()
        (output,) = llm.generate(PROMPT, params, use_tqdm=False)
        assert (len(output.outputs[0].token_ids), output.metrics.denoising_steps) == (NEW_TOKENS, STEPS)
        return clock() - start

    return run


@contextmanager
def theirs(folder: Path, kind: str, flash_attention: bool, clock: Clock) -> Iterator[Run]:
    with open_context(folder, kind, flash_attention, sequences=1) as (context, batch, vocabulary):
        llama_cpp.llama_set_causal_attn(context, False)

        def run() -> float:
            tokens, seconds = PROMPT + [MASK] * NEW_TOKENS, 0.0
            masks, batch.n_tokens = list(range(len(PROMPT), len(tokens))), len(tokens)
            for _ in range(STEPS):
                for row, token in enumerate(tokens):
                    batch.token[row], batch.pos[row], batch.logits[row] = token, row, row in masks
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
                start = clock()
                llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
                if status := llama_cpp.llama_decode(context, batch):
                    raise SystemExit(f"llama_decode returned {status}")
                logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(masks), vocabulary))
                seconds += clock() - start
                confidence, proposals = torch.from_numpy(logits).softmax(dim=1).max(dim=1)
                for index in sorted(confidence.topk(NEW_TOKENS // STEPS).indices.tolist(), reverse=True):
                    tokens[masks.pop(index)] = int(proposals[index])
            return seconds

        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--rounds", type=int, default=2, help="timed runs of each, of which the fastest counts")
    parser.add_argument("--cpu-time", action="store_true", help="one thread's CPU time, for a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    if args.cpu_time:
        torch.set_num_threads(1)
    folder = ModelFolder.find(SMOLLM)
    folder.fetch_weights()
    print(hardware())
    for name in args.formats:
        with ExitStack() as stack:
            peers = [stack.enter_context(theirs(folder.path, PAIRS[name], flash, clock)) for flash in (False, True)]
            runs = [ours(name, clock), *peers]
            own, plain, flash = np.min([[run() for run in runs] for _ in range(args.rounds)], axis=0)
        print(
            f"{name}: {NEW_TOKENS / own:.1f} tokens/s, {min(plain, flash) / own:.2f}x llama.cpp's {PAIRS[name]}, "
            f"which makes {NEW_TOKENS / flash:.1f} with flash attention and {NEW_TOKENS / plain:.1f} without",
            flush=True,
        )


if __name__ == "__main__":
    main()
