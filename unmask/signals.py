"""Makes Ctrl-C and SIGTERM end a command at once and with no traceback, as process 1 of a container too."""

import os
import signal
from types import FrameType

# An import can swallow a KeyboardInterrupt, turn it into another error or abort on it, and the Hub's client first waits
# for its downloads to finish. Neither has anything to clean up.
NOT_UNWOUND = ("importlib._bootstrap", "_frozen_importlib", "huggingface_hub._snapshot_download")


def handle_signals() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background job ignores it
        signal.signal(signal.SIGINT, interrupt)
    if os.getpid() == 1:  # elsewhere the default action is better, as it does not wait for the interpreter
        signal.signal(signal.SIGTERM, die)


def interrupt(number: int, frame: FrameType | None) -> None:
    """Raises KeyboardInterrupt, or ends the process where that would not."""
    while frame:
        if frame.f_globals.get("__name__") in NOT_UNWOUND:
            die(number)
        frame = frame.f_back
    raise KeyboardInterrupt


def die(number: int, frame: FrameType | None = None) -> None:
    """The signal's default action. The kernel spares process 1 that, so it exits with the status that a shell shows."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)
