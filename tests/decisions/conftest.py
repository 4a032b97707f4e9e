import pytest

from tests.diffusion_gemma import tiny
from tests.support import tiny_llm


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """The tiny DiffusionGemma, with a token each for yes and no."""
    folder = tiny.build(tmp_path_factory.mktemp("gemma"), vocab_size=288, max_position_embeddings=4096)
    tiny.byte_tokenizer(tiny.SPECIAL, ordinary=("yes", "no")).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def llm(gemma):
    return tiny_llm(gemma, max_model_len=4096, num_pages=1024)
