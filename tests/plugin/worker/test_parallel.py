"""Engines with several ranks, under tensor or pipeline parallelism."""

import subprocess
import sys

import pytest
from support.engines import asking, engine, generate, needs_two_ranks
from support.heads import check_rebuilt
from support.models import tokens
from support.oracle import Oracle
from support.processing import check_processed

from vllm_logits import Head

pytestmark = needs_two_ranks
RAW = {"prompt": {"dense": True, "top_k": 2}, "output": {"dense": True}}
ASK = RAW | {"processed": {"top_k": 4}}
PROMPTS = [tokens(length) for length in (1, 17, 40)]


@pytest.mark.parametrize(
    "size", ["tensor_parallel_size", pytest.param("pipeline_parallel_size", marks=pytest.mark.wide)]
)
def test_two_ranks(models, oracle, size):
    params = asking(ASK, max_tokens=6, temperature=0.8, top_k=20, presence_penalty=0.5)
    with engine(models["llama"], **{size: 2}) as llm:
        for output in generate(llm, PROMPTS, params):
            oracle.check(output, ASK)
            check_processed(output, params)

        # With no room to copy the sampler's logits, all ranks must run the LM head again.
        llm.collective_rpc("limit_copies", args=(0,))
        oracle.check(generate(llm, PROMPTS, params)[-1], ASK)

        check_rebuilt(llm, oracle, PROMPTS)

        # Only one rank computes views, so only it fails. It must still take part in the other
        # ranks' calls of the LM head.
        llm.collective_rpc("run_out_of_memory", args=("view",))
        asks = [{"prompt": {"top_k": 13}}, RAW]
        failed, fine = generate(llm, [tokens(3), tokens(30)], list(map(asking, asks)))
        assert failed.outputs[0].finish_reason == "error"
        oracle.check(fine, RAW)

        generate(llm, [tokens(2)], asking(None))
        assert llm.collective_rpc("live_objects") == [[], []]


@pytest.mark.wide
def test_batch_sharded_sampling(models, oracle):
    with engine(models["llama"], tensor_parallel_size=2, enable_batch_sharded_sampling=True) as llm:
        llm.collective_rpc("head_rows")
        generate(llm, PROMPTS, asking(None))
        assert llm.collective_rpc("head_rows") == [0, 0]  # No rank had whole rows.
        for output in generate(llm, PROMPTS, asking(RAW)):
            oracle.check(output, RAW)
        with pytest.raises(ValueError, match="processed is not available with batch-sharded"):
            generate(llm, PROMPTS, asking(ASK))

        llm.collective_rpc("tamper_with_head", args=("one rank's scale",))
        with pytest.raises(ValueError, match="cannot be read: the ranks disagree"):
            Head.from_llm(llm)


@pytest.mark.wide
@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.parametrize("family", ["cohere", "granite", "gemma2", "phi", "tied"])
def test_each_kind_of_head_is_rebuilt_from_two_ranks(models, family, size):
    with engine(models[family], **{size: 2}) as llm:
        check_rebuilt(llm, Oracle(models[family]), PROMPTS)


@pytest.mark.wide
def test_every_rank_gets_its_rows_under_torchrun(models, tmp_path):
    (script := tmp_path / "rank.py").write_text(
        f"""
from support.engines import asking, engine, generate
from support.heads import check_rebuilt
from support.oracle import Oracle
model, ask = {models["llama"]!r}, {RAW!r}
options = dict(tensor_parallel_size=2, distributed_executor_backend="external_launcher", seed=0)
with engine(model, **options) as llm:
    for output in generate(llm, {PROMPTS!r}, asking(ask)):
        Oracle(model).check(output, ask)
    check_rebuilt(llm, Oracle(model), {PROMPTS!r})
print("CHECKED")
"""
    )
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", *launch, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert (done.returncode, done.stdout.count("CHECKED")) == (0, 2), done.stderr
