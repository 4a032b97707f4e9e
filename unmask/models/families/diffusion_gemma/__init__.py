"""DiffusionGemma: a mixture of experts that denoises canvases of random tokens, and reads images."""

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.canvas import CanvasDiffusion
from unmask.errors import ModelError, ParameterError
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults
from unmask.models.families.diffusion_gemma.text import DiffusionGemma
from unmask.models.families.diffusion_gemma.vision import GemmaVision
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader


def build(folder: ModelFolder, load: Loader) -> Model:
    config = folder.config
    model = DiffusionGemma(load, config.section("text_config"), config.get("tie_word_embeddings", True))
    if "vision_config" in config:
        model.vision = GemmaVision(load, folder)
    return model


def scheme(folder: ModelFolder) -> Scheme:
    generation, width = folder.generation_config, folder.config.size("canvas_length", 256)
    try:
        defaults = SamplingParams(
            block_size=width,
            commit="entropy_bound",
            max_tokens=generation.get("max_new_tokens"),
            steps=generation.get("max_denoising_steps", 48),
            entropy_bound=generation.section("sampler_config").get("entropy_bound", 0.1),
            confidence_threshold=generation.get("confidence_threshold", 0.005),
            stability_threshold=generation.get("stability_threshold", 1),
        )
    except ParameterError as error:
        raise ModelError(f"{generation.name} is not valid: {error}") from None
    low, high = generation.get("t_min", 0.4), generation.get("t_max", 0.8)
    if not (low <= high and high > 0):
        raise ModelError(f"{generation.name} needs 0 <= t_min <= t_max, with t_max above 0; got {low!r} and {high!r}")
    return CanvasDiffusion(
        defaults=decoding_defaults(folder, defaults),
        stop_ids=folder.stop_ids(),
        # The published max_new_tokens is one canvas, which a thought alone can fill.
        open_ended_chats=decoding_defaults(folder, SamplingParams()).max_tokens is None,
        vocab_size=folder.config.section("text_config").size("vocab_size"),
        width=width,
        temperatures=(low, high),
    )


FAMILIES = [Family("diffusion_gemma", ("DiffusionGemmaForBlockDiffusion",), build, scheme)]
