from unmask.mixins import SamplerMixin


class CountEdits(SamplerMixin):
    """Prints in how many steps each answer had a token replaced."""

    def postprocess(self, batch, output):
        super().postprocess(batch, output)
        for number in batch.block_of[output.edited]:
            request = batch.blocks[number].request
            request.state.setdefault(CountEdits, set()).add(request.forwards)

    def on_finish(self, request, finish_reason):
        super().on_finish(request, finish_reason)
        print(request.id, finish_reason, len(request.state.get(CountEdits, ())))
