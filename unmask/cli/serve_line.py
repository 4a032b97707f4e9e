"""Rewrites a `vllm serve` command line, with its --config file, in the flags that `unmask serve` declares."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_origin

from unmask.config.engine import FOREIGN, EngineConfig
from unmask.config.foreign import SERVER
from unmask.config.options import flag_of, options_of
from unmask.errors import ParameterError
from unmask.replicas.placement import Placement
from unmask.server.config import ServerConfig

KINDS = {spec.name: spec.kind for cls in (ServerConfig, Placement, EngineConfig) for spec in options_of(cls)}
KINDS |= {"api_key": str, "no_api_key": bool, "config": str, "help": bool}
NOT_OURS = {name: foreign for name, foreign in (FOREIGN | SERVER).items() if name not in KINDS}
SWITCHES = {name for name in KINDS if KINDS[name] is bool} | {name for name in NOT_OURS if NOT_OURS[name].is_switch}
ALIASES = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "h": "help",
    "enable_log_requests": "log_requests",
}


def own_flags(arguments: Sequence[str]) -> list[str]:
    """The same arguments as `serve`'s own flags. Where both set an option, the command line wins over the file."""
    given = list(_read_line(arguments))
    names = {name for name, _ in given}
    if (path := dict(given).get("config")) is not None:
        given = [(name, value) for name, value in _read_file(path) if name not in names] + given
    return [flag for name, value in given if name != "config" for flag in _flags(name, value)]


def _name(spelling: str) -> tuple[str, bool]:
    """An option's name, and whether the spelling is a switch's `--no-` form."""
    name = spelling.lstrip("-").replace("-", "_")
    positive = ALIASES.get(name.removeprefix("no_"), name.removeprefix("no_"))
    return (positive, True) if name.startswith("no_") and positive in SWITCHES else (ALIASES.get(name, name), False)


def _read_line(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    words, models, has_model_flag = iter(arguments), [], False
    for word in words:
        if not word.startswith("-"):
            models.append(word)
            continue
        spelling, equals, value = word.partition("=")
        name, negated = _name(spelling)
        has_model_flag |= name == "model"
        if (whole := spelling.partition(".")[0]) != spelling:
            raise ParameterError(name, f"flags with dots are not read; give {whole} one JSON object")
        if name not in KINDS and name not in NOT_OURS:
            yield name, True  # typer will refuse it
            return
        if equals:
            yield name, value
        elif name in SWITCHES:
            yield name, not negated
        elif (following := next(words, None)) is None:
            raise ParameterError(name, f"{spelling} needs a value")
        else:
            yield name, following
    if models and len(models) + has_model_flag > 1:  # they are not shown, since one may be a second API key
        raise ParameterError("model", "serve takes one model, as MODEL or --model, and one value after each flag")
    yield from (("model", model) for model in models)


def _read_file(path: str) -> Iterator[tuple[str, Any]]:
    import yaml  # `--help` does without

    try:
        values = yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ParameterError("config", f"--config cannot be read: {error}") from None
    if not isinstance(values, dict) or "config" in values:
        raise ParameterError("config", f"{path} must hold lines such as `port: 8000`, and name no other --config")
    for key, value in values.items():
        name, negated = _name(str(key))
        if value is None and name == "api_key":  # refused as blank, so that the server does not start open
            yield name, ""
        elif value is not None:
            yield name, not value if negated else value


def _flags(name: str, value: Any) -> list[str]:
    flag = flag_of(name)
    if name in NOT_OURS:
        _pass_over(name, value)
        return []
    if name == "no_api_key" and value is False:
        return []
    if name in SWITCHES and isinstance(value, bool):
        return [flag if value else flag_of(f"no_{name}")]
    if name == "allowed_origins" and str(value).lstrip().startswith("["):  # vLLM takes a JSON list
        value = _decoded(value)
    values = value if isinstance(value, list) else [value]
    if len(values) != 1 and name in KINDS and get_origin(KINDS[name]) is not Sequence:
        raise ParameterError(name, f"{flag} takes one value; got {len(values)}")
    return [f"{flag}={json.dumps(each, default=str) if isinstance(each, dict) else each}" for each in values]


def _pass_over(name: str, value: Any) -> None:
    """Handles a flag that only vLLM has: refuses it if it would change answers, and otherwise ignores it."""
    foreign = NOT_OURS[name]
    note = re.sub(r"`(\w+)`", lambda found: flag_of(found[1]), foreign.note)
    if foreign.ignored:
        print(f"unmask: ignoring {flag_of(name)}: {note}", file=sys.stderr)
    elif _decoded(value) not in (None, *foreign.harmless):
        raise ParameterError(name, f"{flag_of(name)} cannot be honoured: {note}")


def _decoded(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value
