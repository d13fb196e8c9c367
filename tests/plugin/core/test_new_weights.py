"""Rows follow the weights when those are replaced, with no reset of the prefix cache."""

import os

import pytest
from support.adapters import LORA, adapter
from support.engines import asking, engine, generate, in_own_process, needs_two_ranks
from support.models import tokens
from support.oracle import Oracle
from vllm.lora.request import LoRARequest

from vllm_logits import score

PROMPT = tokens(70)
LATE = {"prompt": {"dense": True, "start": 66}, "output": {"dense": True}}
LAYER = "model.layers.0.mlp.down_proj.weight"


def scaled(model, factor):
    oracle = Oracle(model)
    oracle.model.get_parameter(LAYER).data *= factor
    return oracle


def cached_tokens(llm, oracle, ask=LATE, **options):
    """Checks the rows of one request, and returns how many of its tokens came from the cache."""
    [output] = generate(llm, [PROMPT], asking(ask), **options)
    oracle.check(output, ask)
    return output.num_cached_tokens


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.wide, needs_two_ranks])])
def test_after_reload_weights(models, oracle, tmp_path, ranks):
    (changed := scaled(models["llama"], 3)).model.save_pretrained(tmp_path)
    with engine(models["llama"], tensor_parallel_size=ranks) as llm:
        generate(llm, [PROMPT], asking(None))
        assert cached_tokens(llm, oracle) == 64
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
        [rows] = score(llm, PROMPT[:67], PROMPT[67:])
        expected = changed.logits(PROMPT).log_softmax(1)[range(66, 69), PROMPT[67:]]
        assert rows.target_logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
        assert cached_tokens(llm, changed) == 64
        # A request without logits options is left to vLLM, which reads the old blocks.
        assert generate(llm, [PROMPT], asking(None))[0].num_cached_tokens == 64

        # These are the first weights again, but the cache also has blocks from the changed ones.
        llm.collective_rpc("reload_weights", kwargs={"weights_path": models["llama"]})
        assert [cached_tokens(llm, oracle, {"output": {"dense": True}}) for _ in "ab"] == [0, 64]

        assert llm.reset_prefix_cache()
        generate(llm, [PROMPT], asking(None))
        assert cached_tokens(llm, oracle) == 64


def test_after_a_write_that_no_loader_sees(models, oracle):
    with engine(models["llama"]) as llm:
        generate(llm, [PROMPT], asking(None))
        llm.collective_rpc("scale_layer", args=(2, False))
        assert [cached_tokens(llm, scaled(models["llama"], 2)) for _ in "ab"] == [0, 64]
        llm.collective_rpc("head_rows")  # This call leaves the weights as they are.
        assert cached_tokens(llm, scaled(models["llama"], 2)) == 64

        # As in evolution strategies, the weights change and change back around a plain request.
        assert llm.reset_prefix_cache()
        cached_tokens(llm, scaled(models["llama"], 2))
        llm.collective_rpc("scale_layer", args=(2, False))
        generate(llm, [other := tokens(71)], asking(None))
        llm.collective_rpc("scale_layer", args=(0.5, False))
        scaled(models["llama"], 2).check(generate(llm, [other], asking(LATE))[0], LATE)


@in_own_process
def test_after_a_trainer_in_this_process_loads_one_layer_while_a_request_waits(models, oracle):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with engine(models["llama"]) as llm:
        assert [cached_tokens(llm, oracle) for _ in "ab"] == [0, 64]
        core = llm.llm_engine
        core.add_request("waits", {"prompt_token_ids": PROMPT}, asking(LATE))
        core.model_executor.driver_worker.worker.scale_layer(3, through_loader=True)
        while not (finished := [each for each in core.step() if each.finished]):
            pass
        [output] = finished
        (changed := scaled(models["llama"], 3)).check(output, LATE)
        assert cached_tokens(llm, changed) == 64

        assert llm.collective_rpc("vllm_logits_weights")[0]["checksum"]
        core.model_executor.sleeping_tags.add("weights")  # Reading them would crash a GPU.
        assert llm.collective_rpc("vllm_logits_weights") == [None]


def test_after_an_adapter_is_reloaded(models, oracle, tmp_path):
    def rewritten(seed):
        return adapter(models["llama"], tmp_path, ["q_proj", "v_proj", "down_proj"], seed)

    def in_place():
        return LoRARequest(lora.lora_name, lora.lora_int_id, lora.lora_path, load_inplace=True)

    def twice(adapted, request=None):
        return [cached_tokens(llm, adapted, lora_request=x) for x in (request or lora, lora)]

    lora, adapted = rewritten(1)
    with engine(models["llama"], **LORA) as llm:
        assert (cached_tokens(llm, oracle), twice(adapted)) == (0, [0, 64])
        _, adapted = rewritten(2)
        assert twice(adapted, in_place()) == [0, 64]
        _, adapted = rewritten(3)
        llm.llm_engine.add_lora(in_place())
        assert twice(adapted) == [0, 64]
        _, adapted = rewritten(4)
        llm.llm_engine.remove_lora(lora.lora_int_id)
        assert twice(adapted) == [0, 64]
        _, adapted = rewritten(5)
        llm.collective_rpc("replace_adapter", args=("adapter", 1, lora.lora_path))
        assert twice(adapted) == [0, 64]
        # vLLM delays the reload while an earlier request is using the same adapter.
        _, adapted = rewritten(6)
        params = [asking(None, max_tokens=12), asking(LATE, max_tokens=24)]
        generate(llm, [tokens(2), PROMPT], params, lora_request=[lora, in_place()])
        assert twice(adapted) == [0, 64]
        # A server gives a new id to an adapter that is unloaded and loaded again.
        _, adapted = rewritten(7)
        lora = LoRARequest(lora.lora_name, 2, lora.lora_path)
        assert twice(adapted) == [0, 64]
        assert cached_tokens(llm, oracle) == 64  # The base model's blocks are still valid.
