"""Finds a folder's family."""

import logging
import re
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from unmask.decoders.base import Scheme
from unmask.errors import ModelError, ParameterError
from unmask.models import families
from unmask.models.base import Family, Variant
from unmask.models.hybrid import hybrid_scheme
from unmask.models.loading.folder import ModelFolder

logger = logging.getLogger(__name__)

VARIANT_KEY = "unmask_variant"  # in config.json, it takes the place of the name


@cache
def all_families() -> dict[str, Family]:
    modules = (import_module(f"{families.__name__}.{module.name}") for module in iter_modules(families.__path__))
    return {family.model_type: family for module in modules for family in module.FAMILIES}


def family_of(folder: ModelFolder) -> Family:
    model_type = str(folder.config["model_type"])
    family = all_families().get(model_type)
    if family is None:
        supported = ", ".join(sorted(all_families(), key=str.lower))
        raise ModelError(f"{folder.name} has model_type {model_type!r}, which is not supported; these are: {supported}")
    for architecture in folder.config.get("architectures", [])[:1]:
        if architecture not in family.architectures:
            raise ModelError(f"{folder.name} is a {architecture}, which is not supported; {family.architectures[0]} is")
    return family


def variant_of(folder: ModelFolder, asked: str | None = None) -> Variant | None:
    """The one asked for, or else the one that config.json or the model's name gives. None if the family has none."""
    every = family_of(folder).variants
    by_config = {variant.name: variant for variant in every if variant.config_key in folder.config}
    variants = by_config or {variant.name: variant for variant in every if not variant.config_key}
    if name := asked or str(folder.config.get(VARIANT_KEY, "")):
        if name not in variants:
            known = f"it has {' and '.join(map(repr, variants))}" if variants else "it has none"
            raise ParameterError("variant", f"{folder.name} has no variant {name!r}; {known}")
        return variants[name]
    if by_config or not variants:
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


def scheme_of(folder: ModelFolder, variant: str | None = None) -> Scheme:
    chosen = variant_of(folder, variant) or family_of(folder)
    return hybrid_scheme(folder) if "reasoning" in folder.config else chosen.scheme(folder)
