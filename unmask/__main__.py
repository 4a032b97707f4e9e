"""The `unmask` command, and `python -m unmask`."""

import gc
import signal

from unmask.signals import die, handle_signals


def main() -> None:
    handle_signals()  # before any slow import
    # The imports leave hundreds of thousands of objects, which each full collection would walk again.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    try:
        from unmask.cli import main as cli

        cli.main()
    except KeyboardInterrupt:
        die(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, die)  # in exit handlers, a KeyboardInterrupt is printed


if __name__ == "__main__":
    main()
