"""The kinds of row. Each turns a record into engine requests, and their outputs into the fields of an output line."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import xxhash

from unmask.batch.input.columns import (
    DECISION,
    DECISION_SETTINGS,
    DECISION_URL,
    FORM,
    TEMPLATE,
    is_openai,
    is_set,
    without_nulls,
)
from unmask.batch.input.readers import Record
from unmask.batch.options import RowOptions
from unmask.batch.output.lines import free_name, json_schema_of
from unmask.config.sampling import SamplingParams
from unmask.config.strict_json import read_json
from unmask.decisions import DecisionRequest, decide
from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.records import CompletionOutput, RequestOutput
from unmask.engine.request import Rounds
from unmask.errors import ContextLengthError, GenerationError, ParameterError
from unmask.protocol.call import merge_response_format
from unmask.protocol.errors import Json, error_body, error_response, known_as
from unmask.protocol.fields import Fields
from unmask.protocol.logprobs import prompt_logprobs as by_token_id
from unmask.protocol.logprobs import trajectory_lists
from unmask.protocol.parse import CHAT, RESPONSES, parse_request
from unmask.protocol.tools.use import ToolUse

_ANSWER = ("text", "reasoning", "finish_reason", "token_ids", "logprobs", "prompt_logprobs", "choices")
WRITTEN = frozenset({"row", *_ANSWER, "usage", "error"})
_WRITTEN_ON_REQUEST = ("tool_calls", "trajectory", "prompt_token_ids")
_FORMS = ("response_format", "structured_outputs")
_CUT_FORM = "the answer was cut short before its form was complete; raise max_tokens or max_model_len"
_NOT_VARIABLES = ("self", "messages", "chat_template")


def open_row(record: Record, inputs: InputProcessor, options: RowOptions) -> Rounds:
    """The rounds of requests that answer a row. No work is done until the generator is first advanced."""
    if is_openai(record.fields) or (record.fault and options.openai):
        return _openai_row(record, inputs, options)
    kind = _decision_row if options.columns.is_decision(record.fields) else _plain_row
    return kind(record, inputs, options)


def may_compile(record: Record, options: RowOptions) -> bool:
    """Whether the row's first step may have to compile a grammar. The job's own is compiled before any row."""
    return bool(options.tool_fields) or options.columns.may_have_form(record.fields)


def _carried(fields: Json, options: RowOptions, reserved: Collection[str], used: Collection[str] = ()) -> Json:
    """The columns that are copied to the output."""
    if options.for_table:
        return {}
    names = (name for name in fields if options.columns.is_carried(name) and name not in used)
    return {free_name(name, reserved, fields): fields[name] for name in names}


def _plain_row(record: Record, inputs: InputProcessor, options: RowOptions) -> Rounds:
    fields = record.fields
    line = {"id": record.id, "text": None, "finish_reason": "error", "usage": None, "error": None}
    if record.fault:
        return line | {"error": _error(record, "invalid_row", record.fault)}
    line |= _carried(fields, options, WRITTEN)
    try:
        prompt, params, tool_use = _read_plain(fields, inputs, options, _own_seed(record, options))
        parent = inputs.prepare(prompt, params)
    except ParameterError as error:
        return line | {"error": _refusal(record, error)}
    (output,) = _as_the_job_began((yield [parent]), options)
    choices = [_choice(answer, with_ids=output.prompt is None) for answer in output.outputs]
    if tool_use:
        choices = [choice | _with_calls(choice, tool_use) for choice in choices]
    answered = choices[0] | ({"choices": choices} if len(choices) > 1 else {})
    if params.return_trajectory:
        answered["prompt_token_ids"] = output.prompt_token_ids
    for name in _WRITTEN_ON_REQUEST:  # A copied column gives way only to a field that the row has.
        if name in answered and name in line:
            line[free_name(name, line, fields)] = line[name]
    line |= answered
    if output.prompt_logprobs:
        line["prompt_logprobs"] = by_token_id(output.prompt_logprobs)
    read, written = len(output.prompt_token_ids), sum(len(answer.token_ids) for answer in output.outputs)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    failure = _failure(record, [output]) or _cut_form(record, params, [output])
    # With tools, the row's own form has become part of a grammar. An answer that is no call still follows the job's.
    form = options.params if tool_use and not any(is_set(fields.get(name)) for name in _FORMS) else params
    return line | {"usage": usage, "error": failure} | _schema_field(form, options)


def _decision_row(record: Record, inputs: InputProcessor, options: RowOptions) -> Rounds:
    fields = record.fields
    line = {"id": record.id, "answers": None, "usage": None, "error": None}
    line |= _carried(fields, options, WRITTEN | {"answers"}, used=DECISION)
    body = {name: fields[name] for name in DECISION if is_set(fields.get(name))}
    try:
        body |= options.columns.settings_of(fields, options.columns.params)
        reply = yield from _decide(body, record, inputs, options)
    except (ParameterError, GenerationError) as error:
        return line | {"error": _refusal(record, error)}
    return line | {"answers": reply["answers"], "usage": reply["usage"]}


def _decide(body: Json, record: Record, inputs: InputProcessor, options: RowOptions) -> Rounds:
    """Runs a decision. Its timing is left out of the reply, so that two runs of a job write the same output."""
    if record.structs & {("questions",), ("body", "questions")}:
        raise ParameterError("questions", "questions must be JSON text here, or rows would get each other's criteria")
    body = {name: value for name, value in _job_settings(record, options).items() if name in DECISION_SETTINGS} | body
    for name in ("questions", "images"):
        if isinstance(body.get(name), str):
            body[name] = read_json(name, body[name])
    if isinstance(body.get("thinking"), bool):
        body["thinking"] = "always" if body["thinking"] else "off"
    reply = yield from decide(inputs, DecisionRequest.parse(body), options.model_name)
    del reply["diagnostics"]["seconds"]
    return reply


def _openai_row(record: Record, inputs: InputProcessor, options: RowOptions) -> Rounds:
    fields, request_id = record.fields, f"req_{record.number}"
    line = {"id": f"batch_{request_id}", "custom_id": fields.get("custom_id"), "response": None, "error": None}
    if record.fault:
        return line | {"error": _error(record, "invalid_row", record.fault)}

    def responded(status: int, body: Json) -> Json:
        return line | {"response": {"status_code": status, "request_id": request_id, "body": body}}

    try:
        if fields.get("method", "POST") != "POST":
            raise ParameterError("method", f"method must be 'POST'; got {reprlib.repr(fields['method'])}")
        body: Any = without_nulls(fields.get("body"))
        if fields.get("url") == DECISION_URL:
            if not isinstance(body, dict):
                raise ParameterError("body", f"the body must be an object; got {reprlib.repr(body)}")
            return responded(200, (yield from _decide(body, record, inputs, options)))
        model_name = options.model_name or inputs.model_name
        if fields.get("url") in (CHAT, RESPONSES) and isinstance(body, dict):
            body = options.tool_fields | body
        call = parse_request(fields.get("url", ""), body, inputs, model_name, _job_settings(record, options))
        if call.stream:
            raise ParameterError("stream", "a batch cannot stream; leave stream out")
    except ParameterError as error:
        status, refusal = error_response(error)
        return responded(422 if fields.get("url") == DECISION_URL else status, refusal)
    except GenerationError as error:
        return responded(500, error_body(500, str(error)))
    outputs = _as_the_job_began((yield call.requests), options)
    if failure := _failure(record, outputs):
        return responded(500, error_body(500, failure["message"]))
    reply = responded(200, call.response(request_id, outputs))
    return reply | {"error": _cut_form(record, call.params, outputs)} | _schema_field(call.params, options)


def _as_the_job_began(outputs: list[RequestOutput], options: RowOptions) -> list[RequestOutput]:
    """Drops each answer's stop token in a job of version 1 or 2, whose earlier rows neither list nor count it."""
    for answer in (answer for output in outputs for answer in output.outputs) if options.columns.legacy else ():
        if isinstance(answer.stop_reason, int):
            answer.token_ids, answer.logprobs = answer.token_ids[:-1], answer.logprobs and answer.logprobs[:-1]
    return outputs


def _job_settings(record: Record, options: RowOptions) -> Json:
    return options.params.given() | _own_seed(record, options)


def _own_seed(record: Record, options: RowOptions) -> Json:
    """A seed made of the job's seed and the row's id, so that equal prompts get different samples."""
    if (seed := options.params.seed) is None:
        return {}
    return {"seed": xxhash.xxh3_64_intdigest(str(record.id).encode(errors="surrogatepass"), seed % 2**64)}


def _choice(answer: CompletionOutput, with_ids: bool) -> Json:
    choice: Json = {"text": answer.text, "finish_reason": answer.finish_reason}
    if answer.reasoning is not None:
        choice["reasoning"] = answer.reasoning
    if with_ids or answer.logprobs is not None or answer.trajectory:
        choice["token_ids"] = answer.token_ids
    if answer.logprobs is not None:
        choice["logprobs"] = by_token_id(answer.logprobs)
    if answer.trajectory:
        choice["trajectory"] = trajectory_lists(answer.trajectory)
    return choice


def _with_calls(choice: Json, tool_use: ToolUse) -> Json:
    text, calls = tool_use.split(choice["text"])
    reason = "tool_calls" if calls and choice["finish_reason"] == "stop" else choice["finish_reason"]
    return {"text": text, "finish_reason": reason, "tool_calls": [call.function() for call in calls]}


def _error(record: Record, code: str, message: str) -> Json:
    return {"code": code, "message": message, "line": record.line} | ({"file": record.file} if record.file else {})


def _refusal(record: Record, error: ParameterError | GenerationError) -> Json:
    codes: dict[type, str] = {ContextLengthError: "context_length_exceeded", GenerationError: "generation_failed"}
    return _error(record, codes.get(type(error), "invalid_request"), str(error))


def _failure(record: Record, outputs: list[RequestOutput]) -> Json | None:
    errors = (answer.error for output in outputs for answer in output.outputs if answer.error)
    return next((_error(record, "generation_failed", message) for message in errors), None)


def _cut_form(record: Record, params: SamplingParams, outputs: list[RequestOutput]) -> Json | None:
    """The error of a row whose answer had to follow a schema, a grammar or a forced call, and was cut short."""
    is_cut = any(answer.finish_reason == "length" for output in outputs for answer in output.outputs)
    return _error(record, "answer_cut", _CUT_FORM) if is_cut and params.structured_outputs else None


def _schema_field(params: SamplingParams, options: RowOptions) -> Json:
    """Tells a typed table which JSON schema a row's answers follow. True stands for the job's own."""
    if not (options.for_table and (schema := json_schema_of(params))):
        return {}
    return {"schema": schema == json_schema_of(options.params) or schema}


def check_flags(inputs: InputProcessor, options: RowOptions) -> None:
    """Refuses the job's own settings if they are wrong, and compiles the job's grammar."""
    inputs.resolve(options.params)
    if "tools" in options.tool_fields:
        ToolUse(Fields(options.tool_fields), inputs).constrain(options.params)


def _read_plain(
    fields: Json, inputs: InputProcessor, options: RowOptions, seed: Json
) -> tuple[Prompt, SamplingParams, ToolUse | None]:
    """A plain row's prompt and settings, and a `ToolUse` if its calls are to be split from its text."""
    # The job's settings are checked once, and shared by the rows that change nothing.
    columns, params = options.columns, options.params.having(**seed) if seed else options.params
    value: Any
    if columns.template is not None and not columns.sends_chats:
        value, is_chat = inputs.prompts.escaped(columns.rendered(fields, inputs.prompts.tokenizer.markers)), False
    else:
        value, is_chat = columns.prompt_of(fields)
    if not options.tool_fields and columns.params.isdisjoint(fields):  # most rows set nothing, and skip what follows
        return inputs.prompts.chat(value) if is_chat else inputs.prompts.plain(value), params, None
    template = {name: without_nulls(value) for name, value in columns.settings_of(fields, TEMPLATE).items()}
    if isinstance(template.get("tools"), str):  # a table may hold them as JSON text
        template["tools"] = read_json("tools", template["tools"])
    own = Fields(options.tool_fields | columns.settings_of(fields) | columns.settings_of(fields, FORM) | template)
    if (names := [name for name in own.rest if name in (*TEMPLATE, "tool_choice")]) and not is_chat:
        raise ParameterError("prompt", f"{' and '.join(names)} cannot be honoured: a plain prompt has no template")
    variables = own.take("chat_template_kwargs", object, {})
    if not isinstance(variables, dict) or any(type(name) is not str or name in _NOT_VARIABLES for name in variables):
        raise ParameterError("chat_template_kwargs", "chat_template_kwargs must be an object of template variables")
    form_name = merge_response_format(own)
    tool_use = ToolUse(own, inputs) if options.tool_fields or _wants_calls(own.rest, columns.legacy) else None
    if "tools" in own.rest:  # no `ToolUse` took them, so they go to the template unchecked
        variables = variables | {"tools": own.rest.pop("tools")}
    if tool_use and is_chat:
        prompt = tool_use.prompt(value, variables)
    else:
        prompt = inputs.prompts.chat(value, **variables) if is_chat else inputs.prompts.plain(value)
    if prompt.thinking is not None:  # the row's `enable_thinking` overrides --thinking too
        own.rest.setdefault("thinking", prompt.thinking)
    if own.rest:
        with known_as(form_name):
            params = replace(params, **own.rest)
            if params.structured_outputs:
                inputs.resolve(params)
    return prompt, tool_use.constrain(params) if tool_use else params, tool_use


def _wants_calls(fields: Json, legacy: bool) -> bool:
    """Whether a row's calls are parsed. In a job of version 1 or 2, `tools` alone left them in the text."""
    tools = fields["tools"] if isinstance(fields.get("tools"), list) else []
    functions: list[Any] = [tool.get("function") for tool in tools if isinstance(tool, Mapping)]
    strict = any(isinstance(function, Mapping) and function.get("strict") for function in functions)
    chosen = "tool_choice" in fields or "parallel_tool_calls" in fields
    return chosen or strict or bool(tools and (not legacy or fields.get("structured_outputs")))
