"""The commands that answer in the terminal: `generate`, `chat` and `decide`."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from unmask import EngineConfig, ParameterError, SamplingParams
from unmask.cli.flags import AnswerForm, ToolFlags
from unmask.config.strict_json import read_json
from unmask.errors import for_each_prompt
from unmask.reasoning import Ledger

LiveFlag = Annotated[bool, typer.Option(help="Show the denoising, if standard error is a terminal.")]
DelayFlag = Annotated[float, typer.Option(min=0, max=10, help="Slow motion: seconds to hold each live step.")]
_KEEP_LAST = (
    "Send only this many last messages, in whole exchanges: 1 is yours alone, 3 adds the last exchange, and 0 is all. "
    "Of older turns, only the thoughts are sent."
)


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
    tool_use = ToolUse(Fields(tool_fields), llm.inputs)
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
        whole = _fields(output) | {"outputs": list(map(_fields, output.outputs))} if as_json else {}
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
            print(json.dumps(whole, default=_fields))
    print(figures, file=sys.stderr)
    return status


def _fields(record: Any) -> dict[str, Any]:
    """One level of `asdict`, which would also copy every value."""
    return {field.name: getattr(record, field.name) for field in fields(record)}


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
    llm.inputs.resolve(params)  # refuse bad settings before the first turn
    ledger = Ledger(system, keep_last)
    status = 0
    lines = _edited_lines() if sys.stdin.isatty() and sys.stdout.isatty() else _plain_lines()
    for line in filter(None, map(str.strip, lines)):
        if line == "/exit":
            break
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


def decide(
    config: EngineConfig,
    request: Annotated[
        Path | None, typer.Argument(help="A JSON file with the request's fields, or - for standard input.")
    ] = None,
    state: Annotated[str | None, typer.Option(help="The text to decide about.")] = None,
    questions: Annotated[str | None, typer.Option(metavar="JSON", help="{id: question}.")] = None,
    instructions: Annotated[str | None, typer.Option(help="For all the questions.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="A file. Repeat the flag for several.")] = None,
    thinking: Annotated[str | None, typer.Option(metavar="off|auto|always", help="By default auto.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default 42.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="super-decider|none", help="By default from the name.")] = None,
) -> None:
    """Print a probability for every allowed answer to each question, as JSON. Flags override the file's fields."""
    from unmask.cli.console import start_llm
    from unmask.decisions import DecisionRequest

    body = {}
    if request:
        body = _object(sys.stdin.buffer.read() if str(request) == "-" else request.read_bytes(), str(request))
    flags: dict[str, Any] = {"state": state, "instructions": instructions, "images": image}
    flags |= {"thinking": thinking, "seed": seed, "preset": preset}
    if questions is not None:
        flags["questions"] = _object(questions, "--questions")
    body |= {name: value for name, value in flags.items() if value is not None}
    DecisionRequest.parse(body, open_files=True)  # refuse a faulty schema before the model loads
    print(json.dumps(start_llm(config).decide_many([body])[0], indent=2))


def _object(text: str | bytes, source: str) -> dict[str, Any]:
    if not isinstance(value := read_json(source, text), dict):
        raise ParameterError("request", f"{source} must hold a JSON object")
    return value
