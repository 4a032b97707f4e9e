"""Lays a request's settings over the server's defaults (`override_generation_config`), and those over the family's."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from unmask.config.engine import blaming_defaults
from unmask.config.registered import USER_RULES, commit_rules
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.prompt import Prompt
from unmask.decoders.settings import Conflict

NOT_FOR_GAPS = [name for name, spec in SETTINGS.items() if spec.not_with == "gaps"]
REMEMBERED_KINDS = 256  # of settings
REMEMBERED_ITEMS = 64  # settings with a longer list are not remembered, which bounds the memory
LABELS = ("seed", "cache_salt")  # they often differ between requests that are otherwise equal, and no scheme reads them

T = TypeVar("T")
Values = dict[str, Any]


class Layers(NamedTuple):
    """One request's settings, with more and more defaults."""

    defaults: Values  # those of the server's defaults that it gets
    asked: SamplingParams  # its own settings, over those
    params: SamplingParams  # those, over the family's defaults


class RequestDefaults:
    """The server's defaults. Those that the model cannot honour are refused here, before any weight is loaded."""

    def __init__(self, defaults: SamplingParams, scheme: Scheme) -> None:
        self.params = defaults
        self._scheme = scheme
        self._values = defaults.set_fields()
        self._remembered = lru_cache(REMEMBERED_KINDS)(self._over_the_family)
        with blaming_defaults():
            self._commit = scheme.resolve(defaults).commit

    def under(self, given: Values, prompt: Prompt | None) -> Values:
        """The defaults that the request does not replace with something of its own."""
        replaced = set(self._replaced(given, prompt)) if self._values else ()
        return {name: value for name, value in self._values.items() if name not in replaced}

    def apply(self, given: Values, defaults: Values, check: Callable[[Layers], T | Conflict]) -> T:
        """Fills in a request's defaults, and returns what `check` makes of the result.

        A request never fails because of a server's default. A conflict names the settings behind it, and if one of them
        is a default, that is dropped. Any other conflict refuses the request.
        """
        while True:
            asked, params, conflict = self._layered(defaults | given)
            result = conflict or check(Layers(defaults, asked, params))
            if not isinstance(result, Conflict):
                return result
            cause = next((name for name in result.settings if name in defaults), None)
            if cause is None:
                raise copy(result.error)  # a remembered error must not keep this request's traceback
            defaults = {name: value for name, value in defaults.items() if name != cause}

    def _layered(self, values: Values) -> tuple[SamplingParams, SamplingParams, Conflict | None]:
        """Like `_over_the_family`, but quick for settings that have come before. Each request gets its own copies."""
        labels = {name: values.pop(name) for name in LABELS if name in values}
        layer = self._remembered if all(map(_can_remember, values.values())) else self._over_the_family
        asked, params, conflict = layer(*USER_RULES.values(), **values)
        return asked.having(**labels), params.having(**labels), conflict

    def _over_the_family(self, *rules: object, **values: Any) -> tuple[SamplingParams, SamplingParams, Conflict | None]:
        """The settings alone and with the family's defaults, and the first reason why the model cannot honour them.

        `rules` is only a part of the cache's key, since users can register a commit rule anew.
        """
        asked = SamplingParams().having(**values)
        params = self._scheme.with_defaults(asked).over()  # with tuples for lists, since requests will share them
        return asked, params, next(self._scheme.conflicts(asked, params), None)

    def _replaced(self, given: Values, prompt: Prompt | None) -> Iterator[str]:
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


def _can_remember(value: Any) -> bool:
    """Whether a setting is small and cannot change. A dict can, and `extra_args` may hold any object."""
    return not isinstance(value, dict) and not (isinstance(value, tuple) and len(value) > REMEMBERED_ITEMS)
