"""Completions, chat completions and responses, plain and streamed."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import APIRouter, Request, Response

from unmask.engine.output.records import RequestOutput
from unmask.engine.parent_request import ParentRequest
from unmask.protocol import Call, limits, parse_request
from unmask.protocol.parse import CHAT, COMPLETIONS, RESPONSES, may_compile
from unmask.server.responses import EventStream, encode_large, ending, events, json_response
from unmask.server.service import Job
from unmask.server.supervised import Supervised

Prepared = tuple[Call, list[ParentRequest]]

router = APIRouter()
# Grammars have threads of their own, or a few slow ones would take all those on which other requests are prepared.
COMPILERS = ThreadPoolExecutor(4, "unmask-grammar")


@router.post(COMPLETIONS)
async def completions(request: Request) -> Response:
    return Supervised(request, partial(_answer, COMPLETIONS, f"cmpl-{request.state.own_id}"))


@router.post(CHAT)
async def chat_completions(request: Request) -> Response:
    return Supervised(request, partial(_answer, CHAT, f"chatcmpl-{request.state.own_id}"))


@router.post(RESPONSES)
async def responses(request: Request) -> Response:
    return Supervised(request, partial(_answer, RESPONSES, f"resp_{request.state.own_id}"))


async def _answer(url: str, response_id: str, job: Job, raw: bytes) -> Response:
    body, prepared = await asyncio.to_thread(_read, url, job, raw)
    if prepared is None:
        prepared = await asyncio.wrap_future(COMPILERS.submit(_prepare, url, job, body))
    call, parents = prepared
    outputs = job.submit(parents)
    if call.stream:
        return EventStream(_events(url, call, response_id, outputs))
    finished = {number: output async for number, output in outputs}
    ordered = [finished[number] for number in range(len(parents))]
    if _is_large(call):
        return json_response(await asyncio.to_thread(lambda: encode_large(call.response(response_id, ordered))))
    return json_response(call.response(response_id, ordered))


def _read(url: str, job: Job, raw: bytes) -> tuple[object, Prepared | None]:
    """The body, and unless that may need a grammar, its requests."""
    body = limits.read_json(raw)
    return (body, None) if may_compile(body) else (None, _prepare(url, job, body))


def _prepare(url: str, job: Job, body: object) -> Prepared:
    engine = job.llm.engine
    trusts = job.service.config.trust_request_chat_template
    call = parse_request(url, body, engine, job.service.model_name, trust_chat_template=trusts)
    return call, call.prepare(engine)


async def _events(
    url: str, call: Call, response_id: str, outputs: AsyncIterator[tuple[int, RequestOutput]]
) -> AsyncIterator[tuple[bytes, bool]]:
    chunker, large = call.chunker(response_id), _is_large(call)
    yield events(chunker.opening()), False
    async for number, output in outputs:
        chunks = chunker.chunks(number, output)
        yield await asyncio.to_thread(events, chunks, large) if large else events(chunks), False
    closing = chunker.closing()
    yield (await asyncio.to_thread(events, closing, large) if large else events(closing)) + ending(url), True


def _is_large(call: Call) -> bool:
    """Log-probabilities can take seconds to write out, which the event loop cannot spare."""
    return call.params.logprobs is not None or call.params.prompt_logprobs is not None
