"""Typed decisions."""

import asyncio

from fastapi import APIRouter, Request, Response

from unmask.decisions import DecisionRequest, decide
from unmask.engine.rounds import Rounds, run_rounds
from unmask.errors import ParameterError
from unmask.protocol import error_response, limits
from unmask.server.responses import json_response
from unmask.server.service import Job
from unmask.server.supervised import Supervised

router = APIRouter()


@router.post("/v1/systemone")
async def system_one(request: Request) -> Response:
    return Supervised(request, _answer)


async def _answer(job: Job, raw: bytes) -> Response:
    try:
        return json_response(await run_rounds(await asyncio.to_thread(_prepare, job, raw), job.submit))
    except ParameterError as error:
        return json_response(error_response(error)[1], 422)


def _prepare(job: Job, raw: bytes) -> Rounds:
    """`model` may be any name, since the official client always sends that of a hosted one."""
    body = limits.read_json(raw)
    limits.check_json("body", body)
    return decide(job.llm.engine, DecisionRequest.parse(body), job.service.model_name)
