"""Builds the outputs of a hybrid-reasoning model, whose decoder says where each thought lies."""

from unmask.decoders.hybrid import ReasoningDecoder
from unmask.engine.output.completion import CompletionBuilder
from unmask.engine.output.delta import Delta
from unmask.engine.output.logs import Log
from unmask.engine.output.records import CompletionOutput, Thought


class ReasoningBuilder(CompletionBuilder):
    """The text, and so the stop strings, start after the thinking."""

    _decoder: ReasoningDecoder
    _open_thought: Thought | None = None
    _reasoning: str | None = None

    def add(self, delta: Delta) -> int:
        count, decoder = super().add(delta), self._decoder
        settled = decoder.generated[0] + len(self._token_ids)
        self._open_thought = None
        for block in decoder.thoughts[len(self._thoughts) :]:
            thought = Thought(len(block), self._text_of(decoder.tokens[block.start : min(block.stop, settled)]))
            if block.stop <= settled:
                self._thoughts.append(thought)
                self._reasoning = "\n".join(each.text for each in self._thoughts) or None
            else:
                self._open_thought = thought
        return count

    def _add_text(self, ids: list[int]) -> int:
        thinking = min(self._decoder.thought_tokens - self._thought_tokens, len(ids))
        self._thought_tokens += thinking
        return thinking + self._text.add(ids[thinking:]) if self._text else len(ids)

    def _add_thoughts(self, output: CompletionOutput, logs: dict[str, Log]) -> None:
        output.thoughts += self._thoughts
        output.reasoning = self._reasoning
        output.open_thought = None if self.finish_reason else self._open_thought
        output.thinking_ended_itself = None if self._decoder.answer_start is None else self._decoder.ended_itself

    def _text_of(self, ids: list[int]) -> str:
        scheme = self._decoder.scheme
        if not scheme.size_ids and scheme.end_id in ids:
            ids = ids[: ids.index(scheme.end_id)]
        return self._tokenizer.decode([token for token in ids if token != scheme.padding_id]) if self._tokenizer else ""
