"""D2F's adapters, which make a fully bidirectional family decode in pipelined blocks."""

from collections.abc import Callable

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.block import Pipelined
from unmask.models.base import Variant
from unmask.models.defaults import decoding_defaults
from unmask.models.loading.folder import ModelFolder

# The settings of its authors' evaluation, which puts no limit on the open blocks.
DEFAULTS = SamplingParams(
    block_size=32,
    commit="threshold",
    threshold=0.9,
    max_open_blocks=1024,
    open_block_threshold=0.1,
    semi_complete_threshold=0.95,
    temperature=0.0,
)


def with_d2f(plain: Callable[[ModelFolder], Scheme], shift: int) -> tuple[Variant, ...]:
    """The variants `plain` and `d2f` of a family. Only an adapter's name tells that it is for D2F."""

    def pipelined(folder: ModelFolder) -> Scheme:
        base, defaults = plain(folder), decoding_defaults(folder, DEFAULTS)
        return Pipelined(defaults=defaults, stop_ids=base.stop_ids, mask_id=base.mask_id, shift=shift)

    return Variant("plain", "", plain), Variant("d2f", "", pipelined, adapter_pattern=r"(?<![a-z0-9])d2f(?![a-z0-9])")
