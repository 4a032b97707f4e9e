import pytest

from unmask import LLM


@pytest.fixture(scope="package")
def demo():
    return LLM("demo", device="cpu")
