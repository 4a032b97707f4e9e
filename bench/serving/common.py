"""Starts `unmask serve` on loopback and reads its replies, for the benchmarks that drive it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp


@contextmanager
def served(model: str, *flags: str, threads: int | None = None) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and process id. It must exit cleanly, and log no traceback."""
    with tempfile.NamedTemporaryFile("w") as file:
        command = [sys.executable, "-m", "unmask", "serve", "--model", model, "--port", "0", *flags]
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        process, log = subprocess.Popen(command, stderr=file, env=environment), Path(file.name)
        try:
            while not (ready := re.search(r"serving .* on (http://[\d.:]+),", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield ready[1], process.pid
        finally:
            process.terminate()
            status = process.wait()
        if status or "Traceback" in log.read_text():
            sys.exit(f"the server exited with {status}:\n{log.read_text()}")


def session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


async def chunks(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    done = False
    async for line in response.content:
        if line.startswith(b"data: [DONE]"):
            done = True
        elif line.startswith(b"data: "):
            yield json.loads(line[6:])
    if not done:
        raise EOFError("the stream was cut short")


async def chat_text(response: aiohttp.ClientResponse) -> str:
    """Of a plain or a streamed reply."""
    if response.content_type == "application/json":
        return (await response.json())["choices"][0]["message"]["content"]
    return "".join([chunk["choices"][0]["delta"].get("content", "") async for chunk in chunks(response)])
