"""All files agree on the supported vLLM releases, and tools/diff_vllm.py compares two of them."""

import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from support.docs import ROOT

from vllm_logits.integrations import _versions
from vllm_logits.plugin.compat import versions

*OLDER, NEWEST = RELEASES = versions.TESTED.split()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def found(pattern, file):
    return re.findall(pattern, (ROOT / file).read_text())


def specifier(name, requirements):
    [own] = [each for each in map(Requirement, requirements) if each.name == name]
    return own.specifier


def test_they_are_the_five_newest_and_dynamos():
    major, minor = versions.NEWEST
    [pin] = specifier("vllm", PROJECT["dependency-groups"]["dynamo"])
    oldest = min(minor - 4, int(pin.version.split(".")[1]))
    assert [f"{major}.{each}" for each in range(oldest, minor + 1)] == RELEASES


def test_every_file_names_the_same_releases():
    bound = specifier("vllm", PROJECT["project"]["dependencies"])
    assert bound == f">={RELEASES[0]},<0.{versions.NEWEST[1] + 1}"
    assert found(r"vllm==(\S+)", "requirements-cuda.txt") == [f"{NEWEST}.0"]
    assert found(r"VLLM_VERSION=(\S+)", "Dockerfile") == [f"{NEWEST}.0"]
    assert found(r"test-vllm-([\d.]+)", ".github/workflows/release.yml") == OLDER
    assert found(r"official vLLM \((.*?)\)", "README.md") == [versions.SUPPORTED]
    assert found(r"vLLM (.*?) are supported", "docs/vllm-versions.md") == [versions.SUPPORTED]
    for extra, (tool, releases) in _versions.TESTED.items():
        assert specifier(tool, PROJECT["project"]["optional-dependencies"][extra]) == releases


def test_the_oldest_and_the_newest_get_all_the_tests():
    command = ["make", "--dry-run", "test-versions"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    runs = dict(re.findall(r"vllm-([\d.]+)/bin/pytest .*reorder +(.*)", printed))
    assert list(runs) == RELEASES
    assert [release for release, tests in runs.items() if tests == "."] == [RELEASES[0], NEWEST]


@pytest.mark.slow
def test_the_diff_shows_wrapped_methods_replaced_kernels_and_overrides(tmp_path):
    sources = {
        "outputs.py": "class RequestOutput:\n"
        "    def add(self, next_output, aggregate{}): wrapped\n"
        "    def other(self{}): unwrapped\n",
        "v1/worker/gpu/sample/min_p.py": "def _kernel(x{}): replaced\ndef apply_min_p(): _kernel\n",
        "v1/worker/cpu_worker.py": "class CPUWorker:\n    def init_device(self{}): overridden\n",
    }
    for release, more in (("old", ""), ("new", ", more")):
        for name, source in sources.items():
            (file := tmp_path / release / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source.replace("{}", more))
    command = [sys.executable, ROOT / "tools/diff_vllm.py", tmp_path / "old", tmp_path / "new"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    added = re.findall(r"^\+ *def .*more\): (\w+)", printed, re.M)
    assert added == ["wrapped", "overridden", "replaced"]
    assert "new lacks the RequestOutput.add that we know (it now takes more)" in printed
