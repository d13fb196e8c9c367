import gc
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
    # On a GPU, Triton's attention would multiply float32 in TF32, which is 2e-3 off transformers.
    TRITON_F32_DEFAULT="ieee",
    # Or merely asking whether there is a GPU would keep forked engines from using it.
    PYTORCH_NVML_BASED_CUDA_CHECK="1",
    # Tiny models gain nothing from threads, whose waiting would starve the other processes.
    OMP_NUM_THREADS="1",
    # Engines that start in a new interpreter import `support.probes`.
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
)
torch = importlib.import_module("torch")  # which reads the above
if not torch.cuda.device_count():
    os.environ.update(LOGITS_DEVICE="cpu", TRITON_INTERPRET="1")
    # A few of vLLM's helpers would take a minute to compile. `make test-wide` lets them.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
# After a fork torch rebuilds its thread pool on first use, which fails if two threads race to it.
os.register_at_fork(after_in_child=lambda: torch._C.set_num_threads(torch.get_num_threads()))
pytest.register_assert_rewrite("support")
pytest_plugins = [f"fixtures.{name}" for name in ("engines", "servers", "stores", "tokenizers")]


@pytest.fixture(scope="session")
def models(tmp_path_factory, preloaded):
    from support.models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def downloaded():
    from support.models import DISTILGPT2, SMOLLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for name in (SMOLLM, DISTILGPT2):
        AutoTokenizer.from_pretrained(name)
        AutoModelForCausalLM.from_pretrained(name)


@pytest.fixture
def real_models(downloaded, monkeypatch):
    """Keeps vLLM from asking the hub to list a commit's files, which some mirrors cannot do."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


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
    """Tests that share an engine or a server run in one process."""
    shared = {"servers": {"server", "stock", "guarded", "public", "teacher"}, "engine": {"llm"}}
    used = {}
    for item in items:
        used.setdefault(item.path, set()).update(item.fixturenames)
    for item in items:
        groups = (group for group, names in shared.items() if names & used[item.path])
        group = next(groups, f"{item.path.parent.name}-{item.path.stem}")
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def preloaded():
    """Imports once what each forked engine would import again. A GPU must stay untouched here.

    Servers and scripts still start from nothing.
    """
    # vLLM collects garbage nine times as it starts, which takes seconds over all that we import.
    os.register_at_fork(after_in_child=gc.freeze)
    if os.environ.get("LOGITS_DEVICE") == "cpu":
        importlib.import_module("support.engines")
        for name in ("cpu.shm", "cpu_worker", "gpu.model_runner"):
            importlib.import_module(f"vllm.v1.worker.{name}")
        # vLLM would start a new interpreter to inspect each architecture.
        registry = importlib.import_module("vllm.model_executor.models.registry")
        registry._run_in_subprocess = lambda inspect: inspect()
        importlib.import_module("vllm.model_executor.models.transformers")
