"""Checks `processed` rows by applying each sampling stage to the `output` rows independently."""

import pytest
import torch
from support.engines import VLLM, asking, engine, generate, needs_two_ranks
from support.models import tokens
from support.processing import check_processed
from vllm.sampling_params import StructuredOutputsParams as Grammar

from vllm_logits.plugin.frontend import self_check
from vllm_logits.protocol.errors import Code, code_in

ASK = {"output": {"dense": True}, "processed": {"dense": True, "top_k": 3, "gather": [64]}}
LIKES_AB = {"logit_bias": {64: 7.0, 65: 6.5}}
STAGES = {
    "logit bias": {"logit_bias": {3: 2.5, 200: -4.0}},
    "allowed ids": {"allowed_token_ids": [5, 9, 64, 263]},
    "min tokens": {"min_tokens": 5, "ignore_eos": False},
    "bad words": {"bad_words": ["ab", "c"], "temperature": 0} | LIKES_AB,
    "repetition": {"repetition_penalty": 1.7},
    "presence": {"presence_penalty": 1.1},
    "frequency": {"frequency_penalty": 0.6} | LIKES_AB,
    "own processor": {"extra": {"ramp": -0.02}},
    "temperature": {"temperature": 0.3},
    "min-p": {"min_p": 0.1},
    "top-k": {"top_k": 7},
    "top-p": {"top_p": 0.6},
}
EVERY_STAGE = {option: value for stage in STAGES.values() for option, value in stage.items()}
EVERY_STAGE |= {"allowed_token_ids": list(range(40, 264))}
GRAMMARS = [
    ({"regex": "[a-f]{2,4}-[0-9]"}, "[a-f]{2,4}-[0-9]"),
    ({"choice": ["yes", "yet", "no"]}, "yes|yet|no"),
    ({"json": {"enum": [10, 125, True]}}, "10|125|true"),
]


def sampling(options, ask=ASK):
    return asking(ask, **{"temperature": 1, "seed": 7, "max_tokens": 10} | options)


@pytest.mark.parametrize("options", [*STAGES.values(), EVERY_STAGE], ids=[*STAGES, "all"])
def test_each_stage(llm, oracle, options):
    [output] = generate(llm, [tokens(20)], params := sampling(options))
    oracle.check(output, ASK)
    check_processed(output, params)
    choice = output.outputs[0]
    assert not torch.equal(choice.processed_logits.dense, choice.logits.dense)
    [unasked] = generate(llm, [tokens(20)], sampling(options, None))
    assert unasked.outputs[0].token_ids == choice.token_ids


def test_neighbours_in_a_batch_leave_no_mark(llm):
    """The second request's softmax underflows, and the first has nothing to process."""
    stages = [{}, {"temperature": 0.02}, {"temperature": 0}, *STAGES.values()]
    params = [sampling(options) for options in stages]
    outputs = generate(llm, [tokens(1)] * len(stages), params)
    for output, own in zip(outputs, params, strict=True):
        check_processed(output, own)
    untouched = outputs[0].outputs[0]
    assert torch.equal(untouched.processed_logits.dense, untouched.logits.dense)


@pytest.mark.parametrize("backend", ["xgrammar", "guidance"])
def test_grammars_with_penalties_and_a_temperature(models, oracle, backend):
    options = {"temperature": 0.5, "repetition_penalty": 1.3, "presence_penalty": 0.5}
    config = {"backend": backend, "disable_any_whitespace": True}
    with engine(models["llama"], structured_outputs_config=config) as llm:
        for grammar, pattern in GRAMMARS:
            params = sampling(
                options | {"structured_outputs": Grammar(**grammar), "ignore_eos": False}
            )
            [output] = generate(llm, [tokens(6)], params)
            assert output.outputs[0].finish_reason == "stop"
            oracle.check(output, ASK)
            check_processed(output, params, pattern)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.wide, needs_two_ranks])])
def test_rows_have_the_support_that_was_drawn_from_even_with_ties(models, ranks):
    options = {"seed": None, "top_k": 60, "max_tokens": 30}
    with engine(models["llama"], dtype="bfloat16", tensor_parallel_size=ranks) as llm:
        generate(llm, [tokens(1)], sampling(options))  # On a GPU, the engine checks itself first.
        llm.collective_rpc("force_fused_sampler")
        [output] = generate(llm, [tokens(3)], sampling(options))
        with_processed = llm.collective_rpc("draws")
        generate(llm, [tokens(3)], sampling(options, {"output": {}}))
        without = llm.collective_rpc("draws")
    choice = output.outputs[0]
    top = choice.logits.dense.topk(61).values
    assert (top[:, 59] == top[:, 60]).sum() >= 3, "the rows must have ties at the cut"
    for steps in with_processed:
        supports = [support for _, [support] in steps[:30]]
        assert choice.processed_logits.dense.isfinite().tolist() == supports
    assert all(is_fused for steps in without for is_fused, _ in steps)


def test_a_head_that_is_fused_with_its_sampler_gives_output_and_refuses_processed(
    models, oracle, monkeypatch
):
    monkeypatch.setattr(self_check, "is_tested", lambda: False)
    raw = {"prompt": {"dense": True}, "output": {"dense": True}}
    with engine(models["llama"], enforce_eager=True) as llm:
        llm.collective_rpc("fuse_head_and_sampler")
        fine, failed = generate(llm, [tokens(20)] * 2, [asking(raw), asking(ASK)])
    oracle.check(fine, raw)
    assert "Ask for output instead of processed" in failed.outputs[0].stop_reason
    assert code_in(failed.outputs[0].stop_reason) is Code.NO_PROCESSED_ROWS


def test_a_model_state_with_its_own_product(models, oracle):
    """MiniMax-M3, for one, overrides `compute_sample_logits` and may not call the base method."""
    with engine(models["llama"]) as llm:
        llm.collective_rpc("override_sample_logits")
        [output] = generate(llm, [tokens(20)], params := sampling(STAGES["top-k"]))
        oracle.check(output, ASK)
        check_processed(output, params)

        llm.collective_rpc("hide_the_samplers_logits")
        [failed] = generate(llm, [tokens(20)], params)
    assert "sampler does not show the logits" in failed.outputs[0].stop_reason


def test_it_can_be_asked_for_alone(llm):
    [both] = generate(llm, [tokens(5)], sampling(STAGES["top-p"]))
    [alone] = generate(llm, [tokens(5)], sampling(STAGES["top-p"], {"processed": {"dense": True}}))
    assert alone.outputs[0].logits is None
    assert torch.equal(
        alone.outputs[0].processed_logits.dense, both.outputs[0].processed_logits.dense
    )


def test_it_is_float32_whatever_the_batch_needs(models):
    masked = [7] if VLLM >= (0, 35) else []  # 0.35 added the option.
    options = {"masked_token_ids": masked} if masked else {}
    with engine(models["llama"], dtype="bfloat16", **options) as llm:
        [output] = generate(llm, [tokens(5)], asking(ASK))
    raw, processed = output.outputs[0].logits.dense, output.outputs[0].processed_logits.dense
    assert (raw.dtype, processed.dtype) == (torch.bfloat16, torch.float32)
    assert raw.isfinite().all()
    assert torch.equal(
        processed, raw.float().index_fill(1, torch.tensor(masked).long(), -torch.inf)
    )
