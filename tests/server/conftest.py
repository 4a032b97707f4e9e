import warnings

import pytest

from tests.server.support import serving, with_tool_format
from tests.support import tiny_llm


@pytest.fixture(scope="module")
def server():
    with serving() as remote:
        yield remote


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A server whose model has Qwen's thoughts and tool calls."""
    folder = with_tool_format("qwen", tmp_path_factory.mktemp("format") / "model")
    with serving(folder, engine={"max_model_len": 1024}) as remote:
        yield remote


@pytest.fixture(scope="module")
def offline():
    return tiny_llm(num_pages=512)


@pytest.fixture(autouse=True)
def quiet_client():
    """The official client marks plain completions as deprecated."""
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning, "tests.server")
