"""The server's options, and who may use it: its API key, and which requests a server without one refuses."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address

from unmask.config.options import option, validate
from unmask.errors import ParameterError

KEY_VARIABLES = ("UNMASK_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 is all of them, and needs an API key.")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", low=0, high=65535)
    served_model_name: str | None = option(None, "The model's name in requests; by default the value of --model.")
    max_queue: int = option(2048, "Answers that may wait beyond --max-num-seqs, before requests get 503.", low=0)
    request_timeout: float = option(600.0, "Seconds from a request's arrival to its last byte.", above=0, high=10**7)
    drain_timeout: float = option(120.0, "Seconds that accepted requests get after SIGTERM.", low=0, high=10**7)
    allowed_origins: Sequence[str] = option((), "The origins whose web pages may call the server; * is all of them.")
    log_requests: bool = option(False, "Log each request's id, route, status, time and tokens, and never its text.")
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")
    enable_admin_routes: bool = option(False, "Offer the routes for new weights, sleep and the cache; needs a key.")
    weights_dir: str | None = option(None, "The folder that holds all that /update_weights_from_disk may load.")

    def __post_init__(self) -> None:
        validate(self)
        if not self.host.strip():  # the system would take it for 0.0.0.0
            raise ParameterError("host", "--host is blank; give an address, or leave it out for 127.0.0.1")
        if self.weights_dir is not None and not self.enable_admin_routes:
            raise ParameterError("weights_dir", "--weights-dir needs --enable-admin-routes")
        if self.weights_dir is not None and not os.path.isdir(os.path.expanduser(self.weights_dir)):
            raise ParameterError("weights_dir", f"--weights-dir {self.weights_dir!r} is not a folder")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):  # no browser would send it
                message = f"--allowed-origins takes * or origins such as https://app.example:8443; got {origin!r}"
                raise ParameterError("allowed_origins", message)


def choose_api_key(flag: str | None, no_api_key: bool, host: str) -> str | None:
    """The key from --api-key, or else from the first variable that is set. None if the server may run without one."""
    sources = {"--api-key": flag} | {name: os.environ.get(name) for name in KEY_VARIABLES}
    for source, key in sources.items():
        if key is None:
            continue
        if not key.strip():
            raise ParameterError("api_key", f"the API key is blank; give {source} a value, or remove it")
        if no_api_key:
            raise ParameterError("api_key", f"{source} gives a key, but --no-api-key asks for none; remove one of them")
        return key.strip()
    if not (no_api_key or is_loopback(host)):
        raise ParameterError(
            "api_key",
            f"--host {host} lets other machines in, so it needs an API key; set UNMASK_API_KEY, "
            "or give --no-api-key to serve everyone who can reach the port",
        )
    return None


def is_loopback(host: str) -> bool:
    """Whether the host is this machine. No name is looked up, since its owner could point it anywhere."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def why_foreign(origin: str | None, host: str | None, config: ServerConfig) -> str | None:
    """Why a server with no key refuses a request with these `Origin` and `Host` headers, if it does.

    A browser lets any web page send a POST to this machine, and names that page in `Origin`. A page can also point its
    own name at 127.0.0.1 and then read the replies, which shows in `Host`.
    """
    if "*" in config.allowed_origins:
        return None
    if origin is not None and origin not in config.allowed_origins:
        return f"the origin {origin[:200]!r} may not call this server; add it to --allowed-origins, or set an API key"
    if host is not None and is_loopback(config.host):
        name = _host_name(host)
        allowed = {"0.0.0.0", *map(_host_name, config.allowed_origins)}  # as a destination, 0.0.0.0 is this machine
        if not (is_loopback(name) or name in allowed):
            return (
                f"this server does not answer to the host {host[:200]!r}; call it as localhost, set an API key, "
                "or add an origin with that host to --allowed-origins"
            )
    return None


def _host_name(address: str) -> str:
    """An origin or a `Host` header, without its scheme, its port and the brackets of an IPv6 address."""
    return re.sub(r"^[a-z][a-z0-9+.-]*://|:[0-9]*$", "", address.lower()).strip("[]")
