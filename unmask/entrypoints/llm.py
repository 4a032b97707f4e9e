"""The offline API: a batch of prompts in, their answers out."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self

from unmask.config.engine import EngineConfig
from unmask.config.foreign import CALL, without_foreign
from unmask.config.options import construct
from unmask.config.sampling import SamplingParams, settings_in
from unmask.decisions import DecisionRequest, decide
from unmask.decoders.prompt import Prompt
from unmask.engine.engine import Engine
from unmask.engine.inputs.infill import GappedText, infill_params
from unmask.engine.inputs.prompts import PromptInput
from unmask.engine.output.records import RequestOutput
from unmask.engine.request import OutputKind, ParentRequest
from unmask.engine.weights import Tag
from unmask.entrypoints.arguments import Params, PromptType, as_batch, one_each, plain_prompt, scoring_rounds
from unmask.entrypoints.progress import Progress
from unmask.entrypoints.rounds import run_all
from unmask.errors import ParameterError, for_each_prompt
from unmask.heap import GarbageLimit, full_collections_postponed
from unmask.models.loading.new_weights import WeightSource, collect
from unmask.models.tokenizer import Message

Conversations = Sequence[Message] | Iterable[Sequence[Message]]


class LLM:
    """Takes the fields of `EngineConfig` as keywords. Use it from one thread at a time.

    Every call checks all its requests before it starts any, and raises `ValueError` for the first bad one.
    """

    def __init__(self, model: str | os.PathLike[str] = "demo", **options: Any) -> None:
        self.engine = Engine(construct(EngineConfig, {"model": model, **options}))
        self.inputs = self.engine.input_processor
        self.prompts = self.inputs.prompts
        self._plain = partial(plain_prompt, self.prompts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the KV pages, and ends any other ranks. Later calls raise `EngineDeadError`."""
        self.engine.close()

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **foreign: Any,
    ) -> list[RequestOutput]:
        """Continues each prompt, given as text or token ids, with no chat template."""
        _refuse_unknown(foreign)
        return self._run(self._plain, as_batch(prompts, Integral), sampling_params, use_tqdm)

    def chat(
        self,
        conversations: Conversations | None = None,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        messages: Conversations | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **foreign: Any,
    ) -> list[RequestOutput]:
        """Answers each conversation through the chat template, and stops at the end of the turn.

        `messages` is vLLM's name for `conversations`.
        """
        _refuse_unknown(foreign)
        if (messages is None) == (conversations is None):
            raise ParameterError("messages", "give messages: a conversation, or a list of conversations")
        batch = as_batch(conversations if messages is None else messages, Mapping)
        prompts = self.prompts.with_template(chat_template)
        variables: dict[str, Any] = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
            **({"tools": tools} if tools else {}),
        }
        return self._run(lambda turns: prompts.chat(turns, **variables), batch, sampling_params, use_tqdm)

    def infill(
        self, texts: str | Sequence[str], sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Fills the gaps of each text: `<gap:N>` for N tokens, `<gap>` or the model's mask token for one.

        An answer's `text` is the whole text, and its `token_ids` and `fills` are the gaps'.
        """
        batch = as_batch(texts, Integral)
        each = [infill_params(params) for params in one_each(sampling_params, len(batch))]
        gapped = []

        def build(text: str) -> Prompt:
            mask_id = self.inputs.scheme.mask_id
            mask_token = self.prompts.tokenizer.backend.id_to_token(mask_id) if mask_id >= 0 else None
            gapped.append(GappedText.parse(text, mask_token))
            return gapped[-1].prompt(self.prompts, mask_id, text)

        outputs = self._run(build, batch, each, use_tqdm)
        for text, output, params in zip(gapped, outputs, each, strict=True):
            text.fill(output, self.prompts, params.skip_special_tokens)
        return outputs

    def score(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        continuations: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        samples: int = 128,
    ) -> list[float]:
        """The log-likelihood of each continuation after its prompt, in nats. One prompt may serve them all.

        It is exact for an autoregressive model. For a masked one it is a lower bound, estimated from `samples` ways of
        masking each block.
        """
        rounds = scoring_rounds(self.inputs, prompts, continuations, sampling_params, samples)
        with self._generating():
            (scores,) = run_all(self.engine, [rounds])
        return list(scores)

    def decide(self, state: Any, questions: Mapping[str, Mapping[str, Any]], **fields: Any) -> dict[str, Any]:
        """A probability for every allowed answer to each question about the state.

        `fields` are `instructions`, `images` (files, PIL images or data URLs), `thinking`, `seed` and `preset`.
        """
        return self.decide_many([{"state": state, "questions": questions, **fields}])[0]

    def decide_many(self, requests: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Several decisions in one batch."""
        work = [decide(self.inputs, DecisionRequest.parse(request, open_files=True)) for request in requests]
        with self._generating():
            return run_all(self.engine, work)

    def stream(
        self, prompts: PromptType | Iterable[PromptType], sampling_params: Params = None, report: OutputKind = "text"
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        """Yields a prompt's number and its output so far, as often as `report` says. Leaving early aborts the rest."""
        parents = self._prepare(self._plain, as_batch(prompts, Integral), sampling_params, report)
        return self._steps(parents, GarbageLimit())

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer, with the chat template in use."""
        return self._users_tokenizer

    @cached_property
    def _users_tokenizer(self) -> Any:
        """A copy, since a call with `truncation` or `padding` leaves them set in the tokenizer."""
        return deepcopy(self.prompts.tokenizer.pretrained)

    def get_default_sampling_params(self) -> SamplingParams:
        """The sampling settings that a request gets by default. Diffusion's stay unset, since they follow `commit`."""
        resolved = self.inputs.resolve(None)
        names = settings_in("draw", "penalty") - self.inputs.scheme.lacking(resolved).keys()
        return SamplingParams(**{name: getattr(resolved, name) for name in names})

    def reset_prefix_cache(self) -> None:
        self.engine.reset_prefix_cache()

    def update_weights(self, source: WeightSource, weight_version: str | None = None) -> str:
        """Replaces all or some of the weights, from a folder or from (name, tensor) pairs under the checkpoint's names.

        Returns the version that outputs carry from now on. If it refuses a tensor, it has changed nothing.
        """
        return self.engine.weights.update(collect(source), weight_version)

    def sleep(self, level: int = 1) -> None:
        """Frees the KV pages and the weights. Level 1 keeps the weights in host memory, and level 2 forgets them."""
        self.engine.weights.sleep(level)

    def wake_up(self, tags: Sequence[Tag] | None = None) -> None:
        """Allocates "weights", "kv_cache" or by default both again. After level 2, `update_weights` must follow."""
        self.engine.weights.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.engine.weights.is_sleeping

    def _prepare(
        self, build: Callable[[Any], PromptInput], inputs: Any, params: Params, report: OutputKind
    ) -> list[ParentRequest]:
        pairs = list(zip(inputs, one_each(params, len(inputs)), strict=True))
        return for_each_prompt(lambda pair: self.inputs.prepare(build(pair[0]), pair[1], report=report), pairs)

    def _run(
        self, build: Callable[[Any], PromptInput], inputs: Any, params: Params, progress: bool
    ) -> list[RequestOutput]:
        outputs = {}
        parents = self._prepare(build, inputs, params, "final")
        with Progress(len(parents), progress) as bar:
            for number, output in self._steps(parents):
                outputs[number] = output
                bar.add(output)
        return [outputs[number] for number in range(len(parents))]

    def _generating(self) -> AbstractContextManager[None]:
        """The context in which every call runs its requests."""
        if self.engine.has_work:
            raise RuntimeError("this LLM is still streaming an earlier call; finish or close that first")
        return full_collections_postponed()

    def _steps(
        self, parents: list[ParentRequest], garbage: GarbageLimit | None = None
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        numbers = {parent.id: number for number, parent in enumerate(parents)}
        with self._generating():
            try:
                for parent in parents:
                    self.engine.add(parent, caller=self)
                while self.engine.has_work:
                    for output in self.engine.step():
                        yield numbers[output.request_id], output
                    if garbage:
                        garbage.check()
            finally:  # After an error, Ctrl-C or a stream that is left early, nothing stays in the engine.
                for request_id in numbers:
                    self.engine.abort(request_id)


def _refuse_unknown(foreign: Mapping[str, Any]) -> None:
    """Lets through only vLLM's keywords with values that ask for nothing."""
    for name in without_foreign(foreign, CALL):
        raise TypeError(f"got an unexpected keyword argument {name!r}")
