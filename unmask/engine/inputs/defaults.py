"""Lays a request's settings over the server's defaults (`override_generation_config`), and those over the family's."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from unmask.config.engine import blaming_defaults
from unmask.config.registered import USER_RULES, commit_rules
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.prompt import Prompt
from unmask.errors import ParameterError

NOT_FOR_GAPS = [name for name, spec in SETTINGS.items() if spec.not_with == "gaps"]
REMEMBERED_KINDS = 256  # of settings
REMEMBERED_CHARACTERS = 4096  # of one setting. A longer list or schema is not remembered, which bounds the memory
LABELS = ("seed", "cache_salt")  # they often differ between requests that are otherwise equal, and no scheme reads them

T = TypeVar("T")
Values = dict[str, Any]
_NOTHING_SET = SamplingParams()


class RequestDefaults:
    """The server's defaults. Those that the model cannot honour are refused here, before any weight is loaded."""

    def __init__(self, defaults: SamplingParams, scheme: Scheme) -> None:
        self.params = defaults
        self.scheme = scheme
        self._values = defaults.set_fields()
        self._remembered = lru_cache(REMEMBERED_KINDS)(self._over_the_family)
        with blaming_defaults():
            self._commit = scheme.resolve(defaults).commit

    def apply(
        self,
        params: SamplingParams | None,
        prompt: Prompt | None,
        use_defaults: bool,
        use: Callable[[SamplingParams, SamplingParams], T],
    ) -> T:
        """Calls `use` with a request's settings over the server's defaults, and with those over the family's.

        A request never fails because of a server's default. A refusal names the settings behind it, and if one of them
        is a default, that is dropped.
        """
        given, scheme = checked_params(params).set_fields(), self.scheme
        if prompt and prompt.thinking is not None and scheme.thinks_in_blocks and scheme.defaults.thinking is None:
            given.setdefault("thinking", prompt.thinking)  # the chat's `enable_thinking`
        defaults = dict(self._values) if use_defaults else {}
        for name in self._replaced(given, prompt) if defaults else ():
            defaults.pop(name, None)
        while True:
            try:
                return use(*self._layered(defaults | given))
            except ParameterError as error:
                if not (causes := [name for name in (error.param, *error.because) if name in defaults]):
                    raise
                del defaults[causes[0]]

    def _layered(self, values: Values) -> tuple[SamplingParams, SamplingParams]:
        """Like `_over_the_family`, but quick for settings that have come before. Each request gets its own copies."""
        labels = {name: values.pop(name) for name in LABELS if name in values}
        layer = self._remembered if all(map(_can_remember, values.values())) else self._over_the_family
        asked, resolved = layer(*USER_RULES.values(), **values)
        dicts = {name: dict(value) for name, value in vars(resolved).items() if type(value) is dict}
        return asked.having(**labels), resolved.having(**labels, **dicts)

    def _over_the_family(self, *rules: object, **values: Any) -> tuple[SamplingParams, SamplingParams]:
        """These settings, alone and with the family's defaults. It refuses those that the model cannot honour.

        `rules` is only a part of the cache's key, since users can register a commit rule anew.
        """
        asked = _NOTHING_SET.having(**values)
        return asked, self.scheme.resolve(asked).over()  # with tuples for lists, since requests will share them

    def _replaced(self, given: Values, prompt: Prompt | None) -> Iterator[str]:
        """The defaults that the request replaces with something of its own."""
        yield from given
        if "structured_outputs" in given:
            yield from ("stop", "min_tokens")  # the form decides where its answer ends
        if "steps" in given:
            yield "min_tokens_per_step"
        rules = {given.get("commit", self._commit), self._commit}
        if len(rules) > 1 and any(commit_rules()[rule].counts_own_steps for rule in rules if rule):
            yield "steps"  # it counts something else under the request's rule
        if prompt and prompt.thinking is not None:
            yield "thinking"
        if prompt and prompt.gaps:
            yield from NOT_FOR_GAPS


def checked_params(given: SamplingParams | None) -> SamplingParams:
    if not isinstance(given, SamplingParams | None):
        raise ParameterError("sampling_params", f"expected SamplingParams; got {type(given).__name__}")
    return (given or _NOTHING_SET).checked()


def _can_remember(value: Any) -> bool:
    """Whether a setting is small and cannot change. A dict can, and `extra_args` may hold any object."""
    return not isinstance(value, dict) and len(repr(value)) <= REMEMBERED_CHARACTERS
