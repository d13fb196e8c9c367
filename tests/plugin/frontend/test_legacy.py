"""Scripts for version 0.1, a fork of vLLM, still find their logits in `prompt_logprobs`."""

import pytest
import torch
from support.engines import asking, generate
from support.models import VOCAB, tokens
from support.oracle import TOLERANCE
from vllm import SamplingParams


def check_table(output, oracle):
    prompt = output.prompt_token_ids
    entries = output.prompt_logprobs[1]
    assert next(iter(entries)) == prompt[1]
    table, want = entries[prompt[1]].logprob, oracle.logits(prompt)
    assert (table.shape, table.dtype) == ((len(prompt), VOCAB + 1), torch.float32)
    logprob = want[0].log_softmax(0)[prompt[1]].expand(len(prompt), 1)
    atol = TOLERANCE * want.abs().max().item()
    torch.testing.assert_close(table, torch.cat([want, logprob], 1), rtol=0, atol=atol)
    assert all(type(e.logprob) is float for at in output.prompt_logprobs[2:] for e in at.values())


def test_one_variable_is_enough(llm, oracle, monkeypatch):
    monkeypatch.setenv("LOGITS_IN_PROMPT_LOGPROBS", "1")
    params = SamplingParams(prompt_logprobs=1, temperature=0.5, max_tokens=2, n=2)
    one_token, *others = generate(llm, [tokens(1), tokens(2), tokens(40), tokens(7)], params)
    for output in others:
        check_table(output, oracle)
    assert one_token.prompt_logprobs == [None]
    oracle.check_prompt(one_token.prompt_logits, tokens(1), {"dense": True})
    [plain] = generate(llm, [tokens(5)], SamplingParams(max_tokens=1))
    assert plain.prompt_logits is None


def test_the_flag_works_beside_a_view_of_ones_own(llm, oracle):
    ask = {"prompt": {"top_k": 2, "start": 30}, "in_prompt_logprobs": True}
    [output] = generate(llm, [tokens(40)], asking(ask, prompt_logprobs=0))
    check_table(output, oracle)
    oracle.check(output, ask)


@pytest.mark.parametrize("option", [{"flat_logprobs": True}, {"prompt_logprob_start": 2}])
def test_options_that_leave_no_place_for_the_table_are_refused(llm, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        generate(
            llm, [tokens(9)], asking({"in_prompt_logprobs": True}, prompt_logprobs=0, **option)
        )
