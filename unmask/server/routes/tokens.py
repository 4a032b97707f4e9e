"""The model's tokenizer."""

import asyncio
from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from unmask.engine.engine import Engine
from unmask.protocol import limits, tokens
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.server.responses import json_response
from unmask.server.service import Job, Service
from unmask.server.supervised import Supervised

router = APIRouter()


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    return Supervised(request, partial(_answer, tokens.tokenize))


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    return Supervised(request, partial(_answer, tokens.detokenize))


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    return json_response(tokens.tokenizer_info(Service.of(request).ready().engine))


async def _answer(convert: Callable[[Fields, Engine], Json], job: Job, raw: bytes) -> Response:
    def work() -> Response:
        trusts = job.service.config.trust_request_chat_template
        fields = Fields.of_request(limits.read_json(raw), job.service.model_name, trusts)
        return json_response(convert(fields, job.llm.engine))

    return await asyncio.to_thread(work)
