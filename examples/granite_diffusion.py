"""A family from outside the package: Granite's network, which is Llama's with four multipliers, as block diffusion.

Call `register_family(FAMILY)` before you start an engine. Or name it in your package's pyproject.toml, so that every
command finds it:

    [project.entry-points."unmask.families"]
    granite_diffusion = "granite_diffusion:FAMILY"
"""

from unmask import SamplingParams
from unmask.families import BlockDiffusion, Family, Shape, Transformer, decoding_defaults, mask_id


class Granite(Transformer):
    """The shared layers load their own weights, quantized or sharded as the engine's options ask."""

    def __init__(self, folder, load):
        config = folder.config
        super().__init__(load, Shape.read(config))
        self.embedding_multiplier = config.get("embedding_multiplier", 1.0)
        self.residual_multiplier = config.get("residual_multiplier", 1.0)
        self.logits_scaling = config.get("logits_scaling", 1.0)
        for layer in self.layers:
            layer.attention.scale = config.get("attention_multiplier", 1.0)

    def forward(self, ids, batch, caches):
        """The rows of all requests are in one [rows, hidden] tensor. Only attention, through `batch`, mixes them."""
        norm = self.kernels.rms_norm
        x = self.kernels.embed(ids, self.embedding) * self.embedding_multiplier
        for layer, cache in zip(self.layers, caches, strict=True):
            x += layer.attention(norm(x, layer.attention_norm, self.eps), batch, cache) * self.residual_multiplier
            x += layer.mlp(norm(x, layer.mlp_norm, self.eps), batch) * self.residual_multiplier
        return norm(x, self.final_norm, self.eps)

    def logits(self, hidden, out):
        super().logits(hidden, out)
        out /= self.logits_scaling


def scheme(folder):
    defaults = SamplingParams(block_size=8, commit="threshold", threshold=0.9, temperature=0.0)
    return BlockDiffusion(
        defaults=decoding_defaults(folder, defaults), stop_ids=folder.stop_ids(), mask_id=mask_id(folder, "<|MASK|>")
    )


FAMILY = Family("granite_diffusion", ("GraniteForBlockDiffusion",), Granite, scheme)
