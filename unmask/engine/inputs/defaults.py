"""Puts `override_generation_config` under a request's own settings."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from unmask.config.registered import commit_rules
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.prompt import Prompt
from unmask.errors import ParameterError

T = TypeVar("T")
NOT_FOR_GAPS = [name for name, spec in SETTINGS.items() if spec.not_with == "gaps"]


class RequestDefaults:
    """A request never fails because of a default: one that does not go with its own settings gives way."""

    def __init__(self, defaults: SamplingParams, scheme: Scheme) -> None:
        self._defaults = defaults
        self._values = defaults.given()
        self._commit = self.check(scheme.resolve).commit

    def check(self, resolve: Callable[[SamplingParams], SamplingParams]) -> SamplingParams:
        """Refuses defaults that even a request with no settings could not use."""
        try:
            return resolve(self._defaults)
        except ParameterError as error:
            raise ParameterError("override_generation_config", f"override_generation_config: {error}") from None

    def apply(self, work: Callable[[SamplingParams], T], given: SamplingParams | None, prompt: Prompt | None) -> T:
        """What `work` makes of the request's settings, over as many of the defaults as it accepts."""
        given = checked_params(given)
        if not self._values:
            return work(given)
        overridden = set(self._overridden(given, prompt))
        defaults = {name: value for name, value in self._values.items() if name not in overridden}
        try:
            return _without_refused(work, given, defaults)
        except ParameterError:  # the request's own setting may be refused only for a default, such as `commit`
            all_but_one = [{name: defaults[name] for name in defaults if name != left} for left in defaults]
            for fewer in (*all_but_one, {}) if len(defaults) > 1 else all_but_one:
                with suppress(ParameterError):
                    return _without_refused(work, given, fewer)
            raise

    def _overridden(self, given: SamplingParams, prompt: Prompt | None) -> Iterator[str]:
        yield from given.given()
        if given.structured_outputs:
            yield from ("stop", "min_tokens")  # the form decides where its answer ends
        if given.steps:
            yield "min_tokens_per_step"  # which would take its place
        rules = {given.commit or self._commit, self._commit}
        if len(rules) > 1 and any(commit_rules()[rule].counts_own_steps for rule in rules if rule):
            yield "steps"
        if prompt and prompt.thinking is not None:
            yield "thinking"
        if prompt and prompt.gaps:
            yield from NOT_FOR_GAPS


def checked_params(given: SamplingParams | None) -> SamplingParams:
    if not isinstance(given, SamplingParams | None):
        raise ParameterError("sampling_params", f"expected SamplingParams; got {type(given).__name__}")
    return given or SamplingParams()


def _without_refused(work: Callable[[SamplingParams], T], given: SamplingParams, defaults: dict[str, Any]) -> T:
    while True:
        try:
            return work(given.over(SamplingParams(**defaults)))
        except ParameterError as error:
            if error.param not in defaults:
                raise
            defaults = {name: value for name, value in defaults.items() if name != error.param}
