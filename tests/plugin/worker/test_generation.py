"""Output rows: the logits from which each generated token was drawn."""

import pytest
from support.engines import asking, generate
from support.models import EOS, tokens
from support.oracle import assert_same
from vllm.sampling_params import StructuredOutputsParams

BOTH = {"prompt": {"top_k": 4}, "output": {"dense": True, "top_k": 4, "gather": [9]}}


def test_no_sampling_option_changes_raw_rows(llm, oracle):
    params = asking(
        BOTH,
        max_tokens=8,
        ignore_eos=False,
        temperature=0.5,
        top_p=0.8,
        seed=1,
        repetition_penalty=1.5,
        presence_penalty=1,
        logit_bias={64: 3.0},
        structured_outputs=StructuredOutputsParams(regex="[a-f]{12}"),
    )
    [output] = generate(llm, [tokens(20)], params)
    assert set(output.outputs[0].text) <= set("abcdef")
    assert output.outputs[0].logits.target_ranks.max() > 20  # The grammar overruled the model.
    oracle.check(output, BOTH)


def test_a_greedy_grammar_mask_does_not_reach_raw_rows(llm, oracle):
    """With no other option, vLLM masks the LM head's output in place."""
    grammar = StructuredOutputsParams(choice=["yes", "no"])
    [output] = generate(
        llm, [tokens(5)], asking(BOTH, ignore_eos=False, structured_outputs=grammar)
    )
    assert output.outputs[0].text in ("yes", "no")
    oracle.check(output, BOTH)


def test_rows_equal_tokens_however_generation_ends(llm, oracle):
    [free] = generate(llm, [tokens(6)], asking(None, max_tokens=6))
    third = free.outputs[0].token_ids[2]
    endings = [
        asking(BOTH, max_tokens=6),
        asking(BOTH, max_tokens=6, stop_token_ids=[259, third]),
        asking(BOTH, max_tokens=6, ignore_eos=False, min_tokens=3, logit_bias={EOS: 100}),
        asking(BOTH, max_tokens=6, logit_bias={64: 100}, stop=["aa"]),
    ]
    outputs = generate(llm, [tokens(6)] * 4, endings)
    ends = [(len(c.token_ids), c.finish_reason, c.stop_reason) for o in outputs for c in o.outputs]
    assert ends == [(6, "length", None), (3, "stop", third), (4, "stop", None), (2, "stop", "aa")]
    for output in outputs:
        oracle.check(output, BOTH)


def test_generation_up_to_the_models_length(llm, oracle):
    [output] = generate(llm, [tokens(230)], asking(BOTH, max_tokens=None))
    assert len(output.outputs[0].logits) == 26
    oracle.check(output, BOTH)


@pytest.mark.parametrize("seed", [None, 5])
def test_each_choice_has_its_own_rows_and_the_prompts_are_computed_once(llm, oracle, seed):
    def head_rows(ask):
        llm.collective_rpc("head_rows")
        [output] = generate(llm, [tokens(4)], asking(ask, n=3, temperature=2, seed=seed))
        return output, llm.collective_rpc("head_rows")[0]

    (output, with_logits), (_, without) = head_rows(BOTH), head_rows(None)
    assert len({tuple(choice.token_ids) for choice in output.outputs}) == 3
    oracle.check(output, BOTH)
    assert with_logits - without == 4


def test_each_request_of_a_mixed_batch_equals_its_result_alone(llm, oracle):
    asks = [
        {"prompt": {"dense": True}, "output": {"dense": True}},
        {"prompt": {"top_k": 5, "start": 2}, "output": {"top_k": 2}},
        {"prompt": {"top_k": 5}},
        {"output": {"gather": [7, 3]}},
        None,
        None,
    ]
    params = [asking(ask) for ask in asks]
    params[4] = asking(None, logprobs=3, prompt_logprobs=2)
    prompts = [tokens(3 + 4 * i) for i in range(6)]
    together = generate(llm, prompts, params)
    for output, prompt, own, ask in zip(together, prompts, params, asks, strict=True):
        [alone] = generate(llm, [prompt], own)
        oracle.check(output, ask or {})
        assert output.outputs[0].token_ids == alone.outputs[0].token_ids
        if output.prompt_logits:
            assert_same(output.prompt_logits, alone.prompt_logits, atol=1e-4)
        if output.outputs[0].logits:
            assert_same(output.outputs[0].logits, alone.outputs[0].logits, atol=1e-4)
        if own.logprobs:
            logprob = pytest.approx(alone.outputs[0].cumulative_logprob, abs=1e-4)
            assert output.outputs[0].cumulative_logprob == logprob


def test_stock_logprobs_work_in_the_same_request_and_agree(llm):
    [output] = generate(llm, [tokens(20)], asking(BOTH, logprobs=2, prompt_logprobs=2))
    choice = output.outputs[0]
    pairs = (
        (output.prompt_logits[:-1], output.prompt_logprobs[1:]),
        (choice.logits, choice.logprobs),
    )
    for rows, stock in pairs:
        entries = [at[id_] for at, id_ in zip(stock, rows.target_ids.tolist(), strict=True)]
        logprobs = (rows.target_logits - rows.logsumexp).tolist()
        assert logprobs == pytest.approx([entry.logprob for entry in entries], abs=1e-5)
        assert rows.target_ranks.tolist() == [entry.rank for entry in entries]


def test_the_worker_forgets_a_request_when_vllm_does(llm):
    generate(llm, [tokens(5), tokens(30)], asking(BOTH))
    generate(llm, [tokens(2)], asking(None))
    [(ours, _)] = llm.collective_rpc("held_requests")
    assert ours == []
