"""The server's options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from unmask.config.options import option, validate
from unmask.errors import ParameterError


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 is all of them, and needs an API key.")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", low=0, high=65535)
    served_model_name: str | None = option(None, "The model's name in requests; by default the value of --model.")
    max_queue: int = option(2048, "Answers that may wait beyond --max-num-seqs, before requests get 503.", low=0)
    request_timeout: float = option(600.0, "Seconds from a request's arrival to its last byte.", above=0, high=10**7)
    drain_timeout: float = option(120.0, "Seconds that accepted requests get after SIGTERM.", low=0, high=10**7)
    allowed_origins: Sequence[str] = option((), "The origins whose web pages may call the server; * is all of them.")
    log_requests: bool = option(False, "Log each request's id, route, status and time, and never its text.")
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")

    def __post_init__(self) -> None:
        validate(self)
        if not self.host.strip():  # the system would take it for 0.0.0.0
            raise ParameterError("host", "--host is blank; give an address, or leave it out for 127.0.0.1")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):  # no browser would send it
                message = f"--allowed-origins takes * or origins such as https://app.example:8443; got {origin!r}"
                raise ParameterError("allowed_origins", message)
