"""Finds a folder's family, and which of the family's variants it is."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pkgutil import iter_modules

from unmask.config.registered import REGISTERED
from unmask.decoders.base import Scheme
from unmask.errors import ModelError, ParameterError
from unmask.models import families
from unmask.models.base import Family, Variant
from unmask.models.defaults import require_stop_ids
from unmask.models.families.hybrid import hybrid_scheme
from unmask.models.loading.adapter import find_adapter
from unmask.models.loading.folder import ModelFolder
from unmask.models.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

ENTRY_POINTS = "unmask.families"  # each is named for a model_type
VARIANT_KEY = "unmask_variant"  # in config.json, it takes the place of the name


def register_family(family: Family) -> None:
    """Makes a family known to the engines that start from now on, and to their ranks and replicas.

    It replaces any family of the same model type and architectures.
    """
    if not isinstance(family, Family):
        raise ParameterError("family", f"expected a Family; got {type(family).__name__}")
    REGISTERED[family.model_type, family.architectures] = family


@cache
def _built_in() -> list[Family]:
    modules = (import_module(f"{families.__name__}.{module.name}") for module in iter_modules(families.__path__))
    return [family for module in modules for family in vars(module).get("FAMILIES", ())]


def _candidates(model_type: str) -> Iterator[Family]:
    """The families of this model type: registered, built in, and then those of entry points, imported lazily."""
    yield from (family for family in (*reversed(REGISTERED.values()), *_built_in()) if family.model_type == model_type)
    for entry in entry_points(group=ENTRY_POINTS, name=model_type):
        origin = f"the entry point {entry.name} = {entry.value!r} in {ENTRY_POINTS}"
        try:
            family = entry.load()
        except Exception as error:  # another package's import can raise anything
            raise ModelError(f"{origin} could not be loaded: {error!r}") from error
        if not isinstance(family, Family) or family.model_type != model_type:
            raise ModelError(f"{origin} must name a Family whose model_type is {model_type!r}")
        yield family


def family_of(folder: ModelFolder) -> Family:
    model_type, named = str(folder.config["model_type"]), folder.config.get("architectures", [])
    others = []
    for family in _candidates(model_type):
        if not named or named[0] in family.architectures:
            return family
        others.append(family.architectures[0])
    if others:
        raise ModelError(f"{folder.name} is a {named[0]}, which is not supported; {' or '.join(others)} is")
    known = {family.model_type for family in (*REGISTERED.values(), *_built_in())}
    supported = ", ".join(sorted(known | entry_points(group=ENTRY_POINTS).names, key=str.lower))
    raise ModelError(f"{folder.name} has model_type {model_type!r}, which is not supported; these are: {supported}")


def tokenizer_of(folder: ModelFolder) -> Tokenizer | None:
    """The folder's tokenizer, which renders chats with its family's defaults."""
    tokenizer, defaults = folder.tokenizer, family_of(folder).template_defaults
    return Tokenizer(tokenizer.pretrained, defaults) if tokenizer and defaults else tokenizer


def variants_of(folder: ModelFolder) -> dict[str, Variant]:
    """The variants that a model with this config can be, by name."""
    every = family_of(folder).variants
    by_config = {variant.name: variant for variant in every if variant.config_key in folder.config}
    return by_config or {variant.name: variant for variant in every if not variant.config_key}


def variant_of(folder: ModelFolder, asked: str | None = None, adapter: str | None = None) -> Variant | None:
    """The variant that is asked for, or else that the adapter's name, config.json or the model's name gives.

    None if they give none, or if a name gives several.
    """
    variants = variants_of(folder)
    adapter_patterns = {name: variant.adapter_pattern for name, variant in variants.items() if variant.adapter_pattern}
    name = asked
    if not name and adapter and adapter_patterns:
        name = _named(find_adapter(adapter), adapter_patterns)
    name = name or str(folder.config.get(VARIANT_KEY, ""))
    name = name or next((variant.name for variant in variants.values() if variant.config_key), None)
    name = name or _named(folder, {variant.name: variant.pattern for variant in variants.values() if variant.pattern})
    if name and name not in variants:
        known = f"it has {' and '.join(map(repr, variants))}" if variants else "it has none"
        owners = [family.model_type for family in _built_in() if any(name == each.name for each in family.variants)]
        if owners and folder.config["model_type"] not in owners:
            known += f". That is a variant of the model_type {' or '.join(owners)}"
        raise ParameterError("variant", f"{folder.name} has no variant {name!r}; {known}")
    return variants[name] if name else None


def _named(folder: ModelFolder, patterns: dict[str, str]) -> str | None:
    """The one variant whose pattern is in the folder's names."""
    found = {name for name, pattern in patterns.items() for own in folder.own_names if re.search(pattern, own)}
    return found.pop() if len(found) == 1 else None


def scheme_of(folder: ModelFolder, variant: str | None = None, adapter: str | None = None) -> Scheme:
    """How the model is decoded. A model that could be either of two variants is refused."""
    chosen = variant_of(folder, variant, adapter)
    if "reasoning" in folder.config:
        scheme = hybrid_scheme(folder)
    elif chosen:
        if not (variant or chosen.config_key or folder.config.get(VARIANT_KEY) == chosen.name):
            whose = "its adapter's" if adapter and chosen.adapter_pattern else "its"
            logger.warning("Decoding %s as variant %r, from %s name", folder.name, chosen.name, whose)
        scheme = chosen.scheme(folder)
    else:
        _refuse_a_guess(folder, adapter)
        scheme = family_of(folder).scheme(folder)
    require_stop_ids(scheme, folder)
    return scheme


def _refuse_a_guess(folder: ModelFolder, adapter: str | None) -> None:
    """Refuses a model that could be one of several variants, when nothing has said which."""
    variants = variants_of(folder)
    choice = " or ".join(map(repr, variants))
    if adapter and any(variant.adapter_pattern for variant in variants.values()):
        doubt = f"adapter {adapter} may have been trained for {choice} decoding, and its name does not say which"
        raise ParameterError("variant", f"{doubt}; set variant (--variant) to one of them")
    if any(variant.pattern for variant in variants.values()):
        doubt = f"{folder.name} may be variant {choice}, which are decoded differently, and its name does not say which"
        raise ParameterError("variant", f'{doubt}; set variant (--variant), or add "{VARIANT_KEY}" to its config.json')
