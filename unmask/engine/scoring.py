"""Log-probabilities of given tokens: those of a prompt, and those of a continuation's likelihood."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from math import fsum

import numpy as np
from torch import Tensor

from unmask.decoders.likelihood import Likelihood, Term
from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.request import ChildRequest, ParentRequest, Rounds
from unmask.engine.worker.head import Head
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
            scored = zip(term.targets, filter(None, output.prompt_logprobs or ()), strict=True)
            values[number].append(term.weight * fsum(entries[token].logprob for token, entries in scored))
    return list(map(fsum, values))  # `fsum` gives the same sum in any order


def score_given_tokens(asking: list[tuple[ChildRequest, int, int]], hidden: Tensor, head: Head) -> list[ChildRequest]:
    """Scores the `tokens_to_score` that a forward has predicted, and returns the answers that wanted nothing else.

    Each answer comes with the offset of its positions in `hidden`, and the position at which its rows end.
    """
    by_top = defaultdict(list)
    for child, offset, end in asking:
        count = bisect_left(child.rows_to_score, end)
        by_top[child.decoder.request.params.prompt_logprobs or 0].append((child, offset, count))
    for top, group in by_top.items():
        rows = [offset + row for child, offset, count in group for row in child.rows_to_score[:count]]
        tokens = [token for child, _, count in group for token in child.tokens_to_score[:count]]
        scores = iter(head.score(hidden, np.array(rows), tokens, top) if rows else ())
        for child, _, count in group:
            child.add_given_scores(list(islice(scores, count)))
    return [child for child, _, _ in asking if child.finish_reason]
