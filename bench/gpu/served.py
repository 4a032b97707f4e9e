"""Times `unmask serve` on SDAR-1.7B, where the host's work shows most, with streaming clients on this machine."""

import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from bench.gpu.workloads import WORKLOADS, tokens_per_second
from unmask import ParameterError
from unmask.cli.bench.client import Client
from unmask.cli.bench.workload import Load

HOST = "127.0.0.1"


def connect(server: subprocess.Popen, port: int, key: str) -> Client | None:
    """Waits until the server answers. None if it ends first."""
    while server.poll() is None:
        try:
            return Client(f"http://{HOST}:{port}", None, key, timeout=60)
        except ParameterError:
            time.sleep(0.2)
    return None


def main(small: bool) -> None:
    workload, key = WORKLOADS["sdar-1.7b"].toy() if small else WORKLOADS["sdar-1.7b"], secrets.token_hex(16)
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with TemporaryDirectory() as folder, TemporaryFile("w+") as log:
        flags = ["--load-format", "dummy", "--host", HOST, "--port", str(port), "--api-key", key]
        command = [sys.executable, "-m", "unmask", "serve", workload.write_model(Path(folder)), *flags]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                if not (client := connect(server, port, key)):
                    log.seek(0)
                    raise SystemExit(f"the server did not start:\n{log.read()[-2000:]}")
                print("| streaming clients | tokens/s |\n|---|---|")
                for count in workload.counts:
                    items = workload.items(count, workload.prompt)
                    speeds = sorted(tokens_per_second(items, client.run(items, Load())) for _ in range(workload.rounds))
                    print(f"| {count} | {speeds[workload.rounds // 2]:,.0f} |")
            finally:
                server.terminate()


if __name__ == "__main__":
    main("--small" in sys.argv)
