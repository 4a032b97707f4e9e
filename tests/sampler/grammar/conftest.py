import pytest

from tests.sampler.grammar.support import models


@pytest.fixture(scope="session")
def llm_of(tmp_path_factory):
    return models(tmp_path_factory.mktemp("grammars"))
