"""OpenAI's request and response bodies, with no web framework: the server and batch files share them."""

from unmask.protocol.call import Call
from unmask.protocol.errors import error_body, error_response
from unmask.protocol.parse import parse_request

__all__ = ["Call", "error_body", "error_response", "parse_request"]
