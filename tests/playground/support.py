"""The playground's server, on a thread."""

import socket
import threading
from contextlib import contextmanager

PATIENCE = 120  # seconds; only a failing test waits for this long


@contextmanager
def serving(models):
    from unmask.playground.run import build_server

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = build_server(models)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
