"""Bad requests are refused before anything runs, and harm no other request."""

import pytest
from support.engines import asking, generate
from support.models import tokens
from vllm import SamplingParams

from vllm_logits.request import cost
from vllm_logits.request.spec import STAMP

GOOD = {"prompt": {"top_k": 2}}


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        ({"prompt": {"topk": 5}}, r"logits\.prompt\.topk is not an option\. Did you mean top_k"),
        ({"prompt": {"top_k": 265}}, r"logits\.prompt\.top_k is 265, .* has 264 tokens\. Lower"),
        ({"output": {"gather": [1, 264]}}, r"logits\.output\.gather holds the id 264"),
        ({"output": {"gather": [2**70]}}, r"logits\.output\.gather holds the id"),
        ({"prompt": {"start": 5}}, r"logits\.prompt\.start is 5, .* end at 4\. Lower"),
        (
            {"prompt": {"gather": [[1]] * 4}},
            r"logits\.prompt\.gather has 4 lists .* returns 5 rows",
        ),
        ({"prompt": {"gather": [[264]] * 5}}, r"logits\.prompt\.gather holds the id 264"),
        ({"prompt": {"spans": [[3, 6]]}}, r"logits\.prompt\.spans reaches 6, .* has 5 tokens"),
        ({"prompt": {"spans": [[3, 2**70]]}}, r"logits\.prompt\.spans reaches"),
        ({"output": {"sample": 16_000_000}}, r"logits\.output\.sample .* limit is 1,048,576"),
        ({"in_prompt_logprobs": True}, "needs prompt_logprobs"),
        ("dense", "logits must be a mapping"),
    ],
)
def test_one_bad_view_stops_the_call_before_anything_runs(llm, oracle, ask, message):
    bad = asking(GOOD)
    bad.extra_args["logits"] = ask
    llm.collective_rpc("head_rows")
    with pytest.raises(ValueError, match=message):
        generate(llm, [tokens(9), tokens(5)], [asking(GOOD), bad])
    assert llm.collective_rpc("head_rows") == [0]
    [output] = generate(llm, [tokens(9)], asking(GOOD))
    oracle.check(output, GOOD)


def test_a_request_larger_than_the_host(llm):
    ask = {"output": {"gather": [0] * 100_000}}
    with pytest.raises(ValueError, match=r"logits\.output\.gather needs .* lower max_tokens or n"):
        generate(llm, [tokens(5)], asking(ask, max_tokens=250, n=16_000, temperature=1))


def test_a_call_is_measured_as_a_whole(llm, monkeypatch):
    monkeypatch.setattr(cost, "available_bytes", lambda: 40 << 20)
    params = asking({"prompt": {"dense": True}}, max_tokens=1)
    message = r"prompt\.dense needs 60\.4 MiB \(60,000 rows x 264 x float32\).* 40 MiB free.* fewer"
    with pytest.raises(ValueError, match=message):
        generate(llm, [tokens(200)] * 300, params)
    assert not llm.llm_engine.has_unfinished_requests()
    assert len(generate(llm, [tokens(200)], params)[0].prompt_logits) == 200


def test_a_forged_stamp_never_reaches_a_worker(llm):
    params = SamplingParams(max_tokens=1, extra_args={STAMP: {"views": "nonsense"}})
    [output] = generate(llm, [tokens(5)], params)
    assert (len(output.outputs[0].token_ids), output.prompt_logits) == (1, None)
