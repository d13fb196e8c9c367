"""Reading Dynamo's replies, from one that a real front end gave. See also `plugin/dynamo/`."""

import json

import pytest
from support.docs import ROOT

from vllm_logits import Client, ServerError, from_openai


@pytest.fixture
def reply():
    return json.loads((ROOT / "tests/data/dynamo-reply-v1.json").read_text())


def test_a_reply_of_format_version_1_opens(reply):
    prompt, output = from_openai(reply, "prompt"), from_openai(reply, "output")
    assert prompt.target_ids.tolist() == [
        *reply["nvext"]["engine_data"]["prompt_token_ids"][1:],
        -100,
    ]
    assert output.target_ids.tolist() == reply["nvext"]["completion_token_ids"]
    assert output.top_ids[:, 0].tolist() == output.target_ids.tolist()  # it was greedy
    assert prompt.top_logits[-1].tolist() == pytest.approx(output.top_logits[0].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda nvext: nvext["completion_token_ids"].append(1), "3 came for 4 tokens"),
        (lambda nvext: nvext["engine_data"].pop("logits"), r"worker \d+ sent no logits"),
        (lambda nvext: nvext["engine_data"]["logits"].update(format_version=2), "Upgrade"),
        (lambda nvext: nvext["engine_data"]["logits"]["choices"][0].update(start=2), "from 2 on"),
        (
            lambda nvext: nvext["engine_data"]["logits"]["choices"][0].update(finish_reason=None),
            "choice 0 lacks its last",
        ),
    ],
)
def test_a_reply_with_missing_rows_is_an_error(reply, change, cause):
    change(reply["nvext"])
    with pytest.raises(ServerError, match=cause):
        from_openai(reply, "output")


@pytest.mark.parametrize("usage", ["kept", "absent, as in one chunk of a stream"])
def test_an_abort_that_the_front_end_calls_a_stop_is_an_error(reply, usage):
    reply["nvext"]["engine_data"]["logits"]["choices"][0]["finish_reason"] = "abort"
    if usage != "kept":
        del reply["usage"]
    with pytest.raises(ServerError, match="aborted the request"):
        from_openai(reply, "prompt")


def test_an_unknown_front_end_is_refused():
    with pytest.raises(ValueError, match='"vllm" or "dynamo"'):
        Client("http://localhost:8000", frontend="Dynamo")
