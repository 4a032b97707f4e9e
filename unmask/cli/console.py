"""What the interactive commands share: starting the engine, and showing its work on standard error."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from unmask import LLM, CompletionOutput, EngineConfig, RequestOutput, SamplingParams
from unmask.engine.inputs.prompts import PromptInput
from unmask.entrypoints.progress import Progress

MASK = "\N{MEDIUM SHADE}"
# A model's output is shown as text: it must not move the cursor or set colours.
_CONTROLS = {code: "\N{REPLACEMENT CHARACTER}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def start_llm(config: EngineConfig) -> LLM:
    llm = LLM(**vars(config))
    print(llm.engine.describe(), file=sys.stderr)
    return llm


def printable(text: str) -> str:
    return text.replace("\r\n", "\n").translate(_CONTROLS)


def print_answer(answer: CompletionOutput) -> None:
    """Prints the text on standard output, and the reasoning on standard error."""
    for line in (answer.reasoning or "").splitlines():
        print(f"| {printable(line)}", file=sys.stderr)
    print(printable(answer.text) if sys.stdout.isatty() else answer.text, flush=True)


def render(answer: CompletionOutput, room: int) -> Text:
    """The last `room` characters of an answer: thoughts, settled text, then drafts, edits and masks."""
    thoughts = (answer.reasoning or "") + ("\n" + answer.open_thought.text if answer.open_thought else "")
    line = Text(printable(thoughts[-room:]).strip().replace("\n", " | ") + (" | " if answer.text and thoughts else ""))
    line.stylize("dim")
    line.append(printable(answer.text[-room:]))
    for token in answer.draft:
        style = "dim" if token.token_id is None else "bold magenta" if token.edited else "cyan"
        line.append(MASK if token.token_id is None else printable(token.text), style)
    return line[-room:] if len(line) > room else line


def answer_all(
    llm: LLM, prompts: Sequence[PromptInput], params: SamplingParams, live: bool, delay: float
) -> tuple[list[RequestOutput], str]:
    """Returns the outputs in order, and a line of figures. Meanwhile a terminal shows the first answers forming."""
    console = Console(stderr=True)
    live = live and console.is_terminal
    unfinished: dict[int, RequestOutput] = {}
    finished: dict[int, RequestOutput] = {}
    steps = llm.stream(prompts, params, "drafts" if live else "final")
    progress = Progress(len(prompts), visible=not live)

    def view() -> Group:
        answers = [answer for _, output in sorted(unfinished.copy().items())[:8] for answer in output.outputs][:8]
        room = max(console.height // (2 * len(answers) or 1), 1) * console.width
        return Group(*(render(answer, room) for answer in answers), progress.renderable())

    screen = Live(console=console, get_renderable=view, transient=True, refresh_per_second=12, redirect_stdout=False)
    with closing(steps), screen if live else progress:
        for number, output in steps:
            unfinished[number] = output
            if live and delay and number == min(unfinished):
                screen.refresh()
                time.sleep(delay)
            if output.finished:
                finished[number] = unfinished.pop(number)
                progress.add(output)
    return [finished[number] for number in range(len(prompts))], progress.summary()
