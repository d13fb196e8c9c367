"""What does not ask is left alone, even on a vLLM that we do not know."""

import json
import os
import subprocess
import sys

import pytest
import vllm

from vllm_logits.plugin.compat import versions

SCRIPT = """
import json, sys
from vllm import LLM, RequestOutput, SamplingParams

if sys.argv[2] == "unknown":  # stands for a vLLM in which a method that we wrap was renamed
    RequestOutput.merge = RequestOutput.add
    del RequestOutput.add
llm = LLM(sys.argv[1], max_model_len=64, max_num_batched_tokens=1024, max_num_seqs=400, seed=0,
          long_prefill_token_threshold=16, worker_extension_cls="support.failing.Failing")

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

# 300 plain requests. Among them, others ask for logits, and those with a top_k of 13 fail.
def params_of(i):
    if i % 11 or sys.argv[2] == "unknown":
        return SamplingParams(max_tokens=3 if i % 11 else 1, temperature=0, logprobs=1 + i % 3)
    ask = {"output": {"top_k": 13 if i % 2 else 2}}
    return SamplingParams(max_tokens=1, temperature=0, extra_args={"logits": ask})

prompts = [{"prompt_token_ids": [i % 94, i // 94]} for i in range(330)]
choices = [each.outputs[0] for each in llm.generate(prompts, list(map(params_of, range(330))))]
result["crowd"] = [repr(choice) for i, choice in enumerate(choices) if i % 11]
result["reasons"] = [choice.finish_reason for choice in choices[::11]]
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


@pytest.fixture(scope="module")
def result(models):
    return run_script(models["llama"])


def test_300_plain_requests_are_untouched_by_logits_requests_of_which_some_fail(result, stock):
    assert result["reasons"] == ["length", "error"] * 15
    assert len(result["crowd"]) == 300
    assert result["crowd"] == stock["crowd"]


def test_tokens_and_logprobs_equal_those_with_the_plugin_off(result, stock):
    assert result["asked"].startswith("Logits(rows=1,")
    assert (result["plain"], result["after"]) == (stock["plain"], stock["after"])


def test_without_a_seam_plain_requests_work_and_logits_are_refused(models, stock):
    result = run_script(models["llama"], "unknown")
    assert f"supports vLLM {versions.SUPPORTED}" in result["asked"]
    assert "lacks RequestOutput.add" in result["asked"]
    assert (result["plain"], result["after"]) == (stock["plain"], stock["after"])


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
