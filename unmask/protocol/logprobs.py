"""Log-probabilities in the shapes of OpenAI's two endpoints."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from unmask.engine.output.records import Logprob
from unmask.protocol.errors import Json

Entry = Mapping[int, Logprob]  # the token itself first, then the likeliest
UNLIKELY = -9999.0  # OpenAI's stand-in, since JSON has no infinity


def completion_logprobs(tokens: list[str], entries: Sequence[Entry | None], offset: int) -> Json:
    return {
        "tokens": tokens,
        "token_logprobs": [entry and _number(sampled(entry)) for entry in entries],
        "top_logprobs": [entry and _by_text(entry) for entry in entries],
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }


def chat_logprobs(entries: Sequence[Entry], top: int) -> Json:
    content = [
        _described(sampled(entry)) | {"top_logprobs": [_described(other) for other in _ranked(entry)[:top]]}
        for entry in entries
    ]
    return {"content": content}


def prompt_logprobs(entries: Sequence[Entry | None]) -> list[Json | None]:
    """Keyed by token id, as in vLLM."""
    return [
        {str(i): {"logprob": _number(p), "rank": p.rank, "decoded_token": p.decoded_token} for i, p in entry.items()}
        if entry
        else None
        for entry in entries
    ]


def sampled(entry: Entry) -> Logprob:
    return next(iter(entry.values()))


def _number(score: Logprob) -> float:
    return score.logprob if math.isfinite(score.logprob) else UNLIKELY


def _ranked(entry: Entry) -> list[Logprob]:
    return sorted(entry.values(), key=_number, reverse=True)


def _by_text(entry: Entry) -> dict[str, float]:
    """Of tokens that read the same, the likeliest is kept."""
    scores: dict[str, float] = {}
    for score in _ranked(entry):
        scores.setdefault(score.decoded_token or "", _number(score))
    return scores


def _described(score: Logprob) -> Json:
    text = score.decoded_token or ""
    whole = "\N{REPLACEMENT CHARACTER}" not in text
    return {"token": text, "logprob": _number(score), "bytes": list(text.encode()) if whole else None}
