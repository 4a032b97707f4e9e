"""Turns users' text, token ids and chat messages into checked prompts. Safe to call from any thread."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from unmask.decoders.prompt import Image, Prompt
from unmask.engine.inputs.images import MAX_IMAGES, read_image
from unmask.engine.inputs.messages import escaped_message, for_template, with_last_calls_apart
from unmask.engine.output.thoughts import KNOWN_TAGS, thought_tags
from unmask.errors import ContextLengthError, ParameterError
from unmask.models.base import Model, Vision
from unmask.models.markers import CALL_TAGS, unescape
from unmask.models.tokenizer import Message, Tokenizer

MAX_CHARACTERS_PER_TOKEN = 64  # on average over a prompt: lets a huge text be refused without tokenizing it

PromptInput = str | Sequence[int] | Prompt


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer | None, model: Model) -> None:
        self._tokenizer = tokenizer
        self._model = model
        self.context = model.context

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ParameterError("prompt", "this model has no tokenizer, so it takes and returns token ids only")
        return self._tokenizer

    @property
    def template(self) -> str:
        return str(self.tokenizer.pretrained.chat_template)

    @cached_property
    def call_tags(self) -> tuple[str, ...]:
        """The tags of a call in the chat template, beginning with the one that opens it."""
        return next((tags for tags in CALL_TAGS if tags[0] in self.template), ())

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the chat template's text depends on `tools`."""
        tokenizer, turn = self.tokenizer, [{"role": "user", "content": "?"}]
        function = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}}
        try:
            return tokenizer.render(turn, tools=[{"type": "function", "function": function}]) != tokenizer.render(turn)
        except ParameterError:  # the request's own rendering will say why, if it fails too
            return True

    def plain(self, prompt: PromptInput) -> Prompt:
        """Text or token ids as they are, with no chat template."""
        if isinstance(prompt, Prompt):
            return prompt
        if isinstance(prompt, str):
            return Prompt(self.checked(self.encode(prompt, add_special_tokens=True) if prompt else []), prompt)
        if not isinstance(prompt, list | tuple | range | np.ndarray):
            raise ParameterError("prompt", f"a prompt is a string or a list of token ids; got {reprlib.repr(prompt)}")
        return Prompt(self.checked(prompt))

    def escaped(self, text: str) -> Prompt:
        """A plain prompt in which `Tokenizer.markers` has escaped the parts that are to stay text."""
        ids = self.encode(text, add_special_tokens=True, escaped=True) if text else []
        return Prompt(self.checked(ids), unescape(text), escaped_text=text)

    def with_template(self, chat_template: str | None) -> "PromptBuilder":
        """A builder whose conversations go through this Jinja text, in place of the model's template."""
        if chat_template is None:
            return self
        return PromptBuilder(self.tokenizer.with_template(chat_template), self._model)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **template_variables: Any,
    ) -> Prompt:
        """A conversation through the chat template, by default up to where the assistant speaks.

        `continue_final_message` leaves the last message open instead, and needs `add_generation_prompt=False`.

        Only the template writes special tokens: a message, tool or variable that spells one stays text.

        A content part of type "image" may name a file to open; one of type "image_url" is only ever a data URL.
        """
        template_variables |= _ending(add_generation_prompt, continue_final_message)
        if chat_template is not None:
            return self.with_template(chat_template).chat(messages, **template_variables)
        if not isinstance(messages, list | tuple) or not messages:
            raise ParameterError("messages", "a conversation is a list of at least one message")
        tokenizer, vision = self.tokenizer, self._model.vision
        if template_variables.get("tools") and not self.shows_tools:
            raise ParameterError("tools", "tools cannot be honoured: this model's chat template ignores them")
        parts: list[Mapping[str, Any]] = []
        shown = [for_template(message, parts if vision else None) for message in messages]
        if len(parts) > MAX_IMAGES:
            raise ParameterError("messages", f"the conversation has {len(parts)} images, and the limit is {MAX_IMAGES}")
        text = self._render(shown, template_variables)
        ids = self.encode(text, add_special_tokens=False, escaped=True)
        ids, images = self._with_images(ids, parts, vision) if vision and parts else (ids, ())
        call_tags = self.call_tags if template_variables.get("tools") else ()

        def with_thinking(on: bool) -> Prompt:
            variables: dict[str, Any] = template_variables | {"enable_thinking": on}
            return self.chat(messages, **variables)

        return Prompt(
            self.checked(ids),
            unescape(text),
            tokenizer.turn_end_ids,
            is_chat=True,
            images=images,
            thought=thought_tags(tokenizer, text, call_tags),
            thinking=bool(template_variables["enable_thinking"]) if "enable_thinking" in template_variables else None,
            call_tags=call_tags,
            escaped_text=text,
            with_thinking=with_thinking if "enable_thinking" in self.template else None,
        )

    def encode(
        self, text: str, add_special_tokens: bool, *, escaped: bool = False, continues: bool = False
    ) -> list[int]:
        """Tokenizes a text. One that cannot fit the context is refused first, since that would be slow."""
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.context:
            raise self.too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, add_special_tokens, escaped=escaped, continues=continues)

    def checked(self, ids: Any, room: int = 1) -> list[int]:
        """The ids as a list, if they are valid and leave `room` positions of the context."""
        if not len(ids):
            raise ParameterError("prompt", "the prompt is empty")
        if len(ids) + room > self.context:
            raise self.too_long(f"{len(ids)} tokens")
        if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, ids))):
            raise ParameterError("prompt", f"a prompt is a string or a list of token ids; got {reprlib.repr(ids)}")
        self.check_vocabulary("prompt", ids)
        return list(map(int, ids))

    def check_vocabulary(self, param: str, ids: Collection[int]) -> None:
        size = self._model.vocab_size
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise ParameterError(param, f"{param} has token id {token}, outside the vocabulary (0 to {size - 1})")

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """The conversation's text, with all that the caller gave escaped. `bos_token` and its like stay tokens."""
        tokenizer = self.tokenizer
        try:
            messages = [escaped_message(message, tokenizer) for message in messages]
            texts = {name: value for name, value in variables.items() if not name.endswith("_token")}
            variables = variables | tokenizer.markers.escape_all(texts)
        except RecursionError:
            raise ParameterError("messages", "the messages or tools are nested too deeply") from None
        text = tokenizer.render(messages, **variables)
        # Gemma's template writes a message's text after its calls' results, closes the turn, and opens no other.
        if variables["add_generation_prompt"] and (apart := with_last_calls_apart(messages)) and self._ends_turn(text):
            reordered = tokenizer.render(apart, **variables)
            return text if self._ends_turn(reordered) else reordered
        return text

    def _ends_turn(self, text: str) -> bool:
        """Whether the text ends with a turn's end, or with a thought that opens right after one."""
        tokenizer = self.tokenizer
        for tags in KNOWN_TAGS:
            text = text.rstrip().removesuffix(tags.opener + tags.label)
        return text.rstrip().endswith(tuple(map(tokenizer.backend.id_to_token, tokenizer.turn_end_ids)))

    def _with_images(
        self, ids: list[int], parts: list[Mapping[str, Any]], vision: Vision
    ) -> tuple[list[int], tuple[Image, ...]]:
        if (places := ids.count(vision.placeholder)) != len(parts):
            cause = "the chat template must write one for each image, and may do so only in a user's message"
            raise ParameterError("messages", f"the prompt has {places} places for {len(parts)} images: {cause}")
        images, position = [], 0
        for number, part in enumerate(parts, 1):
            position = ids.index(vision.placeholder, position)
            tokens, image = vision.place(read_image(part, number), position)
            ids[position : position + 1] = tokens
            position += len(tokens)
            images.append(image)
        return ids, tuple(images)

    def too_long(self, length: str) -> ContextLengthError:
        return ContextLengthError(
            "prompt",
            f"This model's maximum context length is {self.context} tokens (max_model_len), the answer "
            f"included, but the prompt has {length}",
        )


def _ending(add_generation_prompt: bool, continue_final_message: bool) -> dict[str, bool]:
    if add_generation_prompt and continue_final_message:
        message = "continue_final_message needs add_generation_prompt to be false: a new turn would end the last one"
        raise ParameterError("continue_final_message", message)
    return {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
