"""The real server on loopback, in a thread, and the tiny models that it serves."""

import json
import signal
import socket
import threading
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from tests.diffusion_gemma import tiny
from tests.server.mixins import GATES, PATIENCE, Gate, Puppet, until
from tests.support import SDAR, edited_copy
from unmask import EngineConfig
from unmask.server.config import ServerConfig
from unmask.server.run import Server

MODEL = "tiny"
HELLO = [{"role": "user", "content": "hello there"}]
QWEN_TEMPLATE = (
    "{% if tools %}Write <tool_call>s of {{ tools | tojson }}{% endif %}{{ persona }}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.arguments | tojson }}</tool_call>{% endfor %}"
    "<turn|>{% endfor %}{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
)


def with_tool_format(name, target):
    """A tiny model whose template and tokenizer are like those of "qwen" or "gemma"."""
    folder = edited_copy(SDAR, target)
    ordinary = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    qwen = name == "qwen"
    special = [*(tiny.SPECIAL[:5] if qwen else tiny.SPECIAL), "<|MASK|>"]
    tiny.byte_tokenizer(special, ordinary if qwen else ()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": QWEN_TEMPLATE if qwen else tiny.TEMPLATE})
    )
    return folder


def overflowing(target):
    """A tiny model whose weights are all finite, and whose logits are not."""
    folder = edited_copy(SDAR, target)
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"].fill_(3e38)
    save_file(weights, folder / "model.safetensors")
    return folder


class Remote:
    def __init__(self, url, key=None):
        self.url = url
        self.http = openai.DefaultHttpxClient(base_url=url, trust_env=False, timeout=PATIENCE)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=self.http)

    def complete(self, prompt="hello", stream=False, **fields):
        return self.client.completions.create(model=MODEL, prompt=prompt, stream=stream, extra_body=fields)

    def chat(self, messages=HELLO, stream=False, **fields):
        return self.client.chat.completions.create(model=MODEL, messages=messages, stream=stream, extra_body=fields)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())

    def send_raw(self, body, length=None):
        """A completion request on a bare socket, which the caller can leave unread or close."""
        connection = socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), PATIENCE)
        raw = json.dumps(body).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        connection.sendall(head % (length or len(raw)) + raw)
        return connection


@contextmanager
def serving(model=SDAR, api_key=None, engine=None, wait=True, **options):
    defaults = {"device": "cpu", "backend": "cpu", "max_model_len": 256, "num_pages": 512, "sampler_mixins": [Puppet]}
    config = EngineConfig(model=str(model), **defaults | (engine or {}))
    server = Server(config, ServerConfig(port=0, served_model_name=MODEL, **options), api_key)
    thread = threading.Thread(target=server.run_until_stopped)
    thread.start()
    remote = Remote(server.url, api_key)
    remote.service = server.service
    remote.signal = lambda: server.handle_exit(signal.SIGTERM, None)
    try:
        if wait:
            until(lambda: server.service.llm or not thread.is_alive())
        yield remote
    finally:
        remote.http.close()
        server.should_exit = True
        thread.join()


@contextmanager
def gated():
    """A closed gate, and the fields of a long request that stops at it in every step."""
    gate = Gate()
    GATES[str(id(gate))] = gate
    try:
        yield gate, {"max_tokens": 200, "ignore_eos": True, "extra_args": {"gate": str(id(gate))}}
    finally:
        gate.allow()


def joined(chunks, part):
    """Each choice's `part`, over all the chunks."""
    texts = {}
    for chunk in chunks:
        for choice in chunk.choices:
            texts[choice.index] = texts.get(choice.index, "") + (part(choice) or "")
    return [texts[index] for index in range(len(texts))]


def terse(server):
    """Fields under which a random model writes JSON with no needless white space, and calls a tool only if it must."""
    (brace, *blanks) = server.service.llm.prompts.encode("{ \t\r\n", False)
    return {"seed": 0, "logit_bias": {brace: 100} | dict.fromkeys(blanks, -100)}
