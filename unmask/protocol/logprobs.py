"""Log-probabilities in the shapes of OpenAI's two endpoints."""

import math
from collections.abc import Mapping, Sequence

from unmask.engine.output.records import Logprob
from unmask.models.tokenizer import Tokenizer
from unmask.protocol.errors import Json
from unmask.sampler.grammar.vocabulary import bytes_of

Entry = Mapping[int, Logprob]  # the token itself first, then the likeliest
UNLIKELY = -9999.0  # OpenAI's stand-in, since JSON has no infinity


def completion_logprobs(tokens: list[str], entries: Sequence[Entry | None], offsets: list[int]) -> Json:
    return {
        "tokens": tokens,
        "token_logprobs": [entry and _number(sampled(entry)) for entry in entries],
        "top_logprobs": [entry and _by_text(entry) for entry in entries],
        "text_offset": offsets,
    }


def chat_logprobs(entries: Sequence[Entry], top: int, tokenizer: Tokenizer) -> Json:
    def described(token: int, score: Logprob) -> Json:
        text = score.decoded_token or ""
        return {"token": text, "logprob": _number(score), "bytes": list(bytes_of(tokenizer, token, text))}

    content = [
        described(*next(iter(entry.items()))) | {"top_logprobs": [described(*other) for other in _ranked(entry)[:top]]}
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


def _ranked(entry: Entry) -> list[tuple[int, Logprob]]:
    return sorted(entry.items(), key=lambda item: _number(item[1]), reverse=True)


def _by_text(entry: Entry) -> dict[str, float]:
    """Of tokens that read the same, the likeliest is kept."""
    scores: dict[str, float] = {}
    for _, score in _ranked(entry):
        scores.setdefault(score.decoded_token or "", _number(score))
    return scores
