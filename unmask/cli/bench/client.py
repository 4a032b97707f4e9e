"""Puts an OpenAI-compatible server under a load. It talks to the given address alone: no proxies, no redirects."""

import json
import re
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from unmask.cli.bench.results import Outcome, Run
from unmask.cli.bench.workload import MAX_CONCURRENCY, Item, Load
from unmask.errors import ParameterError

MAX_BYTES = 2**24  # of an event, or of a response that is not a stream
TOKENS, FORWARDS = "vllm:generation_tokens_total", "unmask:answer_forwards_total"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # from reading JSON of an unexpected shape


class RequestFailedError(Exception):
    pass


class Client:
    def __init__(self, url: str, model: str | None, api_key: str | None, timeout: float) -> None:
        """Asks the server for its models, so that one that is out of reach is reported before any run."""
        try:
            parts = urlsplit(url.strip())
            self._address = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
                raise ValueError
        except ValueError:
            raise ParameterError("url", "--url takes the form http://HOST:PORT, with or without /v1") from None
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ParameterError("api_key", "the API key must be printable ASCII")
        self._connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._root = re.sub(r"(/v1((/chat)?/completions)?)?/*$", "", parts.path, count=1)
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._timeout = timeout
        try:
            with self._request("/v1/models") as response:
                served = [str(card["id"]) for card in json.loads(response.read(MAX_BYTES))["data"]]
                self.model = model or served[0]
        except RequestFailedError as error:
            raise ParameterError("url", f"cannot use the server at {url}: {error}") from None
        if self.model not in served:
            raise ParameterError("model", f"the server has no model {model!r}; it has {', '.join(served[:10])}")

    def run(self, items: Sequence[Item], load: Load) -> Run:
        before = self._counters()
        # unmask and vLLM take a salt, so this run cannot hit pages that an earlier run cached.
        salt = secrets.token_hex(8) if TOKENS in before else None
        room = threading.Semaphore(load.concurrency or MAX_CONCURRENCY)
        outcomes = [Outcome("the client could not finish the request")] * len(items)

        def send(number: int, arrival: float) -> None:
            try:
                outcomes[number] = self._complete(items[number], salt, arrival)
            except RequestFailedError as error:
                outcomes[number] = Outcome(str(error))
            finally:
                room.release()

        threads, started = [], time.perf_counter()
        for number, due in enumerate(load.arrivals(len(items))):
            if due is not None:
                time.sleep(max(started + due - time.perf_counter(), 0))
            room.acquire()
            arrival = time.perf_counter() if due is None else started + due
            threads.append(threading.Thread(target=send, args=(number, arrival), daemon=True))  # Ctrl-C does not wait
            threads[-1].start()
        for thread in threads:
            thread.join()
        seconds, after = time.perf_counter() - started, self._counters()
        tokens, forwards = (after.get(name, 0) - before.get(name, 0) for name in (TOKENS, FORWARDS))
        return Run(outcomes, seconds, tokens / forwards if before and forwards > 0 else None)

    def _complete(self, item: Item, salt: str | None, arrival: float) -> Outcome:
        body = {"model": self.model, "messages" if item.chat else "prompt": item.prompt, **item.params.given()}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if salt:
            body["cache_salt"] = salt + (item.params.cache_salt or "")
        if item.chat and "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        with self._request("/v1/chat/completions" if item.chat else "/v1/completions", body) as response:
            return _read_stream(response, item.params.n, arrival)

    def _counters(self) -> dict[str, float]:
        """The values of `TOKENS` and `FORWARDS` in the server's metrics, if it publishes them."""
        counters: dict[str, float] = defaultdict(float)
        try:
            with self._request("/metrics") as response:
                pattern = rf"^({TOKENS}|{FORWARDS})(?:{{.*}})? (\S+)"
                for name, value in re.findall(pattern, response.read(MAX_BYTES).decode(), re.MULTILINE):
                    counters[name] += float(value)
        except RequestFailedError:
            return {}
        return counters

    @contextmanager
    def _request(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        """Whatever goes wrong, also while the response is read, raises `RequestFailedError`."""
        try:
            with closing(self._connect(*self._address, timeout=self._timeout)) as connection:
                payload = None if body is None else json.dumps(body).encode()
                connection.request("POST" if body else "GET", self._root + path, payload, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise RequestFailedError(f"HTTP {response.status}: {_message(response.read(2**16))}")
                    yield response
        except TimeoutError:
            raise RequestFailedError(f"the server was silent for {self._timeout:g} s (--timeout)") from None
        except (OSError, HTTPException) as error:
            raise RequestFailedError(f"the connection failed: {error}") from None
        except _MALFORMED as error:
            raise RequestFailedError(f"the response to {path} is not in OpenAI's format: {error!r}") from None


def _read_stream(response: HTTPResponse, answers: int, arrival: float) -> Outcome:
    texts, endings, usage, first = [""] * answers, set(), None, None
    for line in iter(lambda: response.readline(MAX_BYTES), b""):
        if not line.startswith(b"data:"):
            continue
        if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
            break
        chunk = json.loads(data)
        if chunk.get("error"):
            raise RequestFailedError(f"the stream reported an error: {_message(data)}")
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            delta, index = choice.get("delta") or {}, choice.get("index", 0)
            text = choice.get("text") or delta.get("content") or ""
            texts[index] += text
            if first is None and (text or any(map(delta.get, ("reasoning", "reasoning_content", "tool_calls")))):
                first = time.perf_counter() - arrival
            if (reason := choice.get("finish_reason")) in ("error", "abort"):
                raise RequestFailedError(f"the answer ended with finish_reason {reason!r}")
            if reason:
                endings.add(index)
    if len(endings) < answers:
        raise RequestFailedError("the response ended without a streamed finish_reason")
    if not usage:
        raise RequestFailedError("the stream has no usage, so its tokens cannot be counted")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Outcome(
        texts=texts,
        tokens=int(usage["completion_tokens"]),
        prompt_tokens=int(usage["prompt_tokens"]),
        cached_tokens=None if cached is None else int(cached),
        first_token=first,
        latency=time.perf_counter() - arrival,
    )


def _message(body: bytes) -> str:
    try:
        text = str(json.loads(body)["error"]["message"])
    except _MALFORMED:
        text = body.decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:300]
