"""Gemma 4's images, through transformers' image processor and vision tower."""

from functools import cached_property
from math import isqrt
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from xxhash import xxh3_128

from unmask.decoders.prompt import Image
from unmask.errors import ModelError
from unmask.models.base import Vision
from unmask.models.layers import Linear
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader, Part
from unmask.scheduler.layout import Span

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

TOWER = "model.encoder.vision_tower"
PROJECTION = "model.encoder.embed_vision.embedding_projection"
# The image processor's own defaults, repeated because it cannot be imported without Pillow.
PROCESSING = {
    "max_soft_tokens": 280,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": False,
    "image_mean": 0.0,
    "image_std": 1.0,
}


class GemmaVision(Vision):
    def __init__(self, load: Loader, folder: ModelFolder) -> None:
        config, text = folder.config, folder.config.section("text_config")
        self.placeholder = config.get("image_token_id", 258880)
        self._wrapping = config.get("boi_token_id", 255999), config.get("eoi_token_id", 258882)
        self._bidirectional = text.get("use_bidirectional_attention") == "vision"
        self._window = text.size("sliding_window")
        self._kernels = load.kernels
        self._tower = _load_tower(load, config.typed("vision_config", dict))
        tower = self._tower.config
        self._projection = Linear(
            load, [Part(PROJECTION, text.size("hidden_size"))], tower.hidden_size, quantizable=False
        )
        saved = folder.read("processor_config.json").section("image_processor")
        given = saved or folder.read("preprocessor_config.json")
        sizes = {"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size}
        self._settings: dict[str, Any] = PROCESSING | sizes | given

    @cached_property
    def _processor(self) -> Any:
        """transformers' image processor. It is imported late, since it needs Pillow and text does not."""
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        return Gemma4ImageProcessorPil.from_dict(self._settings)

    def place(self, picture: "Picture", position: int) -> tuple[list[int], Image]:
        # Pixels stay bytes until they are embedded, so a waiting request holds a quarter as much.
        made = self._processor(images=[picture], do_rescale=False, do_normalize=False, return_tensors="pt")
        real = made["image_position_ids"][0, :, 0] >= 0
        patches, places = made["pixel_values"][0, real], made["image_position_ids"][0, real]
        digest = xxh3_128(patches.numpy().tobytes() + places.numpy().tobytes()).digest()
        start, count = position + 1, int(made["num_soft_tokens_per_image"][0])
        # In every layer its tokens see each other, even where the image is longer than the sliding window.
        span = Span(start, start + count, start + self._window - 1, digest, self._bidirectional)
        return [self._wrapping[0], *[self.placeholder] * count, self._wrapping[1]], Image(span, patches, places)

    def largest(self) -> Image:
        settings = self._settings
        count, pool = settings["max_soft_tokens"], settings["pooling_kernel_size"]
        height = max(side for side in range(1, isqrt(count) + 1) if count % side == 0)
        places = torch.cartesian_prod(torch.arange(height * pool), torch.arange(count // height * pool)).flip(1)
        patches = torch.zeros(len(places), 3 * settings["patch_size"] ** 2, dtype=torch.uint8)
        return Image(Span(1, 1 + count, self._window), patches, places)

    def embed(self, image: Image) -> Tensor:
        settings, device = self._settings, self._kernels.device
        pixels = image.patches.to(device).float() * (settings["rescale_factor"] if settings["do_rescale"] else 1)
        if settings["do_normalize"]:
            mean, std = (torch.tensor(settings[key], device=device) for key in ("image_mean", "image_std"))
            pixels = ((pixels.unflatten(1, (-1, 3)) - mean) / std).flatten(1)
        features = self._tower(pixel_values=pixels[None], pixel_position_ids=image.places.to(device)[None])
        return self._projection(
            self._kernels.rms_norm(features.last_hidden_state, None, self._tower.config.rms_norm_eps)
        )


def _load_tower(load: Loader, settings: dict[str, Any]) -> Any:
    from transformers import Gemma4VisionConfig, Gemma4VisionModel

    try:
        config = Gemma4VisionConfig(**settings, attn_implementation="sdpa")
        with torch.device("meta"):
            tower = Gemma4VisionModel(config)
    except Exception as error:  # transformers' validation raises types of its own
        raise ModelError(f"vision_config in config.json is not valid: {error}") from error
    weights = {
        name: load.tensor(f"{TOWER}.{name}", *empty.shape, dummy=1.0 if empty.ndim == 1 else None)
        for name, empty in tower.state_dict().items()
    }
    tower.load_state_dict(weights, assign=True)
    tower.encoder.rotary_emb = type(tower.encoder.rotary_emb)(config).to(load.kernels.device)  # computed, not stored
    return tower.eval().requires_grad_(False)
