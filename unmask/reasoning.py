"""For working with reasoning models: a chat that remembers thoughts, and the boxed answer of a reply."""

import re
from dataclasses import dataclass, field

from unmask.engine.output.records import CompletionOutput
from unmask.errors import ParameterError

__all__ = ["Ledger", "Turn", "boxed_answer"]

_TOKENS = re.compile(r"\\boxed\s*\{|\\.|[{}]", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Turn:
    question: str
    answer: str
    note: str  # the thoughts, on one line


@dataclass(slots=True)
class Ledger:
    """A conversation that stays short by keeping, of its older turns, only what the model thought.

    Only `record` adds to the history, so a turn that the engine refuses leaves it as it was.
    """

    system: str | None = None
    keep_last: int = 0  # how many messages a prompt holds, the new one included; 0 is all
    turns: list[Turn] = field(default_factory=list)

    def notes(self) -> list[str]:
        """The notes of the turns that the next prompt leaves out, without repeats."""
        return list(dict.fromkeys(turn.note for turn in self.turns[: self._dropped()] if turn.note))

    def messages(self, question: str) -> list[dict[str, str]]:
        """The conversation to send for the next turn."""
        notes = "; ".join(self.notes())
        system = "\n".join(filter(None, [self.system, notes and f"Notes: {notes}"]))
        messages = [{"role": "system", "content": system}] if system else []
        for turn in self.turns[self._dropped() :]:
            messages += [{"role": "user", "content": turn.question}, {"role": "assistant", "content": turn.answer}]
        return [*messages, {"role": "user", "content": question}]

    def record(self, question: str, answer: CompletionOutput) -> None:
        thoughts = (" ".join(thought.text.split()) for thought in answer.thoughts)
        self.turns.append(Turn(question, answer.text, "; ".join(filter(None, thoughts))))

    def _dropped(self) -> int:
        """How many old turns the next prompt leaves out. It holds whole turns, and then the new question."""
        if self.keep_last < 0:
            raise ParameterError("keep_last", f"keep_last must be at least 0; got {self.keep_last}")
        return max(0, len(self.turns) - (self.keep_last - 1) // 2) if self.keep_last else 0


def boxed_answer(text: str) -> str | None:
    r"""What the last complete `\boxed{...}` holds, nested braces and all."""
    found = None
    starts: list[int | None] = []  # of the groups that are open; None for one that is not a box
    for token in _TOKENS.finditer(text):
        if token[0] == "{" or token[0].startswith(r"\boxed"):
            starts.append(None if token[0] == "{" else token.end())
        elif token[0] == "}" and starts and (start := starts.pop()) is not None:
            found = text[start : token.start()].strip()
    return found
