"""The environment of all tests, their markers, and their division between pytest-xdist's workers.

Neither this file nor fixtures/ imports vLLM or transformers until a fixture runs, because the
tests of the kernels must run where only torch, Triton, pytest and hypothesis are installed.
"""

import collections
import gc
import importlib
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import interpreter, marking  # noqa: E402

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    TOKENIZERS_PARALLELISM="false",
    # On a GPU, Triton's attention would multiply float32 in TF32, which is 2e-3 off transformers.
    TRITON_F32_DEFAULT="ieee",
    # Without this, asking whether there is a GPU initialises CUDA, and forked engines then fail.
    PYTORCH_NVML_BASED_CUDA_CHECK="1",
    # Tiny models gain nothing from threads, whose busy waiting would starve the other processes.
    OMP_NUM_THREADS="1",
    # Engines that start in a new interpreter must be able to import `support.probes`.
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
)
# Garbage collection would take a quarter of the time of importing torch and vLLM. It resumes in
# `pytest_collection_finish`.
gc.disable()
torch = importlib.import_module("torch")  # It reads the variables above as it is imported.
if not torch.cuda.device_count():
    os.environ.update(LOGITS_DEVICE="cpu", TRITON_INTERPRET="1")
    # A few of vLLM's helpers would take a minute to compile. `make test-wide` lets them.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    interpreter.speed_up()
# After a fork torch rebuilds its thread pool on first use, which fails if two threads race to it.
os.register_at_fork(after_in_child=lambda: torch._C.set_num_threads(torch.get_num_threads()))

LOG_LEVEL_WAS_SET = "VLLM_LOGGING_LEVEL" in os.environ

pytest_plugins = [
    f"fixtures.{name}" for name in ("models", "engines", "servers", "stores", "tokenizers")
]
# These session fixtures are costly, and give their marker to each test that uses them. All the
# files that use fixtures of one module here run on one worker, so that each is set up once.
COSTLY_FIXTURES = {
    "fixtures.servers": ("engine", {"server", "stock", "guarded", "public", "teacher"}),
    "fixtures.engines": ("engine", {"llm"}),
    "fixtures.stores": ("engine", {"store"}),
    "fixtures.tokenizers": ("slow", {"gpt_oss"}),
}


def pytest_configure(config):
    for marker in (
        "engine: starts an engine or a server; see support/marking.py",
        "slow: starts no engine, but takes too long for `make test-fast`",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A GPU has room for only one of the engines that tests start with vLLM's defaults."""
    return 2 if os.environ.get("LOGITS_DEVICE") == "cpu" else 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks the tests that start an engine, and groups the tests for pytest-xdist."""
    modules_used = collections.defaultdict(set)
    for item in items:
        fixtures = [each[-1].func for each in item._fixtureinfo.name2fixturedefs.values()]
        for module, (marker, names) in COSTLY_FIXTURES.items():
            if any(each.__module__ == module and each.__name__ in names for each in fixtures):
                item.add_marker(marker)
                modules_used[item.path].add(module)
        if any(map(marking.reaches_engine, [item.function, *fixtures])):
            item.add_marker("engine")

    groups = collections.defaultdict(list)
    for item in items:
        shared = (module for module in COSTLY_FIXTURES if module in modules_used[item.path])
        name = next(shared, item.module.__name__)
        item.add_marker(pytest.mark.xdist_group(name))
        groups[name].append(item)
    if hasattr(config, "workerinput"):
        # A free worker takes the next group. With the short groups last, the workers end together.
        longest_first = sorted(groups.values(), key=_count_long_tests, reverse=True)
        items[:] = [item for group in longest_first for item in group]


def _count_long_tests(group):
    return sum(any(map(item.get_closest_marker, ("engine", "slow"))) for item in group)


def pytest_collection_finish():
    gc.freeze()  # Imported modules live to the end, so later collections need not visit them.
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_marked = any(map(item.get_closest_marker, ("engine", "wide")))
    marking.unmarked_test = None if is_marked else item.nodeid


def pytest_runtest_teardown():
    # Importing TRL sets this variable. The servers of later tests would then log only errors, and
    # would start slowly, because support/forkserver.py could not fork them.
    if not LOG_LEVEL_WAS_SET:
        os.environ.pop("VLLM_LOGGING_LEVEL", None)
