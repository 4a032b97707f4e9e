"""The server's endpoints."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from unmask.decisions import DecisionRequest, decide
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.records import RequestOutput
from unmask.engine.request import Rounds
from unmask.entrypoints.rounds import Work, run_work
from unmask.errors import ParameterError
from unmask.protocol import limits, tokens
from unmask.protocol.call import Call
from unmask.protocol.errors import Json, error_response
from unmask.protocol.fields import Fields
from unmask.protocol.likelihoods import score_request
from unmask.protocol.parse import CHAT, COMPLETIONS, RESPONSES, may_compile, parse_request
from unmask.server.http import DONE, EventStream, encode_large, events, json_response
from unmask.server.service import Job, Service
from unmask.server.supervised import Handler, Supervised

# Grammars have threads of their own, or a few slow ones would take all those on which other requests are prepared.
COMPILERS = ThreadPoolExecutor(4, "unmask-grammar")


class Endpoint(Route):
    """A route for one method. It puts itself in the request's scope, where the metrics find its path."""

    def __init__(self, method: str, path: str, answer: Callable[[Request], Awaitable[Response]]) -> None:
        super().__init__(path, answer)
        self.method, self.methods = method, {method}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = self
        await super().handle(scope, receive, send)


def post(path: str, handler: Handler) -> Endpoint:
    """An endpoint that does work, and so needs a place in the queue and has a timeout."""

    async def answer(request: Request) -> Response:
        return Supervised(request, handler)

    return Endpoint("POST", path, answer)


async def _health(request: Request) -> Response:
    Service.of(request).check_alive()
    return json_response({"status": "alive"})


async def _ready(request: Request) -> Response:
    if llm := Service.of(request).ready():  # the server in front of replicas has none
        llm.engine.weights.check_ready()
    return json_response({"status": "ready"})


async def _metrics(request: Request) -> Response:
    return Response(Service.of(request).scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _generate(url: str, id_prefix: str, job: Job, raw: bytes) -> Response:
    body, call = await asyncio.to_thread(_read, url, job, raw)
    if call is None:
        call = await asyncio.wrap_future(COMPILERS.submit(_prepare, url, job, body))
    outputs, response_id = job.submit(call.requests), id_prefix + job.id
    if call.stream:
        return EventStream(_events(url, job, call, response_id, outputs))
    finished = {number: output async for number, output in outputs}
    ordered = [finished[number] for number in range(len(call.requests))]

    def reply() -> Json:
        return _with_version(job, ordered[0], call.response(response_id, ordered))

    is_large = _is_large(call) or call.params.return_trajectory
    return json_response(await asyncio.to_thread(lambda: encode_large(reply())) if is_large else reply())


def _with_version(job: Job, output: RequestOutput, body: Json) -> Json:
    """Adds the version of the weights that wrote the output, on a server whose weights can change."""
    return {"weight_version": output.weight_version} | body if job.service.config.enable_admin_routes else body


def _read(url: str, job: Job, raw: bytes) -> tuple[object, Call | None]:
    """Parses the body. It also prepares the requests, unless that may have to compile a grammar."""
    body = limits.read_json(raw)
    return (body, None) if may_compile(body) else (None, _prepare(url, job, body))


def _prepare(url: str, job: Job, body: object) -> Call:
    trusts = job.service.config.trust_request_chat_template
    return parse_request(url, body, job.llm.inputs, job.service.model_name, trust_chat_template=trusts)


async def _events(
    url: str, job: Job, call: Call, response_id: str, outputs: AsyncIterator[tuple[int, RequestOutput]]
) -> AsyncIterator[tuple[bytes, bool]]:
    """The pieces of a stream, each with whether it is the last."""
    chunker, large = call.chunker(response_id), _is_large(call)
    yield events(chunker.opening()), False
    async for number, output in outputs:
        chunks = map(partial(_with_version, job, output), chunker.chunks(number, output))
        yield await asyncio.to_thread(events, chunks, large) if large else events(chunks), False
    closing, done = chunker.closing(), b"" if url == RESPONSES else DONE
    yield (await asyncio.to_thread(events, closing, large) if large else events(closing)) + done, True


def _is_large(call: Call) -> bool:
    """Whether the reply has log-probabilities. They can take seconds to write out, so that is done on a thread."""
    return call.params.logprobs is not None or call.params.prompt_logprobs is not None


async def _decide(job: Job, raw: bytes) -> Response:
    """Answers typed questions. `model` may be any name, since the official client always sends a hosted one's."""

    def prepare() -> Rounds:
        body = limits.read_json(raw)
        limits.check_json("body", body)
        return decide(job.llm.inputs, DecisionRequest.parse(body), job.service.model_name)

    try:
        return await _answer_in_rounds(job, await asyncio.to_thread(prepare))
    except ParameterError as error:
        return json_response(error_response(error)[1], 422)


async def _score(job: Job, raw: bytes) -> Response:
    body = await asyncio.to_thread(limits.read_json, raw)
    return await _answer_in_rounds(job, score_request(body, job.llm.inputs, job.service.model_name))


async def _answer_in_rounds(job: Job, rounds: Rounds) -> Response:
    """Runs rounds whose result is the reply, all on the same weights."""
    with job.llm.holding_weights() as hold:
        return json_response(await run_work(Work(rounds), partial(job.submit, hold=hold)))


async def _list_models(request: Request) -> Response:
    """Lists the model twice: under `data` for OpenAI's clients, and under `models` for that of typed decisions."""
    card = _card(Service.of(request))
    loaded = datetime.fromtimestamp(card["created"], UTC).date().isoformat()
    named = {"name": card["id"], "description": "Served by unmask", "release_date": loaded}
    return json_response({"object": "list", "data": [card], "models": [named]})


async def _get_model(request: Request) -> Response:
    service = Service.of(request)
    Fields.of_request({"model": request.path_params["name"]}, service.model_name)
    return json_response(_card(service))


def _card(service: Service) -> Json:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "unmask",
        "max_model_len": service.ready().inputs.max_model_len,
    }


async def _tokenizer_info(request: Request) -> Response:
    return json_response(tokens.tokenizer_info(Service.of(request).ready().inputs))


async def _convert(convert: Callable[[Fields, InputProcessor], Json], job: Job, raw: bytes) -> Response:
    """Tokenizes or detokenizes, on a thread."""

    def work() -> Response:
        trusts = job.service.config.trust_request_chat_template
        fields = Fields.of_request(limits.read_json(raw), job.service.model_name, trusts)
        return json_response(convert(fields, job.llm.inputs))

    return await asyncio.to_thread(work)


# These never wait for the engine, need no key, and are neither counted nor logged.
PROBES = [Endpoint("GET", "/health", _health), Endpoint("GET", "/ready", _ready), Endpoint("GET", "/metrics", _metrics)]
API = [
    post(CHAT, partial(_generate, CHAT, "chatcmpl-")),
    post(COMPLETIONS, partial(_generate, COMPLETIONS, "cmpl-")),
    post(RESPONSES, partial(_generate, RESPONSES, "resp_")),
    post("/v1/likelihoods", _score),
    post("/v1/systemone", _decide),
    post("/tokenize", partial(_convert, tokens.tokenize)),
    post("/detokenize", partial(_convert, tokens.detokenize)),
    Endpoint("GET", "/tokenizer_info", _tokenizer_info),
    Endpoint("GET", "/v1/models", _list_models),
    Endpoint("GET", "/v1/models/{name:path}", _get_model),
]
