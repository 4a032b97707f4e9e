"""The image with which a start measures the vision tower's memory."""

import sys

import torch
from PIL import Image

from tests.diffusion_gemma.conftest import gemma  # noqa: F401
from tests.support import tiny_llm


def test_the_largest_image_is_as_large_as_any_and_needs_no_image_processor(gemma, monkeypatch):  # noqa: F811
    vision = tiny_llm(gemma).engine.model.vision
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers.models.gemma4.image_processing_pil_gemma4", None)
        largest = vision.largest()
        embedded = vision.embed(largest)
    _, real = vision.place(Image.new("RGB", (60, 42)), 0)
    assert len(embedded) == largest.span.end - largest.span.start == 70
    assert torch.equal(largest.patches, real.patches) and torch.equal(largest.places, real.places)
