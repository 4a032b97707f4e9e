"""Runs the terms of continuations' likelihoods as requests, and adds up their log-probabilities."""

from collections.abc import Sequence
from itertools import islice
from math import fsum

from unmask.decoders.likelihood import Likelihood, Term
from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.request import ParentRequest, Rounds
from unmask.errors import GenerationError

TERMS_PER_ROUND = 1024  # there can be millions in all


def score(likelihoods: Sequence[Likelihood], samples: int, inputs: InputProcessor) -> Rounds:
    """Rounds whose result is the value of each likelihood. Each term is a request that generates nothing."""

    def request_for(term: Term) -> ParentRequest:
        own, sequence = term.request, inputs.to_schedule(term)
        sequence.keys = term.page_keys
        return ParentRequest(own.id, Prompt(own.tokens), own.params, [(term, sequence)])

    to_come = ((number, term) for number, each in enumerate(likelihoods) for term in each.terms(samples))
    values: list[list[float]] = [[] for _ in likelihoods]
    while terms := list(islice(to_come, TERMS_PER_ROUND)):
        outputs = yield [request_for(term) for _, term in terms]
        for (number, term), output in zip(terms, outputs, strict=True):
            if error := output.outputs[0].error:
                raise GenerationError(error)
            scored = zip(term.to_score, filter(None, output.prompt_logprobs or ()), strict=True)
            values[number].append(term.weight * fsum(entries[token].logprob for token, entries in scored))
    return list(map(fsum, values))  # `fsum` gives the same sum in any order
