import importlib
import os
from pathlib import Path

import pytest

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    TOKENIZERS_PARALLELISM="false",
    # Tiny models gain nothing from threads, whose waiting would starve the other processes.
    OMP_NUM_THREADS="1",
    # Engines that start in a new interpreter import `support.probes`.
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
)
if not importlib.import_module("torch").cuda.device_count():  # torch reads the above
    os.environ.update(LOGITS_DEVICE="cpu", TRITON_INTERPRET="1")
pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from support.models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def oracle(models):
    """transformers on the tiny Llama that most tests use."""
    from support.oracle import Oracle

    return Oracle(models["llama"])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A GPU has room for only one of the engines that tests start with vLLM's defaults."""
    return 2 if os.environ.get("LOGITS_DEVICE") == "cpu" else 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two halves of like length, each with the engines or servers that its tests share."""
    for item in items:
        half = "engine" if item.path.parent.name == "engine" else "rest"
        item.add_marker(pytest.mark.xdist_group(half))
