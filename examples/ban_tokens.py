"""A logits processor: unmask generate --logits-processors examples/ban_tokens.py:BanTokens ..."""

import torch

from unmask.logits_processors import LogitsProcessor


class BanTokens(LogitsProcessor):
    """Keeps the ids in `extra_args["banned"]` out of an answer."""

    def validate_params(self, params):
        if not all(0 <= token < self.context.vocab_size for token in (params.extra_args or {}).get("banned", [])):
            raise ValueError("banned must hold token ids")

    def start(self, request):
        return (request.params.extra_args or {}).get("banned")

    def process(self, banned, logits, positions):
        logits[:, banned] = -torch.inf
