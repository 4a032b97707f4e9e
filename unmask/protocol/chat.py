"""`/v1/chat/completions`."""

from dataclasses import dataclass

from xxhash import xxh3_64_hexdigest

from unmask.config.sampling import MAX_LOGPROBS, SamplingParams
from unmask.config.structured import StructuredOutputsParams
from unmask.decoders.prompt import Prompt
from unmask.engine.engine import Engine
from unmask.engine.output.logs import tail
from unmask.engine.output.records import CompletionOutput, RequestOutput
from unmask.models.tokenizer import Tokenizer
from unmask.protocol import limits
from unmask.protocol.call import Call, ChoiceReader
from unmask.protocol.common import check_context, known_as, merge_response_format, merge_token_limits, take_streaming
from unmask.protocol.conversation import Conversation
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.logprobs import chat_logprobs
from unmask.protocol.tools.use import ToolUse


@dataclass(frozen=True, kw_only=True)
class ChatCall(Call):
    tokenizer: Tokenizer
    tool_use: ToolUse

    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def reader(self, request_id: str, index: int) -> ChoiceReader:
        return _Reader(self, xxh3_64_hexdigest(f"{request_id}/{index}".encode()))

    def heading(self) -> Json:
        return {"prompt_token_ids": self.prompts[0].token_ids} if self.return_token_ids else {}


def parse_chat(fields: Fields, engine: Engine, model_name: str, defaults: Json) -> ChatCall:
    conversation = Conversation(fields, engine)
    stream, stream_options = take_streaming(fields)
    fields.refuse_unless("echo", False)
    return_token_ids = fields.take("return_token_ids", bool, False)
    limit_name = merge_token_limits(fields)
    _merge_logprobs(fields)
    if conversation.thinking is not None:
        fields.rest.setdefault("thinking", conversation.thinking)
    inputs, form_name = engine.input_processor, merge_response_format(fields)
    with known_as(form_name):
        params = fields.sampling_params(defaults)
        if isinstance(form := params.structured_outputs, StructuredOutputsParams):
            inputs.grammars.compile(form)  # alone, since tools would make it a part of their own grammar
    params = conversation.tool_use.constrain(params)
    prompts = limits.affordable("messages", [conversation.prompt()], params)
    # A model that sees all its masks at once spreads its answer over them, so it keeps the engine's length.
    most = None if engine.scheme.infills else _most_tokens(prompts[0], params, inputs.max_model_len)
    with known_as(form_name if form else "tools"):
        request = inputs.resolve_request(prompts[0], params, fill_up_to=most)
    check_context(limit_name, fields.rest.get("max_tokens"), prompts, inputs.max_model_len)
    limits.check_logprobs(prompts, request.params)
    return ChatCall(
        model=model_name,
        prompts=prompts,
        params=params,
        requests=[request],
        stream=stream,
        stream_options=stream_options,
        lists_prompt_logprobs=params.prompt_logprobs is not None,
        return_token_ids=return_token_ids,
        tokenizer=inputs.prompts.tokenizer,
        tool_use=conversation.tool_use,
    )


def _most_tokens(prompt: Prompt, params: SamplingParams, context: int) -> int:
    """The longest answer that the limit on log-probabilities allows."""
    if params.logprobs is None:
        return context
    scored = 0 if params.prompt_logprobs is None else (params.prompt_logprobs + 1) * len(prompt.token_ids)
    return max((limits.MAX_LOGPROB_ENTRIES // params.n - scored) // (params.logprobs + 1), 1)


def _merge_logprobs(fields: Fields) -> None:
    """Turns chat's `logprobs` switch and `top_logprobs` count into the engine's one number."""
    wanted, top = fields.take("logprobs", bool, False), fields.take("top_logprobs", int, 0)
    if not 0 <= top <= MAX_LOGPROBS:
        raise fields.error("top_logprobs", f"must be from 0 to {MAX_LOGPROBS}; got {top}")
    if wanted:
        fields.rest["logprobs"] = top
    elif top:
        raise fields.error("top_logprobs", "needs logprobs to be true")


class _Reader(ChoiceReader):
    def __init__(self, call: ChatCall, key: str) -> None:
        self._call = call
        self._key = key  # makes its tool calls' ids unique
        self._tools = call.tool_use.reader()
        self._characters = self._thought = self._tokens = self._calls = 0  # how much of each it has read
        self._opened = False

    def read(self, output: RequestOutput, answer: CompletionOutput) -> Json | None:
        delta = self._delta(answer)
        scored = tail(answer, "logprobs", self._tokens)
        self._tokens += len(scored)
        if not (delta or scored or answer.finish_reason):
            return None
        if not self._opened:
            delta, self._opened = {"role": "assistant", "content": ""} | delta, True
        top = self._call.params.logprobs
        return {
            "delta": delta,
            "logprobs": None if top is None else chat_logprobs(scored, top, self._call.tokenizer),
            "finish_reason": "tool_calls" if self._calls and answer.finish_reason == "stop" else answer.finish_reason,
        }

    def nothing(self) -> Json:
        return {"delta": {}, "logprobs": None, "finish_reason": None}

    def whole(self, choice: Json) -> Json:
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return {"message": message} | choice

    def _delta(self, answer: CompletionOutput) -> Json:
        last = answer.finish_reason is not None
        delta: Json = {}
        thought, content = tail(answer, "reasoning", self._thought), tail(answer, "text", self._characters)
        self._thought += len(thought)
        self._characters += len(content)
        if thought:
            delta |= {"reasoning": thought, "reasoning_content": thought}  # clients differ in which they read
        content, calls = self._tools.feed(content, last) if self._tools else (content, [])
        if content:
            delta["content"] = content
        for call in calls:
            self._calls += bool(call.name)
            if self._calls == 1 or self._call.tool_use.parallel:
                index = self._calls - 1
                opening = {"id": f"call_{self._key}{index}", "type": "function"} if call.name else {}
                delta.setdefault("tool_calls", []).append({"index": index} | opening | {"function": call.function()})
        return delta
