"""The endpoints. Those that do work return a `Supervised` response, which runs their handler."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from unmask.decisions import DecisionRequest, decide
from unmask.engine.engine import Engine
from unmask.engine.output.records import RequestOutput
from unmask.engine.request import ParentRequest, Rounds
from unmask.entrypoints.rounds import run_rounds
from unmask.errors import ParameterError
from unmask.protocol import Call, error_response, limits, parse_request, tokens
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.parse import CHAT, COMPLETIONS, RESPONSES, may_compile
from unmask.server.http import EventStream, encode_large, ending, events, json_response
from unmask.server.service import Job, Service
from unmask.server.supervised import Supervised

Prepared = tuple[Call, list[ParentRequest]]

probes = APIRouter()  # none of these waits for the engine
api = APIRouter()
# Grammars have threads of their own, or a few slow ones would take all those on which other requests are prepared.
COMPILERS = ThreadPoolExecutor(4, "unmask-grammar")


@probes.get("/health")
async def health(request: Request) -> Response:
    Service.of(request).check_alive()
    return json_response({"status": "alive"})


@probes.get("/ready")
async def ready(request: Request) -> Response:
    Service.of(request).ready()
    return json_response({"status": "ready"})


@probes.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(Service.of(request).scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@api.post(COMPLETIONS)
async def completions(request: Request) -> Response:
    return Supervised(request, partial(_generate, COMPLETIONS, f"cmpl-{request.state.own_id}"))


@api.post(CHAT)
async def chat_completions(request: Request) -> Response:
    return Supervised(request, partial(_generate, CHAT, f"chatcmpl-{request.state.own_id}"))


@api.post(RESPONSES)
async def responses(request: Request) -> Response:
    return Supervised(request, partial(_generate, RESPONSES, f"resp_{request.state.own_id}"))


async def _generate(url: str, response_id: str, job: Job, raw: bytes) -> Response:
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


@api.post("/v1/systemone")
async def system_one(request: Request) -> Response:
    return Supervised(request, _decide)


async def _decide(job: Job, raw: bytes) -> Response:
    try:
        return json_response(await run_rounds(await asyncio.to_thread(_decision_rounds, job, raw), job.submit))
    except ParameterError as error:
        return json_response(error_response(error)[1], 422)


def _decision_rounds(job: Job, raw: bytes) -> Rounds:
    """`model` may be any name, since the official client always sends that of a hosted one."""
    body = limits.read_json(raw)
    limits.check_json("body", body)
    return decide(job.llm.engine, DecisionRequest.parse(body), job.service.model_name)


@api.get("/v1/models")
async def list_models(request: Request) -> Response:
    """`data` is OpenAI's shape, and `models` that of the client of typed decisions."""
    card = _card(Service.of(request))
    loaded = datetime.fromtimestamp(card["created"], UTC).date().isoformat()
    named = {"name": card["id"], "description": "Served by unmask", "release_date": loaded}
    return json_response({"object": "list", "data": [card], "models": [named]})


@api.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    service = Service.of(request)
    Fields.of_request({"model": name}, service.model_name)
    return json_response(_card(service))


def _card(service: Service) -> Json:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "unmask",
        "max_model_len": service.ready().engine.model.context,
    }


@api.post("/tokenize")
async def tokenize(request: Request) -> Response:
    return Supervised(request, partial(_convert, tokens.tokenize))


@api.post("/detokenize")
async def detokenize(request: Request) -> Response:
    return Supervised(request, partial(_convert, tokens.detokenize))


@api.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    return json_response(tokens.tokenizer_info(Service.of(request).ready().engine))


async def _convert(convert: Callable[[Fields, Engine], Json], job: Job, raw: bytes) -> Response:
    def work() -> Response:
        trusts = job.service.config.trust_request_chat_template
        fields = Fields.of_request(limits.read_json(raw), job.service.model_name, trusts)
        return json_response(convert(fields, job.llm.engine))

    return await asyncio.to_thread(work)
