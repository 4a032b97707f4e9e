"""`unmask generate`: answers a batch of prompts."""

import io
import json
import sys
from dataclasses import asdict, replace
from typing import Annotated

import typer

from unmask import EngineConfig, ParameterError, SamplingParams
from unmask.cli.flags import AnswerForm, DelayFlag, LiveFlag, ToolFlags, with_flags
from unmask.errors import for_each_prompt


@with_flags(config=EngineConfig, params=SamplingParams, form=AnswerForm, tool_flags=ToolFlags)
def generate(
    config: EngineConfig,
    params: SamplingParams,
    form: AnswerForm,
    tool_flags: ToolFlags,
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
    if not as_json and params.return_trajectory:
        raise ParameterError("return_trajectory", "a trajectory is printed only with --json")
    if infill and (chat or delay):
        raise ParameterError("infill", "--infill cannot be combined with --chat or --delay")
    if (tool_fields := tool_flags.fields()) and not chat:
        raise ParameterError("tools", "--tools and --tool-choice need --chat")
    from unmask.cli.console import answer_all, print_answer, start_llm
    from unmask.entrypoints.progress import Progress
    from unmask.protocol.fields import Fields
    from unmask.protocol.tools.use import ToolUse

    params, llm = form.onto(params), start_llm(config)
    tool_use = ToolUse(Fields(tool_fields), llm.engine.input_processor)
    params = tool_use.constrain(params)
    if infill:
        progress = Progress(len(texts), visible=False)
        outputs = llm.infill(texts, params)
        for output in outputs:
            progress.add(output)
        figures = progress.summary()
    else:
        turns = [[{"role": "user", "content": text}] for text in texts] if chat else []
        chats = for_each_prompt(lambda messages: tool_use.prompt(messages, {}), turns)
        outputs, figures = answer_all(llm, chats or texts, params, live, delay)
    status = 0
    for number, output in enumerate(outputs, 1):
        whole = asdict(output) if as_json else {}
        for answer in output.outputs:
            text, calls = tool_use.split(answer.text)
            functions = [call.function() for call in calls]
            if not as_json:
                lines = [text] * bool(text) + [json.dumps(function, ensure_ascii=False) for function in functions]
                print_answer(replace(answer, text="\n".join(lines)))
            elif tool_use.tools:
                whole["outputs"][answer.index] |= {"text": text, "tool_calls": functions}
            if answer.error:
                print(f"unmask: prompt {number} failed: {answer.error}", file=sys.stderr)
                status = 1
        if as_json:
            print(json.dumps(whole))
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
