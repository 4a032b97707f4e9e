"""The model `unmask` for lm-eval. Importing this registers it, and `python -m unmask.lm_eval` is lm-eval's command."""

import json
import os
from collections.abc import Sequence
from itertools import groupby, islice
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from unmask.config.sampling import SCORING_SETTINGS, SamplingParams
from unmask.entrypoints.llm import LLM
from unmask.errors import GenerationError, ParameterError
from unmask.models.loading.folder import ModelFolder
from unmask.models.registry import tokenizer_of
from unmask.protocol.errors import Json
from unmask.protocol.limits import MAX_SCORED_TOKENS

Tokens = list[int]
Pair = tuple[Tokens, Tokens]  # a prompt and its continuation
PROMPTS_PER_CALL = 32  # to a server
HARNESS_DEVICE = "cuda:0"  # what lm-eval passes when there is no --device


class InProcess:
    """Runs the requests on an engine of its own."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._llm = LLM(model, **options)
        self.tokenizer = self._llm.prompts.tokenizer
        self.context = self._llm.inputs.max_request_len

    def score(self, pairs: Sequence[Pair], settings: Json, samples: int) -> list[float]:
        prompts, continuations = zip(*pairs, strict=True)
        return self._llm.score(prompts, continuations, SamplingParams(**settings), samples=samples)

    def generate(self, requests: Sequence[tuple[Tokens, Json]]) -> list[tuple[str, Tokens]]:
        prompts, params = [prompt for prompt, _ in requests], [SamplingParams(**settings) for _, settings in requests]
        answers = [output.outputs[0] for output in self._llm.generate(prompts, params)]
        for answer in answers:
            if answer.error:
                raise GenerationError(answer.error)
        return [(answer.text, answer.token_ids) for answer in answers]


class OverHttp:
    """Sends the requests to `unmask serve`. Only the model's tokenizer is loaded here."""

    def __init__(self, model: str, base_url: str) -> None:
        self._url = base_url.rstrip("/").removesuffix("/v1")
        tokenizer, probe = tokenizer_of(ModelFolder.find(model)), "Is this the server's tokenizer?"
        served = self._post("/tokenize", {"prompt": probe})
        if tokenizer is None or tokenizer.encode(probe) != served["tokens"]:
            raise ParameterError("pretrained", f"the server's model does not have the tokenizer of {model!r}")
        self.tokenizer = tokenizer
        self.context: int = served["max_model_len"]

    def score(self, pairs: Sequence[Pair], settings: Json, samples: int) -> list[float]:
        scores, size = [], max(1, min(PROMPTS_PER_CALL, MAX_SCORED_TOKENS // self.context))
        for start in range(0, len(pairs), size):
            prompts, continuations = zip(*pairs[start : start + size], strict=True)
            body = {"prompt": prompts, "continuation": continuations, "samples": samples, **settings}
            scores += [each["logprob"] for each in self._post("/v1/likelihoods", body)["data"]]
        return scores

    def generate(self, requests: Sequence[tuple[Tokens, Json]]) -> list[tuple[str, Tokens]]:
        answers = []
        for settings, alike in groupby(requests, lambda request: request[1]):
            while prompts := [prompt for prompt, _ in islice(alike, PROMPTS_PER_CALL)]:
                reply = self._post("/v1/completions", {"prompt": prompts, "return_token_ids": True, **settings})
                answers += [(choice["text"], choice["token_ids"]) for choice in reply["choices"]]
        return answers

    def _post(self, path: str, body: Json) -> Any:
        request = Request(self._url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if key := os.environ.get("UNMASK_API_KEY"):  # not an argument, since lm-eval saves those with its results
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise GenerationError(f"{path} answered {error.code}: {error.read().decode(errors='replace')}") from None


@register_model("unmask")
class UnmaskLM(TemplateLM):
    """Takes the settings that a score depends on, and either a server's `base_url` or the fields of `EngineConfig`."""

    def __init__(
        self,
        pretrained: str,
        base_url: str | None = None,
        samples: int = 128,
        device: str = HARNESS_DEVICE,
        batch_size: object = None,  # lm-eval always passes these two, and the engine makes its own batches
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._name, self._samples = pretrained, samples
        self._scoring = {name: options.pop(name) for name in SCORING_SETTINGS if name in options}
        # With a request's seed, a task that samples a prompt several times would get one answer again and again.
        self._decoding = {name: value for name, value in self._scoring.items() if name != "seed"}
        self._model: InProcess | OverHttp
        if base_url is None:
            device = "auto" if device == HARNESS_DEVICE else device
            self._model = InProcess(pretrained, options | {"device": device, "seed": self._scoring.get("seed", 0)})
        elif options:
            raise ParameterError("base_url", f"with base_url, {', '.join(options)} must be given to the server")
        else:
            self._model = OverHttp(pretrained, base_url)
        self._tokenizer = self._model.tokenizer
        self.tokenizer = self._tokenizer.pretrained  # where lm-eval looks for the chat template
        self._opening, self._closing = self._tokenizer.wrapping

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty prompt."""
        start = self._opening[0] if self._opening else self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        is_open = not add_generation_prompt
        return self._tokenizer.render(chat_history, add_generation_prompt, continue_final_message=is_open)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> Tokens:
        """A text's tokens. lm-eval cuts them in two, so the special tokens around a prompt are left to `_prompt`."""
        return self._tokenizer.encode(string, add_special_tokens=False)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, Tokens, Tokens]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        """Each continuation's score, and whether greedy decoding writes it."""
        pairs = [(self._prompt(context, len(tokens)), tokens) for _, context, tokens in requests]
        # The choices of a question that are equally long share one greedy answer. Equal lengths can share a call.
        distinct = sorted({(len(tokens), tuple(prompt)) for prompt, tokens in pairs if tokens})
        greedy = self._decoding | {"temperature": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}
        answers = self._model.generate([([*prompt], greedy | {"max_tokens": length}) for length, prompt in distinct])
        written = {key: tokens for key, (_, tokens) in zip(distinct, answers, strict=True)}
        is_greedy = [written.get((len(tokens), tuple(prompt)), []) == tokens for prompt, tokens in pairs]
        return list(zip(self._score(pairs), is_greedy, strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each text's score, as a sum over windows that fill the context."""
        width = self._model.context - len(self._opening) - len(self._closing) - 1
        texts = [self.tok_encode(request.args[0]) for request in requests]
        windows = [list(get_rolling_token_windows(text, self.prefix_token_id, width, context_len=1)) for text in texts]
        pairs = (make_disjoint_window(window) for own in windows for window in own)
        scores = iter(self._score([(self._prompt(context, len(tokens)), tokens) for context, tokens in pairs]))
        return [sum(islice(scores, len(own))) for own in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prepared = []
        for text, given in (request.args for request in requests):
            settings = self._decoding | normalize_gen_kwargs(given)
            del settings["do_sample"]  # the temperature says the same
            settings.setdefault("temperature", 0.0)
            settings.setdefault("stop_token_ids", sorted(self._tokenizer.turn_end_ids))
            settings["stop"] = [stop for stop in settings.pop("until") if stop]
            settings["max_tokens"] = settings.pop("max_gen_toks")
            prepared.append((self._prompt(self.tok_encode(text), settings["max_tokens"]), settings))
        return [text for text, _ in self._model.generate(prepared)]

    def _score(self, pairs: list[Pair]) -> list[float]:
        """Scores the pairs. An empty continuation is certain."""
        scored = [pair for pair in pairs if pair[1]]
        scores = iter(self._model.score(scored, self._scoring, self._samples) if scored else ())
        return [next(scores) if continuation else 0.0 for _, continuation in pairs]

    def _prompt(self, context: Tokens, following: int) -> Tokens:
        """Puts the tokenizer's special tokens around a context, whose start is cut to leave room for what follows."""
        opening, context = self._opening, context or [self.prefix_token_id]
        if context[: len(opening)] == opening:  # as after a chat template
            context = context[len(opening) :]
        room = self._model.context - len(opening) - len(self._closing) - following
        if room < 1:
            message = f"{following} tokens to score or generate leave no room for a prompt in {self._model.context}"
            raise ParameterError("max_gen_toks", message)
        return opening + context[-room:] + self._closing


if __name__ == "__main__":
    cli_evaluate()
