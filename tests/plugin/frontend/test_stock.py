"""Requests without logits options get stock behaviour, even on an unsupported vLLM."""

import json
import os
import subprocess
import sys

import pytest
import vllm

from vllm_logits.plugin.compat import versions

# The script imports vLLM once, and runs each case in a fork. No plugin is loaded before the fork.
SCRIPT = """
import gc, json, multiprocessing, os, sys
from vllm import LLM, RequestOutput, SamplingParams
from vllm.model_executor.models import registry

def run(llm, **options):
    params = SamplingParams(max_tokens=8, logprobs=3, prompt_logprobs=2, **options)
    outputs = llm.generate(["a", "a prompt of more than one chunk"], params)
    return [repr((o.prompt_logprobs, o.outputs)) for o in outputs], outputs[0]

# 300 requests are plain. Every eleventh asks for logits, and those with a top_k of 13 fail.
def params_of(i):
    if i % 11:
        return SamplingParams(max_tokens=3, temperature=0, logprobs=1 + i % 3)
    ask = {"output": {"top_k": 13 if i % 2 else 2}}
    return SamplingParams(max_tokens=1, temperature=0, extra_args={"logits": ask})

def main(case):
    if case == "stock":
        os.environ["VLLM_PLUGINS"] = "vllm_logits_cpu"
    if case == "unknown":  # This stands for a vLLM in which a method that we wrap was renamed.
        RequestOutput.merge = RequestOutput.add
        del RequestOutput.add
    llm = LLM(sys.argv[1], max_model_len=64, max_num_batched_tokens=1024, max_num_seqs=400, seed=0,
              long_prefill_token_threshold=16, worker_extension_cls="support.failing.Failing")
    samplings = [{"temperature": 0}, {"top_p": 0.9, "n": 2, "seed": 1}, {}]
    result = {"plain": [run(llm, **options)[0] for options in samplings]}
    try:
        _, output = run(llm, extra_args={"logits": {"prompt": {}}})
        result["asked"] = repr(getattr(output, "prompt_logits", "no plugin"))
    except ValueError as error:
        result["asked"] = str(error)
    result["after"] = run(llm, temperature=0)[0]
    if case != "unknown":
        prompts = [{"prompt_token_ids": [i % 94, i // 94]} for i in range(330)]
        outputs = llm.generate(prompts, list(map(params_of, range(330))))
        choices = [each.outputs[0] for each in outputs]
        result["crowd"] = [repr(choice) for i, choice in enumerate(choices) if i % 11]
        result["reasons"] = [choice.finish_reason for choice in choices[::11]]
    with open(f"{sys.argv[2]}/{case}", "w") as file:
        json.dump(result, file)

# As in conftest.py, these spare vLLM a second interpreter and slow garbage collections.
registry._run_in_subprocess = lambda inspect: inspect()
if os.environ.get("LOGITS_DEVICE") == "cpu":
    import vllm.model_executor.models.transformers
gc.freeze()
assert "vllm_logits.plugin.install" not in sys.modules
for case in ("stock", "known", "unknown"):
    child = multiprocessing.get_context("fork").Process(target=main, args=[case])
    child.start()
    child.join()
    assert child.exitcode == 0, case
"""


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    folder = tmp_path_factory.mktemp("results")
    command = [sys.executable, "-c", SCRIPT, models["llama"], folder]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return {file.name: json.loads(file.read_text()) for file in folder.iterdir()}


@pytest.fixture
def stock(results):
    assert results["stock"]["asked"] == "'no plugin'"
    return results["stock"]


def test_300_plain_requests_are_untouched_by_logits_requests_of_which_some_fail(results, stock):
    result = results["known"]
    assert result["reasons"] == ["length", "error"] * 15
    assert len(result["crowd"]) == 300
    assert result["crowd"] == stock["crowd"]


def test_tokens_and_logprobs_equal_those_with_the_plugin_off(results, stock):
    result = results["known"]
    assert result["asked"].startswith("Logits(rows=1,")
    assert (result["plain"], result["after"]) == (stock["plain"], stock["after"])


def test_without_a_seam_plain_requests_work_and_logits_are_refused(results, stock):
    result = results["unknown"]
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


@pytest.mark.slow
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
