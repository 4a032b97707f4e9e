"""Finds a folder's family."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from unmask.errors import ModelError
from unmask.models import families
from unmask.models.base import Family
from unmask.models.folder import ModelFolder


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
