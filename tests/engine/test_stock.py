"""What does not ask is left alone, even on a vLLM that we do not know."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import vllm

from vllm_logits.plugin import survey, versions

SEAMS = versions.seams()

SCRIPT = """
import json, sys
from vllm import LLM, RequestOutput, SamplingParams

if sys.argv[2] == "unknown":  # stands for a vLLM in which a method that we wrap was renamed
    RequestOutput.merge = RequestOutput.add
    del RequestOutput.add
llm = LLM(sys.argv[1], max_model_len=64, max_num_batched_tokens=16, max_num_seqs=4, seed=0)

def run(**options):
    params = SamplingParams(max_tokens=8, logprobs=3, prompt_logprobs=2, **options)
    outputs = llm.generate(["a", "a prompt of more than one chunk"], params)
    return [repr((o.prompt_logprobs, o.outputs)) for o in outputs], outputs[0]

result = {"plain": [run(temperature=0)[0], run(top_p=0.9, n=2, seed=1)[0], run()[0]]}
try:
    _, output = run(extra_args={"logits": {"prompt": {}}})
    result["asked"] = repr(getattr(output, "prompt_logits", "no plugin"))
except ValueError as error:
    result["asked"] = str(error)
result["after"] = run(temperature=0)[0]
print("RESULT", json.dumps(result))
"""


def run_script(model, vllm_kind="known", plugins=None):
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if plugins:
        env["VLLM_PLUGINS"] = plugins
    command = [sys.executable, "-c", SCRIPT, model, vllm_kind]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.split("RESULT")[1].splitlines()[0])


@pytest.fixture(scope="module")
def stock(models):
    result = run_script(models["llama"], plugins="vllm_logits_cpu")
    assert result["asked"] == "'no plugin'"
    return result


def test_tokens_and_logprobs_equal_those_with_the_plugin_off(models, stock):
    result = run_script(models["llama"])
    assert result["asked"].startswith("Logits(rows=1,")
    assert (result["plain"], result["after"]) == (stock["plain"], stock["after"])


def test_without_a_seam_plain_requests_work_and_logits_are_refused(models, stock):
    result = run_script(models["llama"], "unknown")
    assert "supports vLLM 0.33 to 0.35" in result["asked"]
    assert "lacks RequestOutput.add" in result["asked"]
    assert (result["plain"], result["after"]) == (stock["plain"], stock["after"])


@pytest.mark.parametrize(
    ("file", "old", "new", "lacking"),
    [
        ("v1/core/sched/scheduler.py", "def update_from_output", "def update", "Scheduler.update"),
        ("v1/worker/gpu/model_runner.py", "self, req_id: str) -> bool", "self, i)", "_remove_req"),
        ("v1/worker/gpu/input_batch.py", "cu_num_logits", "bounds", "InputBatch.cu_num_logits"),
        ("v1/worker/gpu/async_utils.py", "class AsyncOutput(", "class Pending(", ".AsyncOutput"),
    ],
)
def test_a_changed_seam_is_noticed_in_modules_not_yet_imported(tmp_path, file, old, new, lacking):
    installed = Path(vllm.__file__).parent
    for seam in SEAMS:
        stem = installed.joinpath(*seam.module.split(".")[1:])
        source = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        (copy := tmp_path / source.relative_to(installed)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    assert survey.missing(SEAMS, tmp_path) == []
    (tmp_path / file).write_text((installed / file).read_text().replace(old, new))
    [found] = survey.missing(SEAMS, tmp_path)
    assert lacking in found


def test_registering_twice_wraps_once():
    from vllm_logits import register

    register()
    wrapped = vllm.RequestOutput.add
    register()
    assert vllm.RequestOutput.add is wrapped
    assert not hasattr(wrapped.__wrapped__, "__wrapped__")


def test_the_package_imports_no_vllm_and_its_kernels_need_only_torch():
    check = """
import sys, torch
absent = ["vllm", "vllm_logits.compute.kernels._native", "safetensors", "httpx2", "orjson"]
absent += ["psutil", "pydantic", "msgspec", "pybase64"]
sys.modules.update(dict.fromkeys(absent))
from vllm_logits import kernels
assert kernels.reduce(torch.eye(2), None, 1).top_ids.tolist() == [[0], [1]]
for name in absent:
    del sys.modules[name]
from vllm_logits import Client, cli
assert "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", check], check=True)
