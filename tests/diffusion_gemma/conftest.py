import pytest

from tests.diffusion_gemma import tiny
from tests.support import tiny_llm


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="session")
def llm(gemma):
    return tiny_llm(gemma, max_model_len=1024, num_pages=512, page_size=4)
