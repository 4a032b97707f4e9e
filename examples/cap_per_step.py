from unmask.mixins import SampleBatch, SampleOutput, SamplerMixin


class CapPerStep(SamplerMixin):
    """Keeps only the `cap` most confident of the tokens that a block's rule accepted."""

    def postprocess(self, batch: SampleBatch, output: SampleOutput) -> None:
        super().postprocess(batch, output)
        cap = batch.per_request(lambda params: (params.extra_args or {}).get("cap", len(batch)))
        output.accepted &= batch.rank(output.confidence, tier=~output.accepted) < cap
