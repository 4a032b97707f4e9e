"""Layers a request's settings over the server's defaults (`override_generation_config`) and the family's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from unmask.config.registered import commit_rules
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.prompt import Prompt
from unmask.decoders.settings import Conflict
from unmask.errors import ParameterError

NOT_FOR_GAPS = [name for name, spec in SETTINGS.items() if spec.not_with == "gaps"]

Check = Callable[["Resolution"], Iterable[Conflict]]


class RequestDefaults:
    """The server's defaults. Those that the model cannot honour are refused here, before any weight is loaded."""

    def __init__(self, defaults: SamplingParams, scheme: Scheme) -> None:
        self.params = defaults
        self._values = defaults.given()
        with blaming_defaults():
            self._commit = scheme.resolve(defaults).commit

    def under(self, given: SamplingParams, prompt: Prompt | None) -> dict[str, Any]:
        """The defaults that the request does not replace with something of its own."""
        replaced = set(self._replaced(given, prompt)) if self._values else ()
        return {name: value for name, value in self._values.items() if name not in replaced}

    def _replaced(self, given: SamplingParams, prompt: Prompt | None) -> Iterator[str]:
        yield from given.given()
        if given.structured_outputs:
            yield from ("stop", "min_tokens")  # the form decides where its answer ends
        if given.steps:
            yield "min_tokens_per_step"
        rules = {given.commit or self._commit, self._commit}
        if len(rules) > 1 and any(commit_rules()[rule].counts_own_steps for rule in rules if rule):
            yield "steps"  # it counts something else under the request's rule
        if prompt and prompt.thinking is not None:
            yield "thinking"
        if prompt and prompt.gaps:
            yield from NOT_FOR_GAPS


class Resolution:
    """One request's settings while they are checked.

    A request never fails because of a server's default. Each conflict names the settings behind it, and if one of them
    is a default, that is dropped.
    """

    asked: SamplingParams  # the request's own settings, over `defaults`
    params: SamplingParams  # those, over the family's defaults

    def __init__(self, given: SamplingParams, defaults: dict[str, Any], scheme: Scheme) -> None:
        self.defaults = defaults
        self._given, self._scheme = given, scheme
        self._longest: Callable[[SamplingParams], int] | None = None
        self._checks: list[Check] = []
        self._merge()

    def require(self, check: Check) -> None:
        """Refuses the request for the check's first conflict that no default causes."""
        self._checks.append(check)
        conflicts = iter(check(self))
        while conflict := next(conflicts, None):
            default = next((name for name in conflict.settings if name in self.defaults), None)
            if default is None:
                raise conflict.error
            del self.defaults[default]
            self._merge()
            conflicts = (found for each in self._checks for found in each(self))  # others may have needed that default

    def leave_length_to(self, longest: Callable[[SamplingParams], int]) -> None:
        """Takes `max_tokens` from this function, unless the request or the server gives it."""
        self._longest = longest
        self._merge()

    def _merge(self) -> None:
        self.asked = self._given.over(SamplingParams(**self.defaults)) if self.defaults else self._given
        self.params = self._scheme.with_defaults(self.asked)
        if self._longest and self.asked.max_tokens is None:
            self.params = self._scheme.with_defaults(replace(self.asked, max_tokens=self._longest(self.params)))


@contextmanager
def blaming_defaults() -> Iterator[None]:
    """A refusal inside names `override_generation_config`."""
    try:
        yield
    except ParameterError as error:
        raise ParameterError("override_generation_config", f"override_generation_config: {error}") from None


def checked_params(given: SamplingParams | None) -> SamplingParams:
    if not isinstance(given, SamplingParams | None):
        raise ParameterError("sampling_params", f"expected SamplingParams; got {type(given).__name__}")
    return given.checked() if given else SamplingParams()
