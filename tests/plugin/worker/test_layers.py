"""Residuals and the lens, on real engines, against transformers."""

import os

import pytest
import torch
from support.adapters import LORA, adapter
from support.engines import (
    FIRST_LAYER,
    VLLM,
    asking,
    engine,
    generate,
    in_own_process,
    needs_two_ranks,
    offering,
    only_on_fallback,
)
from support.models import SMOLLM, tokens
from support.oracle import Oracle, assert_same

from vllm_logits import Head, Logits, score

EVERY_VIEW = {"dense": True, "top_k": 3, "gather": [5, 1], "sample": 2, "seed": 1, "max_pool": True}
ON_BACK_END = {"model_impl": "transformers"}
wide = pytest.mark.wide


def both(view):
    return {"prompt": view, "output": view}


def check_all_layers(llm, oracle, prompts):
    """Runs every layer, a lens at each, and plain requests, all in the same steps."""
    layers = list(range(FIRST_LAYER, oracle.model.config.num_hidden_layers + 1))
    asks = [both({"layers": layers[::-1]}), both({"dense": True}), None]
    asks += [both({"lens": layer, "dense": True, "layers": [layer]}) for layer in layers]
    asks += [{"prompt": {"lens": 1, "start": -1, "top_k": 2}, "output": {"lens": -2, "top_k": 2}}]
    own = [prompts[i % len(prompts)] for i in range(len(asks))]
    outputs = generate(llm, own, list(map(asking, asks)))
    for output, ask in zip(outputs, asks, strict=True):
        oracle.check(output, ask or {})
    head, stored = Head.from_llm(llm), outputs[0]
    for layer in (*layers[:: len(layers) // 2], -1):
        view = EVERY_VIEW | {"lens": layer}
        oracle.check_prompt(head.view(stored.prompt_logits, **view), stored.prompt_token_ids, view)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", ON_BACK_END),
        ("qwen3_moe", {}),
        ("qwen3_5", {}),  # It is a hybrid, and its norm adds 1 to its weight.
        ("phi", ON_BACK_END),  # It has a layer norm, with a bias.
        pytest.param("qwen3", {}, marks=wide),
        pytest.param("olmo", {}, marks=wide),
        pytest.param("granite", {} if VLLM >= (0, 32) else ON_BACK_END, marks=wide),
        pytest.param("gpt_oss", {}, marks=wide),
        pytest.param("gemma2", ON_BACK_END, marks=wide),
        pytest.param("mixtral", ON_BACK_END, marks=wide),
        pytest.param("cohere", ON_BACK_END, marks=wide),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_in_chunks_and_after_a_cache_hit(models, family, options):
    oracle = Oracle(model := models[f"deep_{family}"])
    options = options | {"enable_prefix_caching": True, "max_num_batched_tokens": 64}
    late = both({"layers": [-2, 2], "lens": 1, "top_k": 4})
    late["prompt"] = late["prompt"] | {"start": 140}
    with engine(model, **options, **offering()) as llm:
        check_all_layers(llm, oracle, [tokens(135), tokens(1), tokens(7), tokens(2), tokens(3)])
        [output] = generate(llm, [tokens(135) + tokens(20)], asking(late))
    oracle.check(output, late)
    assert output.num_cached_tokens == 128


@wide
@pytest.mark.usefixtures("real_models")
def test_a_real_model():
    with engine(SMOLLM, **offering()) as llm:
        check_all_layers(llm, Oracle(SMOLLM), ["The capital of France is", "Hello"])


@needs_two_ranks
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        pytest.param("llama", ON_BACK_END, marks=wide),
        pytest.param("qwen3_moe", {}, marks=wide),
        pytest.param("qwen3_5", {}, marks=wide),
        pytest.param("qwen3", {"enable_batch_sharded_sampling": True}, marks=wide),
    ],
)
def test_two_tensor_ranks(models, family, options):
    model = models[f"deep_{family}"]
    with engine(model, tensor_parallel_size=2, **options, **offering()) as llm:
        check_all_layers(llm, Oracle(model), [tokens(20), tokens(1), tokens(3)])


@pytest.fixture(scope="module")
def native(models):
    """A native model that offers three layers, with a KV cache so small that it must preempt."""
    options = {"num_gpu_blocks_override": 10, "scheduler_reserve_full_isl": False}
    with engine(models["deep_qwen3"], max_model_len=140, **options, **offering([3, 1, -2])) as llm:
        yield llm, Oracle(models["deep_qwen3"])


def test_preempted_requests_lose_and_double_no_row(native):
    (llm, oracle), ask = native, both({"layers": [11, 1], "lens": 3, "max_pool": True})
    llm.collective_rpc("preemptions")
    prompts = [tokens(length) for length in (10, 12, 14, 90, 45, 70)]
    for output in generate(llm, prompts, asking(ask, max_tokens=40, temperature=0.8)):
        oracle.check(output, ask)
    assert llm.collective_rpc("preemptions")[0] >= 3


@wide
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", ON_BACK_END | {"num_gpu_blocks_override": 10}),
        ("qwen3_moe", {"num_gpu_blocks_override": 10}),
        ("qwen3_5", {"num_gpu_blocks_override": 14, "enable_prefix_caching": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_model_under_preemption(models, family, options):
    model, ask = models[f"deep_{family}"], both({"layers": [-1, 1], "lens": 3, "max_pool": True})
    prompts = [tokens(length) for length in (10, 12, 14, 90, 45, 70)]
    options = options | {"max_model_len": 140, "scheduler_reserve_full_isl": False}
    with engine(model, **options, **offering()) as llm:
        llm.collective_rpc("preemptions")
        outputs = generate(llm, prompts, asking(ask, max_tokens=40, temperature=0.8))
        assert llm.collective_rpc("preemptions")[0] > 0
    for output in outputs:
        Oracle(model).check(output, ask)


def test_a_lens_has_every_view_and_head_view_gives_the_same(native):
    (llm, oracle), ids = native, tokens(30)
    view = EVERY_VIEW | {"lens": -2, "hidden": True, "layers": [3], "temperature": 2}
    view["spans"] = [[2, 5], [20, 30]]
    [direct], [stored] = score(llm, ids, **view), score(llm, ids, layers=[1, 3, 11])
    oracle.check_prompt(direct, ids, view)
    head = Head.from_llm(llm)
    assert_same(head.view(stored, **view), direct, atol=1e-4)
    assert head.view(direct, top_k=1).lens == 11  # Its hidden states are those of the lens.
    with pytest.raises(ValueError, match=r"different views cannot be joined.*lens=3"):
        Logits.concat(head.view(stored, lens=layer) for layer in (1, 3))
    assert (stored.head_id, stored.norm_id) == (head.id, head.norm.id)


def test_choices_windows_and_dtypes(native):
    (llm, oracle), ids = native, tokens(30)
    for rows, choice in zip(
        score(llm, [ids] * 2, [[4], [9]], layers=[3], lens=1), (4, 9), strict=True
    ):
        oracle.check_prompt(rows, [*ids, choice], {"layers": [3], "lens": 1, "spans": [[29, 30]]})
    [rows] = score(llm, ids, layers=[11, 3], window=20, stride=10)
    want = torch.cat([oracle.layers(ids[:20]), oracle.layers(ids[10:])[10:]])[:, [11, 3]]
    torch.testing.assert_close(rows.residuals, want, rtol=0, atol=1e-4)
    views = [{"dtype": "bfloat16"}, {}, {"dtype": "float16", "layers": [1]}]
    half, whole, other = score(llm, [ids[:5]] * 3, views=views, layers=[3, 1])
    torch.testing.assert_close(half.residuals, whole.residuals.bfloat16())
    torch.testing.assert_close(other.residuals, whole.residuals[:, 1:].half())


def test_layers_alone_skip_the_head(native):
    llm, _ = native
    llm.collective_rpc("head_rows")
    score(llm, tokens(12), layers=[1])
    assert llm.collective_rpc("head_rows") == [1]  # vLLM samples one token.


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ({"layers": [1, 2]}, r"layers names layer 2, but this engine offers \[1, 3, 11\].*setting"),
        (
            {"lens": -1},
            "lens names layer 12, but this engine offers",
        ),  # It is tapped, for the check.
        ({"lens": 13}, "names layer 13, but this model has 12 blocks"),
        ({"layers": [-14]}, "names layer -14, but this model has 12 blocks"),
        ({"layers": [11, -2]}, "names layer 11 more than once"),
    ],
)
def test_a_layer_that_is_not_offered(native, view, message):
    with pytest.raises(ValueError, match=message):
        score(native[0], tokens(3), **view)
    with pytest.raises(ValueError, match=message):
        generate(native[0], [tokens(3)], asking({"output": view}))


def test_a_new_final_norm_reaches_the_lens_and_outdates_the_head(models):
    oracle, ids, view = Oracle(models["qwen3"]), tokens(9), {"lens": 1, "dense": True}
    with engine(models["qwen3"], **offering([1])) as llm:
        old = Head.from_llm(llm)
        assert Head.from_llm(llm) is old
        llm.collective_rpc("load_final_norm", args=(2,))
        oracle.model.model.norm.weight.data *= 2
        oracle.check_prompt(score(llm, ids, **view)[0], ids, view)
        [stored] = score(llm, ids, layers=[1])
        oracle.check_prompt(Head.from_llm(llm).view(stored, **view), ids, view)
        with pytest.raises(ValueError, match="from other weights than this head"):
            old.view(stored, **view)

        # A step whose layers lack some tokens fails only the requests that need them.
        llm.collective_rpc("halve_the_layers")
        asks = [{"prompt": {"layers": [1]}}, {"output": view}, both({"dense": True})]
        *failed, fine = generate(llm, [ids, ids[1:], ids[2:]], list(map(asking, asks)))
    assert all("did not give each layer" in each.outputs[0].stop_reason for each in failed)
    oracle.check(fine, asks[-1])


@wide
def test_a_bfloat16_engine_passes_the_check_of_its_norm(models):
    with engine(models["deep_qwen3_5"], dtype="bfloat16", **offering([-1])) as llm:
        lens, real = score(llm, [tokens(20)] * 2, views=[{"lens": -1}, {}], dense=True)
    assert (lens.dense - real.dense).abs().max() <= 0.03 * real.dense.abs().max()


@wide
def test_an_adapter_changes_the_layers(models, tmp_path):
    lora, merged = adapter(models["qwen3"], tmp_path, ["down_proj"])
    ask = both({"layers": [1, 2], "lens": 1, "dense": True})
    with engine(models["qwen3"], **LORA, **offering()) as llm:
        outputs = generate(llm, [tokens(9)] * 2, asking(ask), lora_request=[lora, None])
    merged.check(outputs[0], ask)
    Oracle(models["qwen3"]).check(outputs[1], ask)


@only_on_fallback
@pytest.mark.parametrize("fault", ["a scale after the norm", "a tap after the norm"])
@in_own_process
def test_a_last_layer_that_is_not_the_norms_input_allows_no_lens(models, fault):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    def faulty(*args, **kwargs):
        hidden, layers = forward(*args, **kwargs)
        return (hidden * 1.01, layers) if "scale" in fault else (hidden, [*layers[:-1], hidden])

    forward, Qwen3ForCausalLM.forward = Qwen3ForCausalLM.forward, faulty
    with engine(models["deep_qwen3"], **offering()) as llm:
        with pytest.raises(ValueError, match=r"output\.lens is not available.*last layer does not"):
            generate(llm, [tokens(3)] * 2, [asking(None), asking({"output": {"lens": 1}})])
        [rows] = score(llm, tokens(5), layers=[1])
        Oracle(models["deep_qwen3"]).check_prompt(rows, tokens(5), {"layers": [1]})
        with pytest.raises(ValueError, match="needs the model's final norm"):
            Head.from_llm(llm).view(rows, lens=1)


@only_on_fallback
@in_own_process
def test_a_model_that_has_its_final_norm_in_the_head_has_a_lens(models):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM as Model

    forward, head = Model.forward, Model.compute_logits
    Model.forward = lambda *args, **kw: ((layers := forward(*args, **kw)[1])[-1].clone(), layers)
    Model.compute_logits = lambda model, hidden: head(model, model.model.norm(hidden))
    with engine(models["deep_qwen3"], **offering()) as llm:
        [output] = generate(llm, [tokens(5)], asking(ask := both({"lens": 4, "dense": True})))
    Oracle(models["deep_qwen3"]).check(output, ask)


def test_the_setting_changes_no_token_that_an_engine_samples(models):
    def sampled(**options):
        with engine(models["qwen3"], seed=3, **options) as llm:
            [output] = generate(llm, [tokens(5)], asking(None, temperature=2, max_tokens=8))
        return output.outputs[0].token_ids

    assert sampled(**offering()) == sampled()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma2", {}, 'Gemma2ForCausalLM does not give. Start .* model_impl="transformers"'),
        ("gpt2", {}, "GPT2LMHeadModel does not give. Leave out layers"),
        ("falcon", {}, "FalconForCausalLM does not give. Leave out layers"),
        pytest.param(
            "qwen3",
            {"pipeline_parallel_size": 2},
            "with pipeline parallelism",
            marks=needs_two_ranks,
        ),
        ("qwen3", {"kv_sharing_fast_prefill": True}, "with kv_sharing_fast_prefill"),
        ("qwen3", {"runner": "pooling"}, "from a pooling"),
        ("qwen3", {"hf_overrides": {"hc_mult": 4}}, "several residual streams"),
        ("qwen3", {"hf_overrides": {"attn_res_block_size": 4}}, "several residual streams"),
        ("qwen3", {"hf_overrides": {"kv_lora_rank": 8}} | offering([0]), "names layer 0, which"),
        ("qwen3", offering([1, 3]), "names layer 3, but this model has 2 blocks"),
        ("qwen3", offering("every"), 'must be "all", or a list'),
    ],
)
def test_what_might_be_wrong_is_refused_at_the_start(models, family, options, message):
    with pytest.raises(ValueError, match=rf"additional_config\.logits\.layers .*{message}"):
        engine(models[family], **offering() | options).__enter__()


def test_speculation_is_refused_at_the_start(models):
    draft = {"method": "draft_model", "model": models["qwen3"], "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="layers is not available with speculative decoding"):
        engine(models["qwen3"], speculative_config=draft, **offering()).__enter__()


@in_own_process
def test_a_model_that_inherits_the_interface_without_the_taps(models):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with pytest.raises(ValueError, match="MiMoForCausalLM does not give"):
        engine(models["mimo"], **offering()).__enter__()
