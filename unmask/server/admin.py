"""The routes that change the engine: new weights, sleep, and emptying the prefix cache. They need a flag and a key."""

import asyncio
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from unmask.errors import ModelError, ParameterError
from unmask.models.loading.folder import ModelFolder
from unmask.protocol import limits
from unmask.protocol.fields import Fields
from unmask.server.http import json_response
from unmask.server.routes import Endpoint, post
from unmask.server.service import Job, Service


async def _update_weights(job: Job, raw: bytes) -> Response:
    """SGLang's route, with its fields."""
    _refuse_others(job)
    fields = Fields.of_request(limits.read_json(raw), job.service.model_name)
    path, version = fields.require("model_path", str), fields.take("weight_version", str)
    fields.refuse_unless("load_format", "auto", "safetensors")
    fields.refuse_unless("abort_all_requests", False)
    fields.refuse_unless("flush_cache", True)
    fields.close()
    try:
        folder = await asyncio.to_thread(folder_inside, job.service.config.weights_dir, path)
        version = await job.llm.update_weights(folder, version)
    except (ModelError, OSError) as error:
        raise ParameterError("model_path", str(error)) from None
    return json_response({"success": True, "message": "the weights were updated", "weight_version": version})


def folder_inside(weights_dir: str | None, path: str) -> Path:
    """The folder that a request names. Neither the path, nor a link, nor an index may lead out of `weights_dir`."""
    if weights_dir is None:
        raise ModelError("new weights need a server started with --weights-dir")
    root = Path(weights_dir).expanduser().resolve()

    def is_inside(path: Path) -> bool:
        try:
            return path.resolve().is_relative_to(root)
        except (ValueError, RuntimeError):  # a null byte, or a loop of links
            return False

    if not (is_inside(folder := root / path) and folder.is_dir()):
        raise ModelError("model_path must be a folder inside --weights-dir")  # the same whether or not it exists
    settings_are_inside = all(map(is_inside, folder.glob("*.json")))
    if not (settings_are_inside and all(is_inside(folder / f) for f in ModelFolder(path, folder).weight_files())):
        raise ModelError("a link or the index in model_path names a file outside --weights-dir")
    return folder


async def _sleep(job: Job, raw: bytes) -> Response:
    _refuse_others(job, raw, "level", "mode")
    query = job.request.query_params
    if query.get("mode", "wait") != "wait":
        raise ParameterError("mode", "only mode=wait is offered: the accepted requests finish first")
    if (level := query.get("level", "1")) not in ("1", "2"):
        raise ParameterError("level", "level must be 1 or 2")
    await job.llm.sleep(int(level))
    return json_response({"is_sleeping": True})


async def _wake_up(job: Job, raw: bytes) -> Response:
    _refuse_others(job, raw, "tags")
    tags: list[Any] = job.request.query_params.getlist("tags")
    await job.llm.wake_up(tags)
    return json_response({"is_sleeping": await job.llm.is_sleeping()})


async def _reset_prefix_cache(job: Job, raw: bytes) -> Response:
    _refuse_others(job, raw)
    await job.llm.reset_prefix_cache()
    return json_response({"success": True})


async def _is_sleeping(request: Request) -> Response:
    return json_response({"is_sleeping": await Service.of(request).ready().is_sleeping()})


async def _weight_version(request: Request) -> Response:
    return json_response({"weight_version": Service.of(request).ready().engine.weights.version})


def _refuse_others(job: Job, body: bytes = b"", *known: str) -> None:
    """Refuses arguments that would be ignored, such as a level in the body."""
    for name in job.request.query_params.keys() - known:
        raise ParameterError(name, f"this route takes no {name[:100]!r} in its query")
    if body.strip() not in (b"", b"{}"):
        raise ParameterError("body", "this route takes no body; its arguments go in the query")


ADMIN = [
    post("/update_weights_from_disk", _update_weights),
    post("/sleep", _sleep),
    post("/wake_up", _wake_up),
    post("/reset_prefix_cache", _reset_prefix_cache),
    Endpoint("GET", "/is_sleeping", _is_sleeping),
    Endpoint("GET", "/get_weight_version", _weight_version),
]
