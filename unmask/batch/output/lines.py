"""A row's answer as a line of JSON, which is how every output format stores it while the job runs.

A fingerprint is a digest of an answer. Those of a job's first answers tell its output from another job's that has the
same ids.
"""

import base64
import datetime
import json
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import xxhash

from unmask.config.sampling import SamplingParams
from unmask.config.structured import StructuredOutputsParams

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=lambda value: _as_text(value))
MAX_FINGERPRINTS = 64
Fingerprints = dict[str, str]  # by row number, as text since they are stored in JSON


class Outcome(NamedTuple):
    """How a row ended."""

    row: int
    error: Any  # None unless it failed
    cut: bool  # a limit on length ended one of its answers
    tokens: float  # in one of its answers, on average

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        """From a line's fields, as `as_plain` gives them."""
        answers = fields.get("choices") or [fields]
        cut = any(answer.get("finish_reason") == "length" for answer in answers)
        tokens = (fields["usage"] or {}).get("completion_tokens") or 0
        return cls(fields["row"], fields["error"], cut, tokens / len(answers))


class Result(NamedTuple):
    """A finished row."""

    row: int
    line: bytes
    error: str | None = None  # with its place in the input
    tokens: int = 0
    forwards: int = 0
    warning: str | None = None
    cut: bool = False


def to_line(fields: dict[str, Any]) -> bytes:
    """Strict JSON on one line. Unicode's other line breaks are escaped, since some readers split at them."""
    try:
        text = _ENCODER.encode(fields)
    except (ValueError, TypeError):
        text = _ENCODER.encode(_for_json(fields))
    for separator in "" if text.isascii() else "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate turns into its JSON escape


def is_openai_answer(line: dict[str, Any]) -> bool:
    """Whether a line answers an OpenAI Batch line. A plain one may have a copied `response`, but has `usage` too."""
    return "response" in line and "usage" not in line


def as_plain(line: dict[str, Any]) -> dict[str, Any]:
    """The fields of any kind of line, under the names that a plain row's line has."""
    if is_openai_answer(line):
        line = line | _openai_answer(line)
    if (usage := line["usage"]) and "input_tokens" in usage:  # from a decision, or /v1/responses
        return line | {"usage": {"prompt_tokens": usage["input_tokens"], "completion_tokens": usage["output_tokens"]}}
    return line


def _openai_answer(line: dict[str, Any]) -> dict[str, Any]:
    if not line["response"]:
        return {"usage": None}
    body = line["response"]["body"]
    if line["response"]["status_code"] != 200:  # OpenAI's format keeps a refusal in the response
        error = body["error"]
        return {"usage": None, "error": {"message": error["message"], "code": error.get("type")}}
    if body.get("object") == "response":
        choices = [_responses_choice(body)]
    else:
        choices = list(map(_chat_choice, body.get("choices", ())))
    first = choices[0] if choices else {"answers": body.get("answers")}
    return first | ({"choices": choices} if len(choices) > 1 else {}) | {"usage": body.get("usage")}


def _chat_choice(choice: dict[str, Any]) -> dict[str, Any]:
    """Reads a choice of a chat or of a completion."""
    message = choice.get("message", {})
    return {
        "text": choice.get("text", message.get("content")),
        "reasoning": choice.get("reasoning", message.get("reasoning")),
        "finish_reason": choice["finish_reason"],
        "tool_calls": [call["function"] for call in message.get("tool_calls") or ()] or None,
    }


def _responses_choice(body: dict[str, Any]) -> dict[str, Any]:
    parts = [part for item in body["output"] for part in item.get("content") or ()]
    calls = [item for item in body["output"] if item["type"] == "function_call"]
    return {
        "text": "".join(part["text"] for part in parts if part["type"] == "output_text") or None,
        "reasoning": "".join(part["text"] for part in parts if part["type"] == "reasoning_text") or None,
        "finish_reason": "length" if body["status"] == "incomplete" else "tool_calls" if calls else "stop",
        "tool_calls": [{"name": call["name"], "arguments": call["arguments"]} for call in calls] or None,
    }


def json_schema_of(params: SamplingParams) -> str | None:
    """The text of the JSON schema that answers follow under these settings, if there is one."""
    if not isinstance(form := params.structured_outputs, StructuredOutputsParams):
        return None
    return '{"type": "object"}' if form.json_object else form.json


def free_name(name: str, reserved: Collection[str], others: Collection[str]) -> str:
    """The name under which a column is copied: `input_NAME` if an output field has its own name."""
    if name in reserved:
        while (name := f"input_{name}") in others:
            pass
    return name


def id_in(line: dict[str, Any]) -> Any:
    """The id of the row that a line answers."""
    given = line["custom_id" if is_openai_answer(line) else "id"]
    return line.get("row") if given is None else given


def id_hash(id: Any) -> int:
    """A hash that is the same for an id and for that id read back from its line. It holds within one process."""
    return hash(str(id if isinstance(id, str | int) else json.loads(to_line({"id": id}))["id"]))


def _for_json(value: Any) -> Any:
    """Makes a value fit JSON: NaN and the infinities become null, and the keys of a Parquet map become text."""
    if isinstance(value, dict):
        return {_as_text(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def new_fingerprints(known: Fingerprints, results: Sequence[Result]) -> Fingerprints:
    """The fingerprints to record: of rows that were done again, and of new answers up to `MAX_FINGERPRINTS`."""
    answered = {str(result.row): result.line for result in results if result.error is None}
    rows = [row for row in answered if row in known]
    rows += [row for row in answered if row not in known][: max(MAX_FINGERPRINTS - len(known), 0)]
    return {row: _fingerprint(answered[row]) for row in rows}


def may_be_ours(known: Fingerprints, row: int, line: bytes) -> bool:
    """Whether this job can have written a line. Below `MAX_FINGERPRINTS`, each of its answers has a fingerprint."""
    return known[str(row)] == _fingerprint(line) if str(row) in known else len(known) >= MAX_FINGERPRINTS


def _fingerprint(line: bytes) -> str:
    """A digest of a line's answer. It stays the same if the line is formatted another way, or gains a field."""
    fields = json.loads(line, parse_int=float)
    answer = [fields.get(name) for name in ("text", "usage", "answers", "response")]
    return xxhash.xxh32_hexdigest(json.dumps(answer, sort_keys=True).encode())
