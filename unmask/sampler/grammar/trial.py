"""Compiles a grammar in a process of its own, which dies if that takes too much stack or time.

llguidance bounds neither, and a thread can be neither stopped nor saved from an overflow. This file imports nothing of
unmask's, so that it starts quickly.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 2
STACK_BYTES = 2**21  # a quarter of a usual thread's


def survives(source: str, vocab_size: int, special_tokens: dict[int, str]) -> bool:
    """A grammar that is merely wrong survives."""
    job = json.dumps([source, vocab_size, list(special_tokens.items())]).encode()
    trial = subprocess.run([sys.executable, "-P", __file__], input=job, capture_output=True)
    if trial.returncode > 0:
        raise RuntimeError(f"a grammar's trial could not run: {trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0


class _Bytes:
    """A tokenizer with the model's special tokens in their places, and after them one token for each byte."""

    is_tokenizer_wrapper = True
    bos_token_id = eos_token_id = None

    def __init__(self, size: int, special: dict[int, str]) -> None:
        self.tokens = [special.get(token, "").encode() for token in range(size)] + [bytes([i]) for i in range(256)]
        self.special_token_ids = list(special)
        self._size = size

    def __call__(self, text: str) -> list[int]:
        return [self._size + byte for byte in text.encode()]


def _main() -> None:
    source, size, special = json.load(sys.stdin)
    tokenizer = LLTokenizer(_Bytes(size, dict(special)), slices=[])  # type: ignore[arg-type]
    os.nice(10)  # the engine's threads come first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=lambda: LLMatcher(tokenizer, source, log_level=0).compute_bitmask()).start()


if __name__ == "__main__":
    _main()
