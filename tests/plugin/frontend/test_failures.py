"""When rows cannot be computed or delivered, only the requests that wanted them fail."""

import os

import pytest
from support.engines import asking, engine, generate, in_own_process
from support.models import tokens

from vllm_logits import from_output
from vllm_logits.plugin.ipc import carrier
from vllm_logits.protocol.errors import Code, code_in

FINE = {"prompt": {"dense": True}, "output": {"top_k": 2}}


def pass_the_self_check(llm):
    """On a GPU, the first request for logits runs it, and it would meet the failures instead."""
    generate(llm, [tokens(5)], asking(FINE))


def test_running_out_of_memory_in_the_worker(models, oracle):
    cases = [
        ({"prompt": {"top_k": 13}}, 30),
        ({"output": {"top_k": 13}}, 2),
        ({"processed": {"top_k": 13}}, 2),
        ({"prompt": {"gather": [1]}}, 13),
    ]
    with engine(models["llama"], max_num_batched_tokens=64) as llm:
        for where in ("view", "compute_logits"):
            llm.collective_rpc("run_out_of_memory", args=(where,))
        for ask, length in cases:
            params = [asking(ask, max_tokens=200), asking(FINE), asking(None)]
            failed, fine, plain = generate(llm, [tokens(length), tokens(9), tokens(9)], params)
            [choice] = failed.outputs
            assert (choice.finish_reason, choice.token_ids) == ("error", [])
            assert f"{next(iter(ask))} rows raised OutOfMemoryError" in choice.stop_reason
            assert code_in(choice.stop_reason) is Code.ROWS_FAILED
            oracle.check(fine, FINE)
            assert plain.outputs[0].token_ids == fine.outputs[0].token_ids
        assert llm.collective_rpc("live_objects") == [[]]
        llm.collective_rpc("forget_no_request")  # This shows that the probe can find a leak.
        generate(llm, [tokens(9)], asking(FINE))
        generate(llm, [tokens(9)], asking(None))
        assert llm.collective_rpc("live_objects") == [["LogitsRequest"]]


@pytest.mark.parametrize("part", ["prompt", "output", "processed"])
@pytest.mark.parametrize("where", ["rows", "table", "results"])
def test_any_allocation_may_fail(llm, oracle, where, part):
    pass_the_self_check(llm)
    llm.collective_rpc("fail_to_allocate", args=(where,))
    failed, plain = generate(llm, [tokens(5)] * 2, [asking({part: {}}), asking(None)])
    assert (failed.outputs[0].finish_reason, plain.outputs[0].finish_reason) == ("error", "length")
    with pytest.raises(RuntimeError, match=f"{part} rows raised OutOfMemoryError"):
        from_output(failed)
    oracle.check(generate(llm, [tokens(5)], asking(FINE))[0], FINE)


@pytest.mark.parametrize("damage", ["header", "buffer"])
def test_a_packet_that_the_front_cannot_read(llm, oracle, monkeypatch, damage):
    def receive_damaged(output, receive=carrier._open):
        if damage == "header":
            output.kv_transfer_params["header"] = b"?"
        else:
            output.routed_experts = output.routed_experts[:3]
        return receive(output)

    pass_the_self_check(llm)
    with monkeypatch.context() as patch:
        patch.setattr(carrier, "_open", receive_damaged)
        failed, plain = generate(llm, [tokens(5)] * 2, [asking({"prompt": {}}), asking(None)])
    assert (failed.outputs[0].finish_reason, plain.outputs[0].finish_reason) == ("error", "length")
    oracle.check(generate(llm, [tokens(5)], asking(FINE))[0], FINE)


@in_own_process
def test_a_worker_without_the_plugin_is_an_error_and_never_silence(models):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with engine(models["llama"]) as llm:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        pass_the_self_check(llm)
        GPUModelRunner.sample = GPUModelRunner.sample.__wrapped__
        for part in ("prompt", "output"):
            outputs = generate(llm, [tokens(5)] * 2, [asking({part: {}}), asking(None)])
            failed, plain = (output.outputs[0] for output in outputs)
            assert f"tokens without their {part} rows" in failed.stop_reason
            assert (failed.finish_reason, plain.finish_reason) == ("error", "length")
