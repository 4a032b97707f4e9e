"""`/v1/likelihoods`, which scores continuations as `LLM.score` does."""

from itertools import cycle

from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.request import Rounds
from unmask.engine.scoring import score
from unmask.errors import ParameterError
from unmask.protocol import limits
from unmask.protocol.fields import Fields
from unmask.protocol.logprobs import finite


def score_request(body: object, inputs: InputProcessor, model_name: str) -> Rounds:
    """Rounds whose result is the reply. The body is checked when they are first advanced."""
    fields = Fields.of_request(body, model_name)
    prompts, continuations = fields.texts_or_ids("prompt"), fields.texts_or_ids("continuation")
    samples = fields.number("samples", 1, limits.MAX_SAMPLES, default=128)
    params = fields.sampling_params({})
    limits.at_most("continuation", len(continuations), limits.MAX_ANSWERS, "continuations")
    if len(prompts) not in (1, len(continuations)):
        raise ParameterError("continuation", f"got {len(continuations)} continuations for {len(prompts)} prompts")

    likelihoods, tokens, most = [], 0, max(limits.MAX_SCORED_TOKENS, inputs.max_model_len)
    for prompt, continuation in zip(cycle(prompts), continuations):
        try:
            likelihoods.append(inputs.likelihood(prompt, continuation, params))
        except ParameterError as error:  # Python's argument is `continuations`.
            raise type(error)(error.param.replace("continuations", "continuation"), str(error)) from None
        tokens += likelihoods[-1].length
        limits.at_most("prompt", tokens, most, "tokens in its continuations and their prompts")
    scores = yield from score(likelihoods, samples, inputs)
    data = [{"index": index, "logprob": finite(value)} for index, value in enumerate(scores)]
    return {"object": "list", "model": model_name, "data": data}
