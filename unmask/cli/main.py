"""Collects the subcommands, and turns a user's mistake into one line."""

import logging
import sys
from typing import Annotated

import typer

import unmask
from unmask.cli.commands.answer import chat, decide, generate
from unmask.cli.commands.batch import batch
from unmask.cli.commands.bench import bench
from unmask.cli.commands.prepare import doctor, quantize, tune
from unmask.cli.commands.serve import playground, serve
from unmask.cli.flags import with_flags
from unmask.cli.serve_line import own_flags
from unmask.errors import GenerationError, MissingExtraError, ModelError, ParameterError

COMMANDS = (generate, chat, decide, batch, serve, playground, bench, doctor, tune, quantize)


def _unmask(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """A serving engine for diffusion language models."""
    if version:
        print(f"unmask {unmask.__version__}")
        raise typer.Exit


def build_app(name: str = "") -> typer.Typer:
    """The command with this name, or else all of them. Together they have 500 flags, which are slow to build."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(_unmask)
    for command in [command for command in COMMANDS if command.__name__ == name] or COMMANDS:
        app.command()(with_flags(command))
    return app


def run(arguments: list[str]) -> int:
    """Runs a command line and returns its exit status."""
    arguments = arguments or ["--help"]
    try:
        if arguments[0] == "serve":
            arguments = ["serve", *own_flags(arguments[1:])]
        return build_app(arguments[0])(arguments, prog_name="unmask", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = f"{error.format_message().rstrip('.')}; see --help", 2
    except (ParameterError, ModelError, MissingExtraError, GenerationError, OSError) as error:
        message, status = str(error), 1
    except (typer.Abort, KeyboardInterrupt):
        return 130
    print("unmask: " + " ".join(message.split()), file=sys.stderr)
    return status


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # the locale's encoding may lack letters
    logging.basicConfig(format="%(asctime)s %(levelname)s unmask: %(message)s")
    sys.exit(run(sys.argv[1:]))
