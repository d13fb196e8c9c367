"""What only a GPU has: CUDA graphs, copy streams, pinned memory and a profiled KV cache."""

import pytest
import torch
from support.engines import ON_FALLBACK, asking, engine, generate
from support.models import tokens
from support.processing import check_processed

needs_gpu = pytest.mark.skipif(ON_FALLBACK, reason="needs a GPU")
ASK = {"prompt": {"dense": True, "top_k": 5}, "output": {"dense": True}, "processed": {"top_k": 5}}
PROMPTS = [tokens(length) for length in (1, 2, 17, 40, 3, 70, 5)]


def test_a_chunk_shows_in_the_profiling_run(models):
    with engine(models["llama"], max_num_seqs=4, max_num_batched_tokens=512) as llm:
        assert llm.collective_rpc("profiled_head_calls") == [[4, 4, 256]]


@needs_gpu
@pytest.mark.parametrize("drafting", [False, True])
def test_cuda_graphs_and_overlapped_steps_without_a_synchronisation(
    models, oracle, monkeypatch, drafting
):
    """Graphs and a drafter reuse the hidden states. vLLM's own check raises at any wait."""
    monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "error")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # so that the variable is read anew
    draft = {"method": "draft_model", "model": models["llama"], "num_speculative_tokens": 2}
    options = {"speculative_config": draft} if drafting else {}
    params = asking(ASK, max_tokens=30, temperature=0.8, top_k=20)
    with engine(
        models["llama"], max_num_batched_tokens=64, async_scheduling=True, **options
    ) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name != "NONE"
        outputs = generate(llm, PROMPTS, params)
    for output in outputs:
        oracle.check(output, ASK)
        check_processed(output, params)


@needs_gpu
def test_large_copies_have_landed_and_results_are_not_pinned(models, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    ask = {"prompt": {"dense": True, "top_k": 1}}
    with engine(models["wide"], max_model_len=2048, max_num_batched_tokens=2048) as llm:
        outputs = generate(llm, [tokens(2000, seed) for seed in range(4)], asking(ask))
    for rows in (output.prompt_logits for output in outputs):
        assert not rows.dense.is_pinned()
        assert torch.equal(rows.dense.amax(1), rows.top_logits[:, 0])
        torch.testing.assert_close(rows.dense.logsumexp(1), rows.logsumexp)


@needs_gpu
def test_the_workspace_fits_beside_a_cache_that_fills_the_gpu(models):
    options = {
        "max_model_len": 4200,
        "max_num_batched_tokens": 4200,
        "gpu_memory_utilization": 0.95,
    }
    with engine(models["wide"], **options) as llm:
        [output] = generate(llm, [tokens(4096)], asking({"prompt": {"dense": True, "top_k": 1024}}))
    assert (output.outputs[0].finish_reason, len(output.prompt_logits)) == ("length", 4096)
