"""Runs `unmask serve` up to the point where it would listen."""

from unittest.mock import patch

from unmask.cli.main import run


def serve_options(*arguments):
    """All the options that the server would start with, or None if the command line is refused."""
    with patch("unmask.server.run.Server") as server:
        server.return_value.run_until_stopped.return_value = 0
        if run(["serve", *map(str, arguments)]):
            return None
    engine, config, api_key = server.call_args.args
    return vars(engine) | vars(config) | {"api_key": api_key}
