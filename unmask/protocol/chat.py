"""`/v1/chat/completions`."""

from collections.abc import Sequence

from xxhash import xxh3_64_hexdigest

from unmask.config.sampling import MAX_LOGPROBS
from unmask.config.structured import StructuredOutputsParams
from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.records import CompletionOutput, RequestOutput
from unmask.protocol import limits
from unmask.protocol.call import Call
from unmask.protocol.choices import ChoiceReader
from unmask.protocol.conversation import Conversation
from unmask.protocol.errors import Json, known_as
from unmask.protocol.fields import Fields
from unmask.protocol.logprobs import Entry, chat_logprobs


class ChatCall(Call):
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: Fields, inputs: InputProcessor, model_name: str, defaults: Json) -> None:
        conversation = Conversation(fields, inputs)
        super().__init__(fields, inputs, model_name)
        fields.refuse_unless("echo", False)
        _merge_logprobs(fields)
        if conversation.thinking is not None:
            fields.rest.setdefault("thinking", conversation.thinking)
        self._read_settings(fields, defaults)
        if isinstance(form := self.params.structured_outputs, StructuredOutputsParams):
            with known_as(self._form_name):
                inputs.grammars.compile(form)  # alone, since tools would make it a part of their own grammar
        else:
            self._form_name = "tools"  # only they can bring a grammar now
        self.tool_use = conversation.tool_use
        self.params = self.tool_use.constrain(self.params)
        prompts = limits.affordable("messages", [conversation.prompt()], self.params)
        # A model that sees all its masks at once spreads its answer over them, so it keeps the engine's length.
        self._prepare(prompts, None if inputs.scheme.infills else self._most_tokens(prompts[0]))

    def reader(self, request_id: str, index: int) -> ChoiceReader:
        return _Reader(self, index, request_id)

    def heading(self) -> Json:
        return {"prompt_token_ids": self.requests[0].prompt.token_ids} if self.return_token_ids else {}

    def _most_tokens(self, prompt: Prompt) -> int:
        """The longest answer that the limit on log-probabilities allows."""
        params = self.params
        if params.logprobs is None:
            return self.inputs.max_model_len
        scored = 0 if params.prompt_logprobs is None else (params.prompt_logprobs + 1) * len(prompt.token_ids)
        return max((limits.MAX_LOGPROB_ENTRIES // params.n - scored) // (params.logprobs + 1), 1)


def _merge_logprobs(fields: Fields) -> None:
    """Turns chat's `logprobs` switch and `top_logprobs` count into the engine's one number."""
    wanted, top = fields.take("logprobs", bool, False), fields.number("top_logprobs", 0, MAX_LOGPROBS, default=0)
    if wanted:
        fields.rest["logprobs"] = top
    elif top:
        raise fields.error("top_logprobs", "needs logprobs to be true")


class _Reader(ChoiceReader):
    def __init__(self, call: ChatCall, index: int, request_id: str) -> None:
        super().__init__(call, index)
        self._key = xxh3_64_hexdigest(f"{request_id}/{index}".encode())  # makes its tool calls' ids unique
        self._tools, self._parallel = call.tool_use.reader(), call.tool_use.parallel
        self._calls = 0
        self._role = {"role": "assistant", "content": ""}  # until a delta has carried it

    def choice(
        self, output: RequestOutput, thought: str, text: str, scored: Sequence[Entry], ending: str | None
    ) -> Json | None:
        delta: Json = {"reasoning": thought, "reasoning_content": thought} if thought else {}  # clients read either
        content, calls = self._tools.feed(text, ending is not None) if self._tools else (text, ())
        if content:
            delta["content"] = content
        for call in calls:
            self._calls += bool(call.name)
            if self._calls == 1 or self._parallel:
                index = self._calls - 1
                opening = {"id": f"call_{self._key}{index}", "type": "function"} if call.name else {}
                delta.setdefault("tool_calls", []).append({"index": index} | opening | {"function": call.function()})
        if not (delta or scored or ending):
            return None
        if self._role:
            delta, self._role = self._role | delta, {}
        top = self.call.params.logprobs
        return {
            "index": self.index,
            "delta": delta,
            "logprobs": None if top is None else chat_logprobs(scored, top, self.call.inputs.prompts.tokenizer),
            "finish_reason": "tool_calls" if self._calls and ending == "stop" else ending,
        }

    def nothing(self) -> Json:
        return {"index": self.index, "delta": {}, "logprobs": None, "finish_reason": None}

    def whole(self, output: RequestOutput, answer: CompletionOutput) -> Json:
        choice = super().whole(output, answer)
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return {"index": self.index, "message": message} | choice
