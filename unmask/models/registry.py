"""Finds a folder's family."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pkgutil import iter_modules

from unmask.decoders.base import Scheme
from unmask.errors import ModelError, ParameterError
from unmask.models import families
from unmask.models.base import Family, Variant
from unmask.models.hybrid import hybrid_scheme
from unmask.models.loading.folder import ModelFolder
from unmask.models.registered import REGISTERED

logger = logging.getLogger(__name__)

ENTRY_POINTS = "unmask.families"  # each is named for a model_type
VARIANT_KEY = "unmask_variant"  # in config.json, it takes the place of the name


def register_family(family: Family) -> None:
    """Engines that start from now on can load this family's models, in their ranks and replicas too.

    It takes the place of any family of the same model type and architectures.
    """
    if not isinstance(family, Family):
        raise ParameterError("family", f"expected a Family; got {type(family).__name__}")
    REGISTERED[family.model_type, family.architectures] = family


@cache
def _built_in() -> list[Family]:
    modules = (import_module(f"{families.__name__}.{module.name}") for module in iter_modules(families.__path__))
    return [family for module in modules for family in module.FAMILIES]


def _candidates(model_type: str) -> Iterator[Family]:
    """Best first. Another package is imported only for a model that nothing else can load."""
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


def variant_of(folder: ModelFolder, asked: str | None = None, adapter: str | None = None) -> Variant | None:
    """The one asked for, or else the one that config.json or a name gives. None is the family's own way."""
    every = family_of(folder).variants
    by_config = {variant.name: variant for variant in every if variant.config_key in folder.config}
    variants = by_config or {variant.name: variant for variant in every if not variant.config_key}
    if name := asked or str(folder.config.get(VARIANT_KEY, "")):
        if name not in variants:
            known = f"it has {' and '.join(map(repr, variants))}" if variants else "it has none"
            raise ParameterError("variant", f"{folder.name} has no variant {name!r}; {known}")
        return variants[name]
    for variant in variants.values():
        if adapter and variant.adapter_pattern and re.search(variant.adapter_pattern, adapter.lower()):
            logger.warning("Decoding %s as variant %r, from its adapter's name", folder.name, variant.name)
            return variant
    if by_config or not any(variant.pattern for variant in variants.values()):
        return next(iter(by_config.values()), None)
    # A folder's own name outweighs those of its parents.
    path = (folder.name if folder.on_hub else str(folder.path.absolute())).lower()
    found = [(match.start(), v.name) for v in variants.values() for match in re.finditer(v.pattern, path)]
    name = max(found)[1] if found else next(iter(variants))
    reason = "from its name" if found else "since its name does not say"
    others = " or ".join(repr(other) for other in variants if other != name)
    logger.warning(
        "Decoding %s as variant %r, %s; to override that, set variant to %s", folder.name, name, reason, others
    )
    return variants[name]


def scheme_of(folder: ModelFolder, variant: str | None = None, adapter: str | None = None) -> Scheme:
    chosen = variant_of(folder, variant, adapter) or family_of(folder)
    return hybrid_scheme(folder) if "reasoning" in folder.config else chosen.scheme(folder)
