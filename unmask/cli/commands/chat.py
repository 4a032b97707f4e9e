"""`unmask chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Annotated

import typer

from unmask import EngineConfig, ParameterError, SamplingParams
from unmask.cli.flags import AnswerForm, DelayFlag, LiveFlag, with_flags
from unmask.reasoning import Ledger

_KEEP_LAST = (
    "Send only this many last messages, in whole exchanges: 1 is yours alone, 3 adds the last exchange, and 0 is all. "
    "Of older turns, only the thoughts are sent."
)


@with_flags(config=EngineConfig, params=SamplingParams, form=AnswerForm)
def chat(
    config: EngineConfig,
    params: SamplingParams,
    form: AnswerForm,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    keep_last: Annotated[int, typer.Option(min=0, help=_KEEP_LAST)] = 0,
    live: LiveFlag = True,
    delay: DelayFlag = 0,
) -> int:
    """Talk to a model. Ctrl-C stops an answer; /clear forgets the conversation; /exit or Ctrl-D ends it."""
    for name in sorted(params.given().keys() & {"n", "logprobs", "prompt_logprobs", "return_trajectory"}):
        raise ParameterError(name, f"chat shows one answer's text, so {name} needs `unmask generate --json`")
    from unmask.cli.console import answer_all, print_answer, start_llm

    params, llm = form.onto(params), start_llm(config)
    llm.engine.input_processor.resolve(params)  # refuse bad settings before the first turn
    ledger = Ledger(system, keep_last)
    status = 0
    for line in _turns():
        if line == "/clear":
            ledger.turns.clear()
            continue
        try:
            (output,), figures = answer_all(llm, [llm.prompts.chat(ledger.messages(line))], params, live, delay)
            failure = output.outputs[0].error
        except ParameterError as error:
            failure = str(error)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            failure = "the answer was interrupted"
        if failure:
            print(f"unmask: {failure}. The conversation is as it was; /clear empties it.", file=sys.stderr)
            status = 1
            continue
        ledger.record(line, output.outputs[0])
        print_answer(output.outputs[0])
        print(figures, file=sys.stderr)
    return 0 if sys.stdin.isatty() else status


def _turns() -> Iterator[str]:
    lines = _edited_lines() if sys.stdin.isatty() and sys.stdout.isatty() else _plain_lines()
    return takewhile(lambda line: line != "/exit", filter(None, map(str.strip, lines)))


def _edited_lines() -> Iterator[str]:
    """Lines typed with history and cursor keys. Without readline, a terminal would cut each at 4,095 bytes."""
    with suppress(ImportError):
        import readline  # noqa: F401 - `input` uses it once it is imported
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _plain_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        yield line.decode("utf-8-sig", errors="surrogateescape")  # the engine refuses what is not UTF-8
