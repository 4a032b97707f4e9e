"""Converts and compiles each new grammar in a worker process, which dies if that takes too much time, memory or stack.

llguidance bounds none of those, and a thread can be neither stopped nor saved from an overflow. A worker also has a GIL
of its own. It tries one grammar after another, and ends when its parent does.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import psutil

from unmask.config.structured import StructuredOutputsParams
from unmask.sampler.grammar.largest import largest_part
from unmask.sampler.grammar.limits import Bytes, complaint, new_matcher, rehearse
from unmask.sampler.grammar.source import Source, check_ends, source_of

CPU_SECONDS = 1.5  # so that a refusal takes under 2 s, with the start of a worker
MEMORY_BYTES = 2**29
STACK_BYTES = 2**21  # a quarter of a usual thread's
RETIRING_BYTES = 2**23  # A worker that has grown by more is replaced, so that its growth measures one grammar.

_OUT_OF_MEMORY = f"it is too large: it takes over {MEMORY_BYTES >> 20} MB to compile"
_TOO_DEEP = "it is nested too deeply"
_DEATHS = {
    -signal.SIGPROF: f"it is too large: it takes over {CPU_SECONDS} s to compile",
    -signal.SIGABRT: _OUT_OF_MEMORY,
    -signal.SIGSEGV: _TOO_DEEP,
    -signal.SIGBUS: _TOO_DEEP,
    0: "it is too large, or nested too deeply, to compile",  # A program that ignores SIGCHLD gets no other status.
}

SpecialTokens = tuple[tuple[int, str], ...]
_idle: deque[subprocess.Popen[bytes]] = deque()  # There are as many workers as threads that have compiled at once.


@dataclass(frozen=True, slots=True)
class Verdict:
    result: Source | str  # a string says why the grammar is refused
    bytes: int = 0  # at least the memory that the compiled grammar takes
    seconds: float = 0.0  # that compiling it takes
    largest: str = ""  # the part to name if it is refused for its size

    def explain(self, problem: str) -> str:
        is_size = any(words in problem for words in ("too large", "too many", "nested too deeply"))
        return f"{problem}; the likeliest cause is {self.largest}" if is_size and self.largest else problem


def try_grammar(params: StructuredOutputsParams, forcing: bool, vocab_size: int, special: SpecialTokens) -> Verdict:
    worker = _idle_worker() or _new_worker()
    assert worker.stdin and worker.stdout
    largest = verdict = None
    try:
        with suppress(EOFError, BrokenPipeError):
            pickle.dump((params, forcing, vocab_size, special), worker.stdin)
            worker.stdin.flush()
            largest = pickle.load(worker.stdout)  # It comes first, since the worker may not live to say more.
            verdict = pickle.load(worker.stdout)
        if verdict is None and (worker.wait() not in _DEATHS or largest is None):
            raise RuntimeError(f"the process that compiles grammars ended with status {worker.returncode}")
    finally:
        if verdict and verdict.bytes <= RETIRING_BYTES:
            _idle.append(worker)
        else:
            _end(worker)
    return verdict or Verdict(_DEATHS[worker.returncode], largest=largest or "")


def _idle_worker() -> subprocess.Popen[bytes] | None:
    with suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _end(worker)
        return worker
    return None


def _new_worker() -> subprocess.Popen[bytes]:
    """It has a session of its own, so that Ctrl-C reaches only its parent."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, start_new_session=True)


def _end(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _end_all() -> None:
    while worker := _idle_worker():
        _end(worker)


def serve() -> None:
    """The worker's main function."""
    os.nice(10)  # The engine's threads come first.
    sys.stderr = os.fdopen(os.dup(2), "w")  # Python's errors are still shown, but not Rust's, which a refusal explains.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    ThreadPoolExecutor(1).submit(_answer_jobs).result()


def _answer_jobs() -> None:
    with suppress(EOFError, BrokenPipeError):
        while True:
            params, forcing, vocab_size, special = pickle.load(sys.stdin.buffer)
            tokenizer, memory_before = _stand_in(vocab_size, special)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            _send(largest := largest_part(params))
            verdict = _judge(params, forcing, tokenizer, memory_before, largest)
            signal.setitimer(signal.ITIMER_PROF, 0)
            _send(verdict)


def _send(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


@lru_cache(1)
def _stand_in(vocab_size: int, special: SpecialTokens) -> tuple[Bytes, int]:
    """A tokenizer, and the worker's memory once it has that."""
    return Bytes(vocab_size, dict(special)), _memory()


def _judge(
    params: StructuredOutputsParams, forcing: bool, tokenizer: Bytes, memory_before: int, largest: str
) -> Verdict:
    result: Source | str
    seconds = 0.0
    try:
        source = source_of(params, forcing)
        started = time.process_time()
        start = new_matcher(tokenizer.compiled, source.text)
        seconds = time.process_time() - started
        if not start.is_error():  # This comes first, since a dead end can force endless text.
            check_ends(params, tokenizer.special)
        started = time.process_time()
        result = complaint(rehearse(start))[:500] or source
        seconds += time.process_time() - started
    except RecursionError:
        result = _TOO_DEEP
    except MemoryError:
        result = _OUT_OF_MEMORY
    except ValueError as error:
        result, largest = str(error)[:500], ""  # It names its own cause.
    return Verdict(result, max(_memory() - memory_before, 0), seconds, largest)


def _memory() -> int:
    return int(psutil.Process().memory_info().rss)
