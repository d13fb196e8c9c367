"""What only a GPU has: CUDA graphs, copy streams, pinned memory and a profiled KV cache.

Where it can, the fallback runs the same code with a stand-in. See also test_device_step.py.
"""

import os

import pytest
import torch
from support.engines import ON_FALLBACK, asking, engine, generate, in_own_process, only_on_fallback
from support.models import tokens
from support.processing import check_processed

from vllm_logits.compute import warmup

needs_gpu = pytest.mark.skipif(ON_FALLBACK, reason="needs a GPU")
ASK = {"prompt": {"dense": True, "top_k": 5}, "output": {"dense": True}, "processed": {"top_k": 5}}
PROFILED = {"worker_cls": "support.profiling.ProfilingWorker"} if ON_FALLBACK else {}
PROMPTS = [tokens(length) for length in (1, 2, 17, 40, 3, 70, 5)]


def test_graphs_drafts_and_overlapped_steps_with_no_wait_and_no_compilation(
    models, oracle, monkeypatch
):
    """Graphs and a drafter reuse the hidden states. On a GPU, vLLM's own monitors raise."""
    draft = {"method": "draft_model", "model": models["llama"], "num_speculative_tokens": 2}
    options = {"speculative_config": draft, "max_num_batched_tokens": 64, "async_scheduling": True}
    if not ON_FALLBACK:
        monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "error")
        monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # so that it is read anew
        options["jit_monitor_mode"] = "error"
    params = asking(ASK, max_tokens=12, temperature=0.8, top_k=20)
    with engine(models["llama"], **options, **PROFILED) as llm:
        graphs = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
        assert (graphs == "NONE") == ON_FALLBACK
        assert tuple(llm.collective_rpc("reserved_at_start")[0]) == (None, ON_FALLBACK)
        llm.collective_rpc("use_small_ring", args=(1 << 16,))
        outputs = generate(llm, PROMPTS, params)
        assert llm.collective_rpc("use_small_ring", args=(1 << 16,))[0] > 2 << 16
    for output in outputs:
        oracle.check(output, ASK)
        check_processed(output, params)


@only_on_fallback
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.wide)])
def test_the_profiling_run_has_a_chunk_and_our_memory_throughout(models, oracle, ranks):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 512, "tensor_parallel_size": ranks}
    with engine(models["llama"], **options, **PROFILED) as llm:
        for calls in llm.collective_rpc("profiled_head_calls"):
            assert list(map(tuple, calls)) == [(4, True), (256, True)]
        assert {trouble for trouble, _ in llm.collective_rpc("reserved_at_start")} == {None}
        oracle.check(generate(llm, [tokens(9)], asking(ASK))[0], ASK)


@in_own_process
def test_if_no_memory_can_be_set_aside_only_logits_fail(models, oracle):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    warmup.held_bytes = lambda *_: 1 << 50
    with engine(models["llama"], enforce_eager=True, **PROFILED) as llm:
        try:
            cause = generate(llm, [tokens(9)], asking(ASK))[0].outputs[0].stop_reason
        except ValueError as error:  # from the check that comes first on a GPU
            cause = str(error)
        assert "no memory could be set aside for logits" in cause
        assert generate(llm, [tokens(9)], asking(None))[0].outputs[0].finish_reason == "length"


@needs_gpu
@pytest.mark.parametrize("is_extensible", [None, pytest.param(False, marks=pytest.mark.wide)])
@in_own_process
def test_a_full_step_fits_beside_a_cache_that_fills_the_gpu(models, is_extensible):
    """At vLLM's own default, with 800 MB of dense rows in a step. Only the ring is pinned."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    options = {"max_model_len": 4200, "max_num_batched_tokens": 4200, "max_num_seqs": 256}
    options |= {} if is_extensible is None else {"enable_extensible_kv_cache": is_extensible}
    options |= {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
    view = {"dense": True, "top_k": 1024, "sample": 4, "max_pool": True}
    asks = [{"prompt": view}] + [{"output": view, "processed": view}] * 255
    params = [asking(ask, temperature=0.8, top_p=0.9) for ask in asks]
    with engine(models["wide"], gpu_memory_utilization=None, enforce_eager=True, **options) as llm:
        first, *others = generate(llm, [tokens(4096)] + [tokens(3)] * 255, params)
    assert {each.outputs[0].finish_reason for each in (first, *others)} == {"length"}
    rows = first.prompt_logits
    assert not rows.dense.is_pinned()
    assert torch.equal(rows.dense.amax(1), rows.top_logits[:, 0])
    torch.testing.assert_close(rows.dense.logsumexp(1), rows.logsumexp)
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] < 1 << 30
