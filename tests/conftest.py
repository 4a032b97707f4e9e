"""Settings and fixtures for the whole suite."""

import os
import signal

import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP's threads spin, and would take the other worker's core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a background job, whose children would ignore Ctrl-C too
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests")


def pytest_collection_modifyitems(config, items):
    """Leaves out slow tests and downloads, unless `--slow` is given or the command names their file."""
    named = {(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args}
    kept, left_out = [], []
    for item in items:
        slow = item.get_closest_marker("slow") or "hub_model" in item.fixturenames
        (left_out if slow and not config.getoption("slow") and item.path not in named else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Tests neither read nor change the user's tuned tiles and remembered checks. Downloads stay where they are."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def hub_model():
    """Downloads a model and returns its folder. Skips the test only if the Hub cannot be reached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

    def download(name):
        patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
        try:
            return snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
        except (LocalEntryNotFoundError, OfflineModeIsEnabled) as error:
            pytest.skip(f"the Hub is out of reach, so {name} cannot be downloaded: {type(error).__name__}")

    return download
