"""The Triton kernels compile, and give way to torch if they are wrong. See also test_kernels.py."""

import json
import os
import subprocess
import sys

import pytest
import torch

from vllm_logits.compute.kernels import cuda

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
USUAL = [["bfloat16", 151_936, 128], ["float16", 128_256, 20], ["float32", 151_936, 0]]
LARGEST = [["bfloat16", 262_144, 1024], ["float32", 262_144, 512], ["float32", 50_257, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90"])
@pytest.mark.parametrize("problems", [USUAL, pytest.param(LARGEST, marks=pytest.mark.wide)])
def test_they_compile(architecture, problems, tmp_path):
    command = [sys.executable, "-m", "support.compiling", architecture, json.dumps(problems)]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = list(map(json.loads, subprocess.check_output(command, env=env).splitlines()))
    assert {each["kernel"] for each in built} == {
        "sweep",
        "finish",
        "select",
        "pick",
        "descend",
        "raise_peaks",
    }
    assert {each["target"] for each in built} == {architecture}
    if problems is USUAL:
        assert not any(each["stack"] for each in built), "registers spilled"
        assert all(each["wide_loads"] for each in built if each["kernel"] == "sweep")


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(cuda, "_verdicts", {})


def test_they_pass_their_check_once(unchecked, monkeypatch):
    assert cuda.is_verified(DEVICE, torch.bfloat16, 9000, 20)
    monkeypatch.setattr(cuda, "reduce", None)
    assert cuda.is_verified(DEVICE, torch.bfloat16, 9000, 20)


@pytest.mark.parametrize("array", ["entropy", "top_ids"])
def test_a_mismatch_gives_way_to_torch_with_a_warning(unchecked, monkeypatch, array):
    def wrong(*arguments, right=cuda.reduce):
        result = right(*arguments)
        getattr(result, array)[0] += 1
        return result

    monkeypatch.setattr(cuda, "reduce", wrong)
    with pytest.warns(RuntimeWarning, match=f"slower torch kernel.*their {array} differ"):
        assert not cuda.is_verified(DEVICE, torch.float32, 300, 5)
    assert not cuda.is_verified(DEVICE, torch.float16, 300, 0)


def test_a_monitor_that_forbids_compiling_rules_out_only_that_shape(unchecked, monkeypatch):
    def forbidden(*_):
        raise RuntimeError("compiled after start-up")

    assert cuda.is_verified(DEVICE, torch.float32, 300, 5)
    monkeypatch.setattr(cuda, "_launch", forbidden)
    with pytest.warns(RuntimeWarning, match="compiled after start-up"):
        assert not cuda.is_verified(DEVICE, torch.float16, 300, 5)
    assert cuda.is_verified(DEVICE, torch.float32, 300, 5)


def test_a_missing_triton_gives_way_too(unchecked, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_logits.compute.kernels.triton_kernels", None)
    with pytest.warns(RuntimeWarning, match="ModuleNotFoundError"):
        assert not cuda.is_verified(DEVICE, torch.float32, 300, 5)
