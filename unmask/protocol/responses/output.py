"""A response's output items, and the events that stream them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from xxhash import xxh3_64_hexdigest

from unmask.engine.output.records import RequestOutput
from unmask.protocol.chat import ChatCall
from unmask.protocol.choices import Chunker
from unmask.protocol.errors import Json


@dataclass(frozen=True, slots=True)
class _Kind:
    id_prefix: str
    text: str  # what events call the item's text
    fields: Json  # of an item that has no text yet


REASONING = _Kind("rs", "reasoning_text", {"type": "reasoning", "summary": [], "content": []})
MESSAGE = _Kind("msg", "output_text", {"type": "message", "role": "assistant", "content": []})
CALL = _Kind("fc", "function_call_arguments", {"type": "function_call", "arguments": ""})


@dataclass(slots=True)
class _OpenItem:
    kind: _Kind
    empty: Json
    place: Json  # the fields by which its text's events point to it
    pieces: list[str] = field(default_factory=list)


class ResponseEvents(Chunker):
    """Turns a chat's deltas into events. Its items are a thought, a message and calls, each done before the next."""

    def __init__(self, call: ChatCall, response_id: str, settings: Json) -> None:
        super().__init__(call, response_id)
        self._settings = settings
        self._reader = self._readers[0][0]
        self._numbers = count()
        self._items: list[Json] = []  # those that are done
        self._open: _OpenItem | None = None
        # Without a grammar, text may follow a call, and log-probabilities always do. Both belong to the message.
        self._calls_wait = not call.tool_use.constrained or call.params.logprobs is not None
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0

    def opening(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def chunks(self, number: int, output: RequestOutput) -> Iterator[Json]:
        self._output = output
        choice = self._reader.read(output, output.outputs[0]) or self._reader.nothing()
        delta = choice["delta"]
        self._logprobs += choice["logprobs"]["content"] if choice["logprobs"] else ()
        for kind, text in ((REASONING, delta.get("reasoning")), (MESSAGE, delta.get("content"))):
            if text:
                yield from () if self._open and self._open.kind is kind else self._add(kind)
                yield self._delta(text)
        self._calls += delta.get("tool_calls", ())
        if not self._calls_wait:
            yield from self._send_calls()

    def closing(self) -> Iterator[Json]:
        yield from self._send_calls()
        status = "completed" if self._output.outputs[0].finish_reason == "stop" else "incomplete"
        if not self._open or (self._open.kind is REASONING and status == "completed"):
            yield from self._add(MESSAGE)  # clients take a turn with no message and no call as unfinished
        yield from self._close(status)
        ending = {"completed_at": int(time.time())}
        cut = {"incomplete_details": {"reason": "max_output_tokens"}}
        response = self._response(status) | (ending if status == "completed" else cut) | {"usage": self._usage()}
        yield self._event(status, response=response)

    def _send_calls(self) -> Iterator[Json]:
        calls, self._calls = self._calls, []
        for call in calls:
            if "id" in call:
                yield from self._add(CALL, call_id=call["id"], name=call["function"]["name"])
            if arguments := call["function"]["arguments"]:
                yield self._delta(arguments)

    def _add(self, kind: _Kind, **fields: str) -> Iterator[Json]:
        yield from self._close("completed")
        index = len(self._items)
        item_id = f"{kind.id_prefix}_{xxh3_64_hexdigest(self._id.encode())}{index}"
        place = {"item_id": item_id, "output_index": index} | ({} if kind is CALL else {"content_index": 0})
        self._open = _OpenItem(kind, {"id": item_id, "status": "in_progress"} | kind.fields | fields, place)
        yield self._event("output_item.added", output_index=index, item=self._open.empty)
        if kind is not CALL:
            yield self._event("content_part.added", **place, part=_part(kind, "", []))

    def _delta(self, text: str) -> Json:
        assert self._open
        self._open.pieces.append(text)
        scored = {}
        if self._open.kind is MESSAGE:
            scored, self._logprobs_sent = {"logprobs": self._logprobs[self._logprobs_sent :]}, len(self._logprobs)
        return self._event(f"{self._open.kind.text}.delta", **self._open.place, delta=text, **scored)

    def _close(self, status: str) -> Iterator[Json]:
        if not self._open:
            return
        kind, place, text = self._open.kind, self._open.place, "".join(self._open.pieces)
        item, self._open = self._open.empty | {"status": status}, None
        if kind is CALL:
            item["arguments"] = text
            yield self._event(f"{kind.text}.done", **place, name=item["name"], arguments=text)
        else:
            item["content"] = [part := _part(kind, text, self._logprobs)]
            scored = {"logprobs": self._logprobs} if kind is MESSAGE else {}
            yield self._event(f"{kind.text}.done", **place, text=text, **scored)
            yield self._event("content_part.done", **place, part=part)
        self._items.append(item)
        yield self._event("output_item.done", output_index=place["output_index"], item=item)

    def _event(self, kind: str, **fields: object) -> Json:
        """An event. Its number must be the last field, since `failure_events` reads it from the bytes sent."""
        return {"type": f"response.{kind}", **fields, "sequence_number": next(self._numbers)}

    def _response(self, status: str) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self._call.created, "model": self._call.model}
        unset = dict.fromkeys(["error", "incomplete_details", "completed_at", "previous_response_id", "usage"])
        fixed = {"store": False, "background": False, "truncation": "disabled"}
        return head | {"status": status, "output": [*self._items]} | unset | fixed | self._settings

    def _usage(self) -> Json:
        usage, thinking = self._call.usage([self._output]), self._output.outputs[0].phases.get("thinking")
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": thinking.tokens if thinking else 0},
            "total_tokens": usage["total_tokens"],
        }


def _part(kind: _Kind, text: str, logprobs: list[Json]) -> Json:
    return {"type": kind.text, "text": text} | ({"annotations": [], "logprobs": logprobs} if kind is MESSAGE else {})
