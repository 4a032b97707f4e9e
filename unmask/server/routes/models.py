"""Describes the model. Gateways also use this as a readiness probe."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.server.responses import json_response
from unmask.server.service import Service

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """`data` is OpenAI's shape, and `models` that of the client of typed decisions."""
    card = _card(Service.of(request))
    loaded = datetime.fromtimestamp(card["created"], UTC).date().isoformat()
    named = {"name": card["id"], "description": "Served by unmask", "release_date": loaded}
    return json_response({"object": "list", "data": [card], "models": [named]})


@router.get("/v1/models/{name:path}")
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
