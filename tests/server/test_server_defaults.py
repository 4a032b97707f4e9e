"""What the server's own flags do for its clients: CORS, and decoding defaults."""

import pytest

from tests.server.support import HELLO, MODEL, serving
from unmask import SamplingParams

PAGE = "https://app.example"
DEFAULTS = {"commit": "threshold", "threshold": 0.01, "temperature": 0, "max_tokens": 12}
ASKING = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-stainless-os"}


@pytest.fixture(scope="module")
def own():
    with serving(api_key="key", allowed_origins=[PAGE], engine={"override_generation_config": DEFAULTS}) as remote:
        yield remote


def test_only_an_allowed_origins_pages_may_call(own, server):
    def preflight(remote, origin):
        return remote.http.options("/v1/chat/completions", headers=ASKING | {"origin": origin})

    allowed = preflight(own, PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    for refused in (preflight(own, "https://other.example"), preflight(server, PAGE)):
        assert "access-control-allow-origin" not in refused.headers
    for key, status in (("key", 200), ("wrong", 401)):
        headers = {"origin": PAGE, "authorization": f"Bearer {key}"}
        reply = own.http.post("/v1/chat/completions", json={"model": MODEL, "messages": HELLO}, headers=headers)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)


def test_a_client_gets_the_servers_defaults_unless_it_sends_its_own(own, offline):
    texts = []
    for sent, whole in (
        ({}, DEFAULTS),
        ({"commit": "static"}, {"commit": "static", "temperature": 0, "max_tokens": 12}),
    ):
        texts.append(own.chat(**sent).choices[0].message.content)
        assert texts[-1] == offline.chat(HELLO, SamplingParams(**whole))[0].outputs[0].text
        assert (
            own.complete(**sent).choices[0].text
            == offline.generate("hello", SamplingParams(**whole))[0].outputs[0].text
        )
    assert texts[0] != texts[1]
