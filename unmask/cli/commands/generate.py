"""`unmask generate`: answers a batch of prompts."""

import io
import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from unmask import EngineConfig, ParameterError, SamplingParams
from unmask.cli.flags import DelayFlag, LiveFlag, with_flags
from unmask.errors import for_each_prompt


@with_flags(config=EngineConfig, params=SamplingParams)
def generate(
    config: EngineConfig,
    params: SamplingParams,
    prompts: Annotated[list[str] | None, typer.Argument(help="By default, each line of standard input.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's turn.")] = False,
    infill: Annotated[bool, typer.Option("--infill", help="Fill each text's gaps: <gap:N> is N tokens.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each whole output as a line of JSON.")] = False,
    live: LiveFlag = True,
    delay: DelayFlag = 0,
) -> int:
    """Answer a batch of prompts, and print the answers in order."""
    texts = prompts or _lines_of_standard_input()
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise ParameterError("logprobs", "log-probabilities are printed only with --json")
    if infill and (chat or delay):
        raise ParameterError("infill", "--infill cannot be combined with --chat or --delay")
    from unmask.cli.console import answer_all, print_answer, start_llm
    from unmask.entrypoints.progress import Progress

    llm = start_llm(config)
    if infill:
        progress = Progress(len(texts), visible=False)
        outputs = llm.infill(texts, params)
        for output in outputs:
            progress.add(output)
        figures = progress.summary()
    else:
        chats = for_each_prompt(llm.prompts.chat, [[{"role": "user", "content": t}] for t in texts]) if chat else None
        outputs, figures = answer_all(llm, chats or texts, params, live, delay)
    status = 0
    for number, output in enumerate(outputs, 1):
        if as_json:
            print(json.dumps(asdict(output)))
        for answer in output.outputs:
            if not as_json:
                print_answer(answer)
            if answer.error:
                print(f"unmask: prompt {number} failed: {answer.error}", file=sys.stderr)
                status = 1
    print(figures, file=sys.stderr)
    return status


def _lines_of_standard_input() -> list[str]:
    try:
        text = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ParameterError("prompts", f"standard input is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ParameterError("prompts", "standard input is UTF-16 or binary; save it as UTF-8")
    lines = [line.rstrip(" \t\n") for line in io.StringIO(text, newline=None) if line.strip()]
    if not lines:
        raise ParameterError("prompts", "no prompts; give them as arguments, or one per line on standard input")
    return lines
