"""The answer of a hybrid-reasoning model, whose decoder says where each thought lies."""

from unmask.decoders.hybrid import ReasoningDecoder
from unmask.engine.output.answer import Answer
from unmask.engine.output.records import CompletionOutput, Thought


class ReasonedAnswer(Answer):
    """Stop ids and stop strings apply only after the thinking."""

    decoder: ReasoningDecoder

    @property
    def _thought_tokens(self) -> int:
        start = self.decoder.answer_start
        return len(self.token_ids) if start is None else min(start - self.decoder.generated[0], len(self.token_ids))

    def _take(self, ids: list[int]) -> list[int]:
        start = self.decoder.answer_start
        thinking = len(ids) if start is None else max(0, start - self.decoder.generated[len(self.token_ids)])
        return ids[:thinking] + super()._take(ids[thinking:])

    def _add_thoughts(self, output: CompletionOutput) -> None:
        decoder = self.decoder
        settled = decoder.generated[0] + len(self.token_ids)
        for block in decoder.thoughts:
            thought = Thought(len(block), self._text_of(decoder.tokens[block.start : min(block.stop, settled)]))
            if block.stop <= settled:
                output.thoughts.append(thought)
            elif not self.finish_reason:
                output.open_thought = thought
        output.reasoning = "\n".join(thought.text for thought in output.thoughts) or None
        output.thinking_ended_itself = None if decoder.answer_start is None else decoder.ended_itself

    def _text_of(self, ids: list[int]) -> str:
        scheme = self.decoder.scheme
        if not scheme.size_ids and scheme.end_id in ids:
            ids = ids[: ids.index(scheme.end_id)]
        return self._tokenizer.decode([token for token in ids if token != scheme.padding_id]) if self._tokenizer else ""
