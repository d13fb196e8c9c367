"""Tests what only a GPU has: CUDA graphs, copy streams, pinned memory and a profiled KV cache.

Where it can, the fallback runs the same code with a stand-in. See also test_device_step.py.
"""

import functools
import os
from unittest import mock

import pytest
import torch
from support.engines import (
    FIRST_LAYER,
    ON_FALLBACK,
    asking,
    engine,
    generate,
    in_own_process,
    offering,
    only_on_fallback,
)
from support.models import tokens
from support.oracle import Oracle
from support.processing import check_processed

from vllm_logits.plugin.worker import reserve

needs_gpu = pytest.mark.skipif(ON_FALLBACK, reason="needs a GPU")
ASK = {"prompt": {"dense": True, "top_k": 5}, "output": {"dense": True}, "processed": {"top_k": 5}}
PROFILED = {"worker_cls": "support.profiling.ProfilingWorker"} if ON_FALLBACK else {}
PROMPTS = [tokens(length) for length in (1, 2, 17, 40, 3, 70, 5)]


def test_graphs_drafts_and_overlapped_steps_with_no_wait_and_no_compilation(
    models, oracle, monkeypatch
):
    """Graphs and a draft model reuse the hidden states. On a GPU, a sync or a JIT would raise."""
    draft = {"method": "draft_model", "model": models["llama"], "num_speculative_tokens": 2}
    options = {"speculative_config": draft, "max_num_batched_tokens": 64, "async_scheduling": True}
    if not ON_FALLBACK:
        monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "error")
        monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # A new process reads it anew.
        options["jit_monitor_mode"] = "error"
    params = asking(ASK, max_tokens=12, temperature=0.8, top_k=20)
    with engine(models["llama"], **options) as llm:
        graphs = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
        assert (graphs == "NONE") == ON_FALLBACK
        llm.collective_rpc("use_small_ring", args=(1 << 16,))
        outputs = generate(llm, PROMPTS, params)
        assert llm.collective_rpc("use_small_ring", args=(1 << 16,))[0] > 2 << 16
    for output in outputs:
        oracle.check(output, ASK)
        check_processed(output, params)


@pytest.mark.parametrize("family", ["qwen3", pytest.param("llama", marks=needs_gpu)])
def test_layers_and_a_lens_under_graphs_with_no_wait(models, family, monkeypatch):
    """A graph reuses its buffers of layers, and a fused norm may write over its input."""
    if not ON_FALLBACK:
        monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "error")
        monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    view = {"layers": [2, FIRST_LAYER], "lens": 1, "dense": True}
    ask, options = {"prompt": view, "output": view}, {"max_num_batched_tokens": 64}
    with engine(models[family], async_scheduling=True, **options, **offering()) as llm:
        graphs = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
        assert (graphs == "NONE") == ON_FALLBACK
        llm.collective_rpc("use_small_ring", args=(1 << 16,))
        outputs = generate(llm, PROMPTS, asking(ask, max_tokens=12))
    for output in outputs:
        Oracle(models[family]).check(output, ask)


def test_a_head_that_reuses_its_buffer_while_copies_end_late(models, oracle):
    """The raw rows of a step are first copied, and then come from a second run of the head."""
    params = asking(ASK, max_tokens=12, temperature=0.8, top_k=20)
    with engine(models["llama"], enforce_eager=True, async_scheduling=True) as llm:
        llm.collective_rpc("reuse_the_heads_buffer")
        llm.collective_rpc("use_small_ring", args=(1 << 20,))
        outputs = generate(llm, PROMPTS, params)
        llm.collective_rpc("limit_copies", args=(0,))
        outputs += generate(llm, PROMPTS, params)
    for output in outputs:
        oracle.check(output, ASK)
        check_processed(output, params)


@only_on_fallback
def test_an_engine_that_nobody_asks_only_holds_memory_through_the_profiling_run(
    models, oracle, monkeypatch
):
    monkeypatch.setattr(reserve, "is_on_cpu", lambda _: False)
    with engine(models["llama"], max_num_seqs=4, max_num_batched_tokens=512, **PROFILED) as llm:
        [[(rows, held)]] = llm.collective_rpc("profiled_head_calls")
        assert rows == 4  # The only call is vLLM's own.
        assert 0 < held <= 1 << 30
        generate(llm, [tokens(9)], asking(None))
        assert llm.collective_rpc("has_worked_for_logits") == [False]
        oracle.check(generate(llm, [tokens(9)], asking(ASK))[0], ASK)


@pytest.mark.parametrize("cause", ["our share", pytest.param("the cache", marks=only_on_fallback)])
@in_own_process
def test_an_engine_that_runs_out_of_memory_names_our_share_and_the_setting(models, cause):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    reserve.is_on_cpu = lambda _: False
    if cause == "our share":
        reserve.budget.needed_bytes = lambda *_: 1 << 50
    else:
        from support.profiling import ProfilingWorker

        ProfilingWorker._default_cache_bytes = lambda _: 1 << 12
    ours = r"(?s)memory.*vllm-logits reserves [\d.,]+ .iB of each GPU's memory.*max_gpu_bytes"
    with pytest.raises((RuntimeError, ValueError), match=ours):
        engine(models["llama"], enforce_eager=True, **PROFILED).__enter__()


@in_own_process
def test_a_startup_plan_is_reused_only_with_the_same_share(models):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker import startup_plan

    config = EngineArgs(models["llama"]).create_engine_config()
    startup_plan.current_platform = mock.Mock(
        **{f"get_device_{fact}.return_value": "" for fact in ("name", "capability", "total_memory")}
    )
    key = functools.partial(startup_plan.compute_plan_fingerprint, config, 0, 1)
    stocks = startup_plan.compute_plan_fingerprint.__wrapped__(config, 0, 1)
    reserve.is_on_cpu = lambda _: True
    assert key() == stocks
    reserve.is_on_cpu = lambda _: False
    assert key() == key() != stocks


@needs_gpu
@pytest.mark.parametrize("is_extensible", [None, pytest.param(False, marks=pytest.mark.wide)])
@in_own_process
def test_a_full_step_fits_beside_a_cache_that_fills_the_gpu(models, is_extensible):
    """One step has 800 MB of dense rows, at vLLM's default `gpu_memory_utilization`."""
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
