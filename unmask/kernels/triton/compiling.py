"""Stands between Triton and its compiler, to compile on several threads and to turn a failure into one message.

Under `triton.AsyncCompileMode`, a launch that finds no binary hands its compilation to an executor. That is the hook
that both use, and a launch that finds its binary never meets it.
"""

import gc
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import triton

from unmask.errors import ParameterError
from unmask.heap import no_collection

MAX_THREADS = 16  # Part of each compilation is Python, which runs on one thread at a time.

_redirecting = threading.RLock()


class CompileError(ParameterError):
    """Triton could not compile a kernel."""


class _BuildError(Exception):
    """Its argument says what could not be compiled, and its cause is what Triton raised."""


def compiling_now(name: str) -> AbstractContextManager[Any]:
    """Inside this, a launch compiles its kernel if it must, and raises `CompileError` if that fails."""
    return triton.AsyncCompileMode(_OnThisThread(name))


@contextmanager
def compiling_in_parallel() -> Iterator[Callable[..., None]]:
    """Gives a function that takes a kernel and a launch's arguments, and starts to compile that variant.

    The context ends when all have been compiled, and raises `CompileError` for the first that failed.
    """
    threads = min(MAX_THREADS, len(os.sched_getaffinity(0)))
    # Triton parses each kernel's source. Up to Python 3.11.7, a parse fails if a collection in the middle of it lets
    # another thread parse (python/cpython#106905). So garbage is collected only after each compilation.
    with no_collection(), _output_kept(), ThreadPoolExecutor(threads, "unmask-compile") as pool:
        with _blaming("its driver"):  # which it builds at the first use, with the C compiler
            triton.runtime.driver.active.get_current_target()
        compiler = _OnOtherThreads(pool)
        # Triton 3.6 stays in the mode for good if its exit raises, so the errors are raised here instead.
        with triton.AsyncCompileMode(compiler, ignore_errors=True):
            try:
                yield compiler.start
                for future in compiler.futures:
                    future.result()
            finally:
                compiler.stopped = True


class _OnThisThread(Executor):
    def __init__(self, name: str) -> None:
        self._name = name

    def submit(self, compile: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with _output_kept():
            future.set_result(_build(self._name, compile))
        return future


class _OnOtherThreads(Executor):
    def __init__(self, pool: Executor) -> None:
        self.futures: list[Future[Any]] = []
        self.stopped = False  # after a failure or Ctrl-C, what has not begun is left out
        self._pool, self._name = pool, ""

    def start(self, kernel: Any, *args: object, **options: object) -> None:
        self._name = kernel.__name__
        kernel.warmup(*args, grid=(1,), **options)

    def submit(self, compile: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        self.futures.append(self._pool.submit(self._build, self._name, compile))
        return self.futures[-1]

    def _build(self, name: str, compile: Callable[[], Any]) -> Any:
        if self.stopped:
            raise CancelledError
        binary = _build(name, compile)
        gc.collect(1)  # only the young objects, which is quick
        return binary


def _build(name: str, compile: Callable[[], Any]) -> Any:
    with _blaming(f"the kernel {name}"):
        binary = compile()
        # Triton 3.6 also runs the C compiler for each signature, at its first launch. This leaves that in its cache.
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)
    return binary


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _BuildError(what) from error


@contextmanager
def _output_kept() -> Iterator[None]:
    """Holds back all that the process prints. If a kernel fails, that stays in a file, which the error names.

    MLIR writes its dump to descriptor 2, and Triton prints the whole PTX when ptxas fails. Other threads may print
    meanwhile, so without a failure everything is passed on.
    """
    with _redirecting, NamedTemporaryFile("a+b", 0, prefix="unmask-compile-", suffix=".log", delete=False) as log:
        stderr, printed, failure = os.dup(2), StringIO(), None
        try:
            os.dup2(log.fileno(), 2)
            with redirect_stdout(printed):
                yield
        except _BuildError as error:
            failure = error
        finally:
            os.dup2(stderr, 2)
            with open(stderr, "wb") as original:
                if not failure:
                    original.write(Path(log.name).read_bytes())
                    print(printed.getvalue(), end="")
                    os.remove(log.name)
        if failure:
            log.write("".join([printed.getvalue(), *traceback.format_exception(failure)]).encode(errors="replace"))
            raise CompileError("backend", _message(failure, log.name)) from None


def _message(failure: _BuildError, log: str) -> str:
    cause = failure.__cause__
    while cause is not None and cause.__cause__:  # an error in a kernel's source is wrapped once for each call
        cause = cause.__cause__
    reason = f"{type(cause).__name__}: {cause}".strip().splitlines()[0][:200]
    return (
        f"Triton {triton.__version__} could not compile {failure} ({reason}). The compiler's output is in "
        f"{log}. backend='reference' (--backend reference) runs without Triton, slowly"
    )
