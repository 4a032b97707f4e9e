"""DreamReasoner shares Dream's model type, but is a block-diffusion model. It is refused by name."""

from typing import NoReturn

from unmask.errors import ModelError
from unmask.models.base import Family
from unmask.models.loading.folder import ModelFolder


def refuse(folder: ModelFolder, load: object = None) -> NoReturn:
    raise ModelError(
        f"{folder.name} is a DreamForCausalLM, as DreamReasoner is. That is not supported, because unmask has not been "
        "checked against its authors' decoding. Dream itself, a DreamModel, is supported"
    )


FAMILIES = [Family("Dream", ("DreamForCausalLM",), refuse, refuse)]
