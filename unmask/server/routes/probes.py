"""Liveness, readiness and metrics. None of them waits for the engine."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from unmask.server.responses import json_response
from unmask.server.service import Service

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    Service.of(request).check_alive()
    return json_response({"status": "alive"})


@router.get("/ready")
async def ready(request: Request) -> Response:
    Service.of(request).ready()
    return json_response({"status": "ready"})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(Service.of(request).scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
