"""Sends the same requests through each interface. A driver returns the seconds that they took, without its start."""

import asyncio
import io
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from bench.interfaces.features import DEMO, Feature, Json, Model
from bench.serving.common import served, session
from bench.shapes import model_folder
from unmask import LLM, SamplingParams
from unmask.cli.main import build_app
from unmask.config.options import flag_of
from unmask.config.sampling import SETTINGS
from unmask.engine.engine import Engine

ROUTES = {
    "generate": "/v1/completions",
    "stream": "/v1/completions",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "score": "/v1/likelihoods",
    "decide": "/v1/systemone",
}
KINDS = {
    "python": {"generate", "stream", "chat", "score", "decide", "infill"},
    "command": {"generate", "chat", "infill"},
    "server": set(ROUTES),
    "batch": {"generate", "chat", "responses", "decide"},
}


def offers(interface: str, feature: Feature) -> bool:
    return feature.kind in KINDS[interface] and interface in (feature.only or KINDS)


def flags(values: Json) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, bool):
            yield flag_of(name if value else f"no_{name}")
        elif isinstance(value, dict) or name == "tools":
            yield f"{flag_of(name)}={json.dumps(value)}"
        else:
            yield from (f"{flag_of(name)}={item}" for item in (value if isinstance(value, list) else [value]))


class Drivers(ExitStack):
    """Has a method for each interface, on one model. The engine and the server start when they are first needed."""

    def __init__(self, model: Model, cpu_time: bool) -> None:
        super().__init__()
        self._cpu_time = cpu_time
        self._clock: Callable[[], float] = time.process_time if cpu_time else time.perf_counter
        self._folder = model_folder(model.config, Path(self.enter_context(TemporaryDirectory())))
        self._options = model.options | {"tokenizer": str(DEMO), "load_format": "dummy", "device": "cpu"}

    @cached_property
    def _llm(self) -> LLM:
        return self.enter_context(LLM(self._folder, **self._options))

    @cached_property
    def _server(self) -> tuple[str, int]:
        return self.enter_context(served(str(self._folder), *flags(self._options), threads=1))

    def python(self, kind: str, requests: list[Json]) -> float:
        llm, first = self._llm, requests[0]
        prompts = [request.get("prompt") or request.get("messages") for request in requests]
        params = SamplingParams(**{name: value for name, value in first.items() if name in SETTINGS})
        start = self._clock()
        if kind == "decide":
            llm.decide_many(requests)
        elif kind == "score":
            llm.score(prompts, [first["continuation"]] * len(prompts), params, samples=first["samples"])
        elif kind == "stream":
            for _ in llm.stream(prompts, params, "drafts" if "stream_options" in first else "text"):
                pass
        else:
            getattr(llm, kind)(prompts, params, use_tqdm=False)
        return self._clock() - start

    def command(self, kind: str, requests: list[Json]) -> float:
        prompts = [request.get("prompt") or request["messages"][0]["content"] for request in requests]
        settings = {name: value for name, value in requests[0].items() if name not in ("prompt", "messages")}
        if kind != "generate":
            settings[kind] = True
        if settings.keys() & {"logprobs", "prompt_logprobs", "return_trajectory"}:
            settings["json"] = True
        return self._run_command("generate", *flags(settings), *prompts)

    def batch(self, kind: str, requests: list[Json]) -> float:
        """Sends plain rows, or lines in OpenAI's Batch format for what rows cannot ask."""
        if kind == "responses" or "suffix" in requests[0]:
            line = {"method": "POST", "url": ROUTES[kind]}
            requests = [line | {"custom_id": str(number), "body": body} for number, body in enumerate(requests)]
        with TemporaryDirectory() as folder:
            Path(folder, "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
            return self._run_command("batch", f"--input={folder}/in.jsonl", f"--output={folder}/out.jsonl")

    def server(self, kind: str, requests: list[Json]) -> float:
        url, process = self._server
        # This is how Linux numbers the CPU clock of another process.
        clock = (lambda: time.clock_gettime(~process << 3 | 2)) if self._cpu_time else self._clock

        async def send(client: Any, body: Json) -> None:
            async with client.post(ROUTES[kind], json=body | ({"stream": True} if kind == "stream" else {})) as reply:
                text = await reply.read()
                assert reply.ok, text

        async def send_all() -> float:
            async with session(url) as client:
                start = clock()
                await asyncio.gather(*(send(client, body) for body in requests))
                return clock() - start

        return asyncio.run(send_all())

    def _run_command(self, *arguments: str) -> float:
        """Runs it in this process, and counts from the moment at which its engine has started."""
        app, log = build_app(), io.StringIO()
        line = [*arguments, f"--model={self._folder}", *flags(self._options)]
        with self._engine_starts() as starts, redirect_stdout(io.StringIO()), redirect_stderr(log):
            status = app(line, standalone_mode=False)
            seconds = self._clock() - starts[-1]
        assert not status, log.getvalue()
        return seconds

    @contextmanager
    def _engine_starts(self) -> Iterator[list[float]]:
        starts, start = [], Engine.__init__

        def noted(*arguments: Any) -> None:
            start(*arguments)
            starts.append(self._clock())

        with patch.object(Engine, "__init__", noted):
            yield starts
