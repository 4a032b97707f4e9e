"""Images in chat messages: the ways to give one, and what is refused."""

import numpy as np
import pytest
from PIL import Image

from tests.diffusion_gemma.tiny import data_url, encoded, picture
from tests.support import tiny_llm
from unmask import errors
from unmask.engine.inputs import images
from unmask.errors import ContextLengthError, MissingExtraError, ParameterError


def image(source):
    return {"type": "image", "image": source}


def url(address, **more):
    return {"type": "image_url", "image_url": {"url": address, **more}}


def chat(llm, *parts):
    return llm.prompts.chat([{"role": "user", "content": list(parts)}])


def digest(llm, part):
    return chat(llm, part).images[0].span.content


def test_a_file_a_picture_and_a_data_url_are_the_same_image(llm, tmp_path):
    path, address = tmp_path / "a photo.jpg", data_url(picture())
    path.write_bytes(encoded(picture()))
    wrapped = "\n".join(address[i : i + 76] for i in range(0, len(address), 76))
    parts = [*map(image, (picture(), path, str(path), address)), url(address, detail="low"), url(wrapped)]
    assert len({digest(llm, part) for part in parts}) == 1
    assert digest(llm, image(picture(1))) != digest(llm, parts[0])


def test_a_file_is_read_as_a_viewer_shows_it(llm):
    upright, grey = picture(), picture().convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: turn it clockwise
    ink = Image.new("RGBA", grey.size)
    ink.putalpha(grey.point(lambda value: 255 * (value < 128)))
    for saved, shown in [
        (encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif), upright),
        (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (encoded(ink), grey.point(lambda value: 255 * (value >= 128))),
        (encoded(upright.quantize(16), "GIF"), upright.quantize(16).convert("RGB")),
    ]:
        assert digest(llm, url(data_url(saved))) == digest(llm, image(shown))


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 3), (3, 500), (5000, 1)])
def test_tiny_and_thin_images_keep_their_colour(llm, size):
    placed = chat(llm, image(Image.new("RGB", size, (10, 20, 30)))).images[0]
    assert placed.patches.view(-1, 3).unique(dim=0).tolist() == [[10, 20, 30]]
    assert len(llm.engine.model.vision.embed(placed)) == placed.span.end - placed.span.start


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (url(data_url(b"not an image")), "damaged"),
        (url(data_url(b"")), "damaged"),
        (url(data_url(encoded(picture())[:900])), "truncated"),
        (url(data_url(encoded(picture(), "PPM"))), "none of PNG"),
        (url("data:image/png;base64,abcde"), "not valid base64"),
        (url("data:image/png,abcd"), "not in base64"),
        (url("http://127.0.0.1/a.png"), "takes a data URL"),
        (url(None), "takes a data URL"),
        (url(data_url(picture()), detail="sharp"), "detail"),
        (image("no/such/file.png"), "not a file"),
        (image(7), "a path, a PIL image or a data URL"),
        (image(Image.new("RGB", (0, 4))), "0 x 4"),
    ],
)
def test_a_bad_image_is_refused_with_its_number_and_cause(llm, part, cause):
    with pytest.raises(ParameterError, match=f"image 2 cannot be used: .*{cause}") as error:
        chat(llm, image(picture()), part)
    assert error.value.param == "messages"


def test_an_image_url_never_opens_a_file(llm, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(encoded(picture()))
    for address in (str(path), path.as_uri()):
        with pytest.raises(ParameterError, match="takes a data URL"):
            chat(llm, url(address))


@pytest.mark.slow
def test_the_limits_are_stated(llm, tmp_path):
    path = tmp_path / "large.png"
    path.write_bytes(bytes(images.MAX_BYTES + 1))
    for part in (image(path), url(data_url(path.read_bytes()))):
        with pytest.raises(ParameterError, match="limit is 20,971,520"):
            chat(llm, part)
    for side in (8001, 14000):
        with pytest.raises(ParameterError, match="64,000,000 pixels"):
            chat(llm, url(data_url(Image.new("1", (side, side)))))
    assert len(chat(llm, *[image(picture())] * 8).images) == 8
    with pytest.raises(ParameterError, match="9 images, and the limit is 8"):
        chat(llm, *[image(picture())] * 9)


def test_image_tokens_count_against_the_context(gemma):
    with pytest.raises(ContextLengthError):
        chat(tiny_llm(gemma, max_model_len=64), image(picture()))


def test_text_cannot_take_an_images_place(llm):
    def places(text):
        content = [{"type": "text", "text": text}, image(picture())]
        return [each.span for each in llm.prompts.chat([{"role": "user", "content": content}]).images]

    assert places("<|image|>") == places("<|other|>") != []


def test_a_model_without_a_tower_refuses_images():
    with pytest.raises(ParameterError, match="only content parts of type 'text'"):
        chat(tiny_llm(), image(picture()))


def test_the_extra_is_named_when_pillow_is_missing(llm, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    with pytest.raises(MissingExtraError, match="vision"):
        chat(llm, image("a.png"))
