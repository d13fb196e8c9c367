"""The CPU fallback: its stand-ins, its defaults and its refusals."""

import subprocess
import sys

import pytest
import torch
from support.engines import (
    HAS_NGRAM,
    VLLM,
    asking,
    engine,
    generate,
    in_own_process,
    only_on_fallback,
)
from support.models import tokens
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

pytestmark = only_on_fallback


def test_each_stand_in_matches_vllms_kernel_on_live_batches(models):
    sampling = [
        {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
        {"temperature": 0.7, "seed": -(2**40), "min_p": 0.05},
        {"seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
        {"seed": 4, "structured_outputs": StructuredOutputsParams(regex="(ab)+")},
    ]
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    if not HAS_NGRAM:
        speculation = {
            "method": "draft_model",
            "model": models["llama"],
            "num_speculative_tokens": 2,
        }
    for options in ({}, {"speculative_config": speculation}):
        if options and VLLM < (0, 35):  # which first allowed it with speculation
            del sampling[1]["min_p"]
        with engine(models["llama"], max_num_seqs=4, **options) as llm:
            llm.collective_rpc("compare_stand_ins")
            prompts = [tokens(5) * 4, tokens(1), [64, 65] * 9, [64, 65] * 2]
            generate(llm, prompts, [SamplingParams(max_tokens=6, **s) for s in sampling])
            [(calls, differences)] = llm.collective_rpc("stand_in_report")
        assert not differences, "\n".join(differences)
        unused = [name.partition(":")[2] for name, count in calls.items() if not count]
        assert unused == ([] if "min_p" in sampling[1] else ["apply_min_p"])


@in_own_process
def test_a_convolutions_weights_are_not_packed_for_avx512():
    from vllm.model_executor.layers import utils

    from vllm_logits.cpu import stand_ins

    stand_ins.install()
    torch.cpu._is_avx512_bf16_supported = lambda: True
    layer = torch.nn.Conv1d(32, 32, 4, groups=32, dtype=torch.bfloat16)
    before = layer.weight.clone()
    utils.dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    assert torch.equal(layer.weight, before)


def test_sampling_options_have_their_effect(llm, oracle):
    params = asking({"output": {}}, temperature=1, top_k=3, top_p=0.99, max_tokens=40, seed=0)
    [output] = generate(llm, [tokens(3)], params)
    assert set(output.outputs[0].logits.target_ranks.tolist()) == {1, 2, 3}


@pytest.mark.engine
def test_a_script_with_default_arguments_and_no_main_guard(models, tmp_path):
    """It has used torch's threads and imported Triton before vLLM, as real scripts do."""
    (script := tmp_path / "script.py").write_text(
        f"""
import os
os.environ["OMP_NUM_THREADS"] = "2"
import torch, triton.language
torch.randn(2000, 2000).exp().sum()
from vllm import LLM, SamplingParams
ask = dict(logits=dict(prompt=dict()))
params = SamplingParams(logit_bias={{64: 100}}, max_tokens=3, extra_args=ask)
[output] = LLM({models["llama"]!r}).generate("b" * 500, params)
print("RESULT", output.outputs[0].text, len(output.prompt_logits))
"""
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "RESULT aaa 500" in done.stdout


@pytest.mark.parametrize(
    ("family", "options", "feature"),
    [
        ("jamba", {}, "state-space"),
        ("mixtral", {"enable_expert_parallel": True}, "expert parallelism"),
        ("llama", {"quantization": "fp8"}, "quantised models"),
        ("llama", {"kv_cache_dtype": "fp8"}, "KV cache"),
    ],
)
def test_what_it_lacks_is_refused(models, family, options, feature):
    with pytest.raises(ValueError, match=f"CPU fallback .* does not support .*{feature}"):
        engine(models[family], **options).__enter__()


def test_attention_features_that_it_lacks_are_refused():
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    for feature in ({"use_mm_prefix": True}, {"attn_type": "encoder_only"}, {"use_sparse": True}):
        needs = AttentionSelectorConfig(32, torch.float32, "auto", 16, **feature)
        with pytest.raises(ValueError, match="does not support this model's attention"):
            current_platform.get_attn_backend_cls(None, needs)
