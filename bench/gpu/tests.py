"""Runs the tests that take the `device` fixture or need CUDA. The others need the CPU library or an extra.

Each file has its own process, and all run at once, since most of their time goes to compiling kernels.
`--small` only counts them.
"""

import ast
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile

TESTS = Path(__file__).parents[2] / "tests"


def gpu_tests(file: Path) -> list[str]:
    """Found without importing the file, which may need packages that are not here."""
    return [
        node.name
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
        if any(argument.arg == "device" for argument in node.args.args)
        or any(mark in ast.unparse(line) for line in node.decorator_list for mark in ("needs_gpu", "cuda.is_available"))
    ]


def main(small: bool) -> int:
    found = {file: gpu_tests(file) for file in sorted(TESTS.rglob("test_*.py"))}
    groups = [[f"{file}::{name}" for name in names] for file, names in found.items() if names]
    if not groups:
        raise SystemExit("no tests were found")
    print(f"{sum(map(len, groups))} test functions in {len(groups)} files{', which are not run' * small}")
    if small:
        return 0
    running = []
    for group in groups:
        log = TemporaryFile("w+")  # noqa: SIM115 - it is closed once it has been printed
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *group]
        running.append((group[0].partition("::")[0], subprocess.Popen(command, stdout=log, stderr=log), log))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # at the time limit each pytest is interrupted, and sums up
    for file, process, log in running:
        process.wait()
        with log:
            log.seek(0)
            print(f"\n{Path(file).relative_to(TESTS.parent)}\n{log.read()[-6000:]}")
    return int(any(process.returncode for _, process, _ in running))


if __name__ == "__main__":
    raise SystemExit(main("--small" in sys.argv))
