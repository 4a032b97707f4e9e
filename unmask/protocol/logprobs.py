"""Log-probabilities in the shapes of OpenAI's two endpoints, and where each token starts in a completion's text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from unmask.decoders.prompt import Prompt
from unmask.engine.output.detokenizer import REPLACEMENT, Detokenizer
from unmask.engine.output.records import Logprob, Trajectory
from unmask.models.tokenizer import Tokenizer
from unmask.protocol.errors import Json
from unmask.sampler.grammar.vocabulary import bytes_of

Entry = Mapping[int, Logprob]  # the token itself first, then the likeliest
UNLIKELY = -9999.0  # OpenAI's stand-in, since JSON has no infinity


def completion_logprobs(tokens: list[str], entries: Sequence[Entry | None], offsets: list[int]) -> Json:
    return {
        "tokens": tokens,
        "token_logprobs": [entry and finite(sampled(entry).logprob) for entry in entries],
        "top_logprobs": [entry and _by_text(entry) for entry in entries],
        "text_offset": offsets,
    }


def chat_logprobs(entries: Sequence[Entry], top: int, tokenizer: Tokenizer) -> Json:
    def described(token: int, score: Logprob) -> Json:
        text = score.decoded_token or ""
        return {"token": text, "logprob": finite(score.logprob), "bytes": list(bytes_of(tokenizer, token, text))}

    content = [
        described(*next(iter(entry.items()))) | {"top_logprobs": [described(*other) for other in _ranked(entry)[:top]]}
        for entry in entries
    ]
    return {"content": content}


def prompt_logprobs(entries: Sequence[Entry | None]) -> list[Json | None]:
    """For each token of the prompt, its scores keyed by token id, as in vLLM."""

    def described(score: Logprob) -> Json:
        return {"logprob": finite(score.logprob), "rank": score.rank, "decoded_token": score.decoded_token}

    return [{str(token): described(entry[token]) for token in entry} if entry else None for entry in entries]


def sampled(entry: Entry) -> Logprob:
    return next(iter(entry.values()))


def trajectory_lists(trajectory: Trajectory) -> Json:
    return {
        "positions": trajectory.positions,
        "token_ids": trajectory.token_ids,
        "steps": trajectory.steps,
        "logprobs": list(map(finite, trajectory.logprobs)),
    }


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else UNLIKELY


def _ranked(entry: Entry) -> list[tuple[int, Logprob]]:
    return sorted(entry.items(), key=lambda item: finite(item[1].logprob), reverse=True)


def _by_text(entry: Entry) -> dict[str, float]:
    """Scores keyed by the token's text. Of tokens with the same text, the likeliest is kept."""
    scores: dict[str, float] = {}
    for _, score in _ranked(entry):
        scores.setdefault(score.decoded_token or "", finite(score.logprob))
    return scores


class TextOffsets:
    """Finds where each token starts in an answer's text, as the tokens arrive.

    The tokens of one character share its offset. A token that the text hides has no width.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self.length = 0  # of the text before the waiting tokens
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens)
        self._waiting = b""  # the bytes of the tokens whose text is not certain yet
        self._last = 0

    def add(self, ids: Iterable[int]) -> list[int]:
        return list(map(self._add_one, ids))

    def _add_one(self, token: int) -> int:
        piece = self._tokenizer.piece(token, self._skip)
        own = bytes_of(self._tokenizer, token, piece)
        # The start of a character decodes to one U+FFFD, so the token's first byte lies in the last character.
        offset = self.length + len((self._waiting + own[:1]).decode(errors="replace")) - 1
        self.length += len(self._detokenizer.add([token]))
        self._waiting = self._waiting + own if self._detokenizer.waiting else b""
        if not (self._waiting or REPLACEMENT in piece):
            offset = self.length - len(piece)
        self._last = max(self._last, offset)
        return self._last


def echoed(prompt: Prompt, tokenizer: Tokenizer) -> str:
    return prompt.text or tokenizer.decode(prompt.token_ids, False)


def prompt_offsets(prompt: Prompt, tokenizer: Tokenizer) -> list[int]:
    """Where each token starts in the `echoed` text, which lacks the tokens that the tokenizer adds."""
    if prompt.text:
        spans = [(0, 0), *tokenizer.backend.encode(prompt.text).offsets]
        # Some tokenizers leave a token's leading space out of its span, and those that they add have none.
        starts = (min(start, end_before) if end else end_before for (_, end_before), (start, end) in pairwise(spans))
        return list(accumulate(starts, max))
    offsets = TextOffsets(tokenizer, False)
    offsets.length = len(echoed(prompt, tokenizer)) - len(tokenizer.continuation(prompt.token_ids, False))
    return offsets.add(prompt.token_ids)
