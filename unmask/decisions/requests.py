"""Builds a decision's engine requests, the reads and the thoughts, in the way that the model at hand needs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from unmask.config.sampling import SamplingParams
from unmask.decisions.form import GAP, SYSTEM, Form, forms_for, question_ranges, user_text
from unmask.decisions.schema import DecisionRequest
from unmask.decoders.canvas import CanvasDiffusion
from unmask.decoders.prompt import Prompt, Template
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.records import CompletionOutput
from unmask.engine.output.thoughts import thought_tags
from unmask.engine.request import ParentRequest
from unmask.errors import ContextLengthError, ParameterError
from unmask.models.tokenizer import Message, Tokenizer
from unmask.scheduler.layout import Span

CANVAS = 128  # the most tokens in DiffusionGemma's canvas for a decision
CANVAS_STEP = 16  # a read's canvas is padded to a multiple of this
THOUGHT_TOKENS = 512
THOUGHT_STEPS = 8
MAX_RANGED_PROMPT = 8192  # tokens; in a longer prompt, the questions get no spans
GROUP_SEED_STRIDE = 104729  # added to the seed for each further group
PRESET = "super-decider"


class RequestBuilder:
    """Makes the requests of one decision. `forms` has the answer form of each group of questions."""

    def __init__(self, inputs: InputProcessor, request: DecisionRequest) -> None:
        self._inputs = inputs
        self._request = request
        self._tokenizer = inputs.prompts.tokenizer
        self._on_canvas = isinstance(inputs.scheme, CanvasDiffusion)
        self._has_template = bool(self._tokenizer.pretrained.chat_template)
        self._turn_end = sorted(self._tokenizer.turn_end_ids) if self._has_template else []
        tags = thought_tags(self._tokenizer, "") if self._has_template else None
        if inputs.scheme.thinks_in_blocks:  # it thinks in blocks, which a read cannot hold
            tags = None
        self.can_think = tags is not None
        self._closer = tags.closer if tags else ""
        self._closer_id = self._tokenizer.id_of(self._closer)  # None if it takes several tokens
        self._opening = self._encode(f"{tags.opener}{tags.label}\n") if tags else []
        self._closing = self._encode(tags.closer + ("" if self._on_canvas else "\n\n")) if tags else []
        named = self._on_canvas and any(PRESET in name for name in inputs.folder.own_names)
        self.preset = named if request.settings.preset is None else request.settings.preset == PRESET
        if request.images and inputs.model.vision is None:
            raise ParameterError("images", "images cannot be honoured: this model takes only text")
        self._room = CANVAS - len(self._opening + self._closing + self._turn_end) if self._on_canvas else None
        self.forms = forms_for(request.questions, self._tokenizer, self._room)

    def thought(self, group: int) -> ParentRequest:
        """The request that thinks about a group's questions, up to the thought's closing tag."""
        prompt, form, scheme = self._prompt(group, thinking=True), self.forms[group], self._inputs.scheme
        ids = prompt.token_ids + self._opening_tags(prompt)
        longest = self._inputs.max_request_len
        room = longest - len(ids) - len(form.token_ids + self._closing) - CANVAS_STEP
        if room < 1:
            message = f"A request can take {longest} tokens, and the state and questions leave none for a thought"
            raise ContextLengthError("thinking", message)
        settings: dict[str, Any] = {"max_tokens": min(THOUGHT_TOKENS, room)}
        settings |= {"stop": [self._closer]} if self._closer_id is None else {"stop_token_ids": [self._closer_id]}
        if isinstance(scheme, CanvasDiffusion):
            settings |= {"block_size": min(CANVAS, scheme.width), "steps": THOUGHT_STEPS}
        return self._prepare(replace(prompt, token_ids=ids, thought=None), group, **settings)

    def tokens_of(self, thought: CompletionOutput) -> list[int]:
        """A thought's tokens, without its closing tag or other stop token."""
        if thought.stop_reason != self._closer:
            return thought.token_ids[:-1] if thought.finish_reason == "stop" else thought.token_ids
        return self._encode(self._tokenizer.markers.escape(thought.text))

    def read(self, group: int, thought: Sequence[int] | None = None) -> ParentRequest:
        """The request that reads a group's slots, after its thought if it has one."""
        prompt, form = self._prompt(group, thinking=thought is not None), self.forms[group]
        ranges = self._ranges(prompt, form)
        lead: list[int] = []  # what the template has ahead of the form
        if thought is not None and not (self._on_canvas and prompt.images):
            ids = [*prompt.token_ids, *self._opening_tags(prompt), *thought, *self._closing]
            prompt = replace(prompt, token_ids=ids)
        elif self._needs_thought_tags(prompt):
            kept = (thought or [])[: (self._room or 0) - len(form.token_ids)]
            lead = [*self._opening_tags(prompt), *kept, *self._closing]
        ids = lead + form.token_ids + self._turn_end
        ids += [0] * (-len(ids) % CANVAS_STEP if self._on_canvas else 0)
        template = Template(ids, [len(lead) + slot for slot in form.slots], form.labels, ranges)
        return self._prepare(replace(prompt, template=template, thought=None), group, ignore_eos=True)

    def _prepare(self, prompt: Prompt, group: int, **settings: Any) -> ParentRequest:
        given = self._request.settings
        seed = (given.seed + GROUP_SEED_STRIDE * group) % 2**64
        params = SamplingParams(seed=seed, cache_salt=given.cache_salt, **settings)
        return self._inputs.prepare(prompt, params, use_defaults=False)

    def _prompt(self, group: int, thinking: bool) -> Prompt:
        prompts, images = self._inputs.prompts, self._request.images
        text = user_text(self._request, self.forms[group])
        messages: list[Message] = []
        if self._has_template and _shows_system(self._tokenizer):
            messages.append({"role": "system", "content": SYSTEM})
        else:
            text = SYSTEM + GAP + text
        messages.append({"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text})
        try:
            if not self._has_template:
                return prompts.escaped(self._tokenizer.markers.escape(text + GAP))
            return prompts.chat(messages, enable_thinking=thinking)
        except ParameterError as error:  # name a field that the caller sent, which `messages` is not
            param = "images" if images and error.param == "messages" else "state"
            raise type(error)(param, str(error)) from None

    def _needs_thought_tags(self, prompt: Prompt) -> bool:
        """Whether the form needs an empty thought before it: to close an open one, or because a canvas expects one."""
        if not self.can_think or not prompt.thought:
            return False
        closed = (prompt.escaped_text or "").rstrip().endswith(prompt.thought.closer)
        return prompt.thought.opened or (self._on_canvas and not closed)

    def _opening_tags(self, prompt: Prompt) -> list[int]:
        return [] if prompt.thought and prompt.thought.opened else self._opening

    def _ranges(self, prompt: Prompt, form: Form) -> tuple[Span, ...]:
        """Under the preset, the span of each question in the prompt. The tokens of a span all see each other."""
        if not self.preset or prompt.images or len(prompt.token_ids) > MAX_RANGED_PROMPT:
            return ()
        text, window = prompt.escaped_text or "", self._inputs.model.sliding_window
        tokens = self._tokenizer.located(text, add_special_tokens=not self._has_template)
        spans: list[Span] = []
        for first, last in question_ranges(text, form, self._tokenizer.markers):
            inside = [i for i, (_, place) in enumerate(tokens) if place.start < last and place.stop > first]
            start, end = max(inside[0], spans[-1].end if spans else 0), inside[-1] + 1
            spans.append(Span(start, end, max_anchor=start + window - 1 if window else end))
        return tuple(spans)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, escaped=True, continues=True)


@lru_cache(maxsize=4)
def _shows_system(tokenizer: Tokenizer) -> bool:
    """Whether the chat template shows a system message. Some refuse one, and some leave it out."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "?"}]
    try:
        return SYSTEM in tokenizer.render(messages)
    except ParameterError:
        return False
