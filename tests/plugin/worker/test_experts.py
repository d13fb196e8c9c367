"""Mixture-of-experts models, and hybrid models that have linear-attention layers."""

import pytest
from support.engines import asking, engine, generate
from support.models import tokens
from support.oracle import Oracle


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "qwen3_5"])
def test_rows_in_chunks_and_after_a_cache_hit(models, name):
    oracle, whole = Oracle(models[name]), {"prompt": {"dense": True}, "output": {"dense": True}}
    late = {"prompt": {"top_k": 5, "start": 140}, "output": {"top_k": 5}}
    with engine(models[name], enable_prefix_caching=True, max_num_batched_tokens=64) as llm:
        first = generate(llm, [tokens(135), tokens(1), tokens(37)], asking(whole))
        # vLLM caches a sliding window or a recurrent state only near the end of a prompt.
        prompt = tokens(135) + tokens(20)
        second, third = generate(llm, [prompt, prompt], [asking(late), asking(whole)])
    for output in (*first, third):
        oracle.check(output, whole)
    oracle.check(second, late)
    assert (second.num_cached_tokens, third.num_cached_tokens) == (128, 0)


def test_a_recurrent_state_that_is_cached_from_within_a_prefill(models):
    """In bfloat16, newer vLLM releases save the state inside the layer, and split no prefill."""
    options = {"dtype": "bfloat16", "enable_prefix_caching": True, "max_num_batched_tokens": 256}
    prompt = tokens(135) + tokens(20)
    with engine(models["qwen3_5"], **options) as llm:
        generate(llm, [tokens(135)], asking(None))
        [late] = generate(llm, [prompt], asking({"prompt": {"dense": True, "start": 130}}))
        [whole] = generate(llm, [prompt], asking({"prompt": {"dense": True}}))
    assert (late.num_cached_tokens, whole.num_cached_tokens) == (128, 0)
    expected = whole.prompt_logits.dense[130:].float()
    assert (late.prompt_logits.dense - expected).abs().max() < 0.03 * expected.abs().max()
