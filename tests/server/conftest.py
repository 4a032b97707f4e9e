import warnings

import pytest

from tests.server.support import serving
from tests.support import tiny_llm


@pytest.fixture(scope="module")
def server():
    with serving() as remote:
        yield remote


@pytest.fixture(scope="module")
def offline():
    return tiny_llm(num_pages=512)


@pytest.fixture(autouse=True)
def quiet_client():
    """The official client marks plain completions as deprecated."""
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning, "tests.server")
