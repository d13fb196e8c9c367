"""Replies that are not streamed, over raw HTTP and through the `openai` package."""

import json

import pytest
import safetensors
import torch
from support.engines import asking, engine, generate
from support.models import VOCAB, tokenizer, tokens
from support.oracle import TOLERANCE, assert_same
from support.replies import decode_binary
from support.servers import NAME

from vllm_logits import from_openai
from vllm_logits.protocol import wire

VIEW = {"dense": True, "top_k": 3, "gather": [7, 2], "temperature": 2}
ASK = {"prompt": VIEW, "output": VIEW}
HELLO = [{"role": "user", "content": "Hello"}]
HELLO_IDS = tokenizer().encode("<user>Hello<assistant>")


def decoded(server, **body):
    if body["logits"].get("encoding") == "binary":
        return decode_binary(server.post(**body).content)
    return wire.decode_json(server.json(**body))


@pytest.fixture(scope="module")
def offline(models):
    with engine(models["llama"]) as llm:
        return generate(llm, [tokens(40)], asking(ASK))[0]


@pytest.mark.parametrize("encoding", [None, "base64", "json", "binary"])
def test_each_encoding_gives_the_offline_values(server, offline, encoding):
    ask = ASK | {"encoding": encoding}
    [choice] = decoded(server, prompt=tokens(40), max_tokens=4, logits=ask)["choices"]
    assert_same(choice["prompt_logits"], offline.prompt_logits)
    assert_same(choice["logits"], offline.outputs[0].logits)


@pytest.mark.parametrize("encoding", ["base64", "json", "binary"])
def test_every_choice_of_a_list_of_prompts_has_its_own_rows(server, oracle, encoding):
    prompts = [tokens(1), tokens(20), tokens(5)]
    body = {"prompt": prompts, "n": 2, "temperature": 1, "max_tokens": 3, "return_token_ids": True}
    reply = decoded(server, **body, logits=ASK | {"encoding": encoding})
    assert reply["prompt_token_ids"] == prompts
    assert reply["response_token_ids"] == [choice["token_ids"] for choice in reply["choices"]]
    assert len(reply["choices"]) == 6
    for choice in reply["choices"]:
        prompt = prompts[choice["index"] // 2]
        oracle.check_prompt(choice["prompt_logits"], prompt, VIEW)
        oracle.check_generated(choice["logits"], prompt, choice["token_ids"], VIEW)


def test_chat_through_the_openai_package(server, oracle):
    extra = {"logits": ASK, "return_token_ids": True}
    reply = server.openai.chat.completions.create(
        model=NAME, messages=HELLO, n=2, max_tokens=5, extra_body=extra
    )
    assert reply.prompt_token_ids == HELLO_IDS
    assert "prompt_logits" in reply.model_extra
    oracle.check_prompt(from_openai(reply, "prompt"), HELLO_IDS, VIEW)
    for i, token_ids in enumerate(reply.response_token_ids):
        oracle.check_generated(from_openai(reply, "output", i), HELLO_IDS, token_ids, VIEW)
    with pytest.raises(ValueError, match="Choose one with part"):
        from_openai(reply)


def test_a_binary_reply_is_a_safetensors_file_barely_larger_than_its_tensors(guarded, tmp_path):
    ask = {"prompt": {"dense": True, "dtype": "bfloat16"}, "output": {"top_k": 1}}
    response = guarded.post(prompt=tokens(11), max_tokens=2, logits=ask | {"encoding": "binary"})
    (tmp_path / "reply").write_bytes(response.content)
    with safetensors.safe_open(tmp_path / "reply", "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        reply = json.loads(file.metadata()["response"])
    assert tensors["choices.0.prompt_logits.dense"].shape == (11, 50_000)
    assert tensors["choices.0.logits.top_ids"][:, 0].tolist() == reply["response_token_ids"][0]
    assert reply["usage"]["completion_tokens"] == 2
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert 1e6 < size < len(response.content) <= 1.02 * size


@pytest.mark.parametrize(
    ("body", "prompt", "text"),
    [
        ({"prompt": "Hi!", "logprobs": 1}, [39, 72, 0], ""),
        ({"prompt": "Hi!", "logprobs": 1, "echo": True}, [39, 72, 0], "Hi!"),
        ({"messages": HELLO}, HELLO_IDS, None),
    ],
)
def test_max_tokens_0_scores_the_prompt_and_returns_no_tokens(server, oracle, body, prompt, text):
    reply = server.json(**body, max_tokens=0, logits=ASK)
    oracle.check_prompt(from_openai(reply, "prompt"), prompt, VIEW)
    [choice] = reply["choices"]
    assert from_openai(reply, "output").dense.shape == (0, VOCAB)
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 0)
    if text is None:
        assert not choice["message"]["content"]
    else:
        assert (choice["text"], "".join(choice["logprobs"]["tokens"])) == (text, text)


def test_echo_adds_text_and_logprobs_but_no_rows(server, oracle):
    reply = server.json(prompt="Hi!", max_tokens=2, echo=True, logprobs=0, logits=ASK)
    prompt, output = from_openai(reply, "prompt"), from_openai(reply, "output")
    assert (len(prompt), len(output), reply["choices"][0]["text"][:3]) == (3, 2, "Hi!")
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == 5


def test_ids_of_parts_of_a_character_stay_ids(server, oracle):
    ids = tokenizer().encode("é😀")
    ask = {"prompt": {"top_k": VOCAB}, "output": {"top_k": VOCAB}, "encoding": "json"}
    bias = {ids[2]: 100}  # This is the emoji's first byte, which is not valid UTF-8 alone.
    reply = server.json(prompt="é😀", max_tokens=2, logit_bias=bias, logits=ask)
    assert set(reply["choices"][0]["text"]) <= {"\ufffd"}
    oracle.check_prompt(from_openai(reply, "prompt"), ids, ask["prompt"])
    oracle.check_generated(from_openai(reply, "output"), ids, [ids[2]] * 2, ask["output"])


@pytest.mark.parametrize("body", [{"prompt": tokens(9), "n": 2}, {"messages": HELLO}])
def test_the_predecessors_layout_is_a_nested_list(server, oracle, body):
    reply = server.json(
        **body, max_tokens=1, prompt_logprobs=0, logits={"in_prompt_logprobs": True}
    )
    prompt = body.get("prompt", HELLO_IDS)
    want = oracle.logits(prompt)
    want = torch.cat([want, want[0].log_softmax(0)[prompt[1]].expand(len(prompt), 1)], 1)
    for holder in reply["choices"] if "prompt" in body else [reply]:
        table = torch.tensor(holder["prompt_logprobs"][1][str(prompt[1])]["logprob"])
        torch.testing.assert_close(table, want, rtol=0, atol=TOLERANCE * want.abs().max().item())


def test_the_predecessors_variable_leaves_logprobs_that_it_cannot_fill_alone(guarded):
    [entry] = guarded.json(prompt="Hi", prompt_logprobs=0)["choices"][0]["prompt_logprobs"][
        1
    ].values()
    assert torch.tensor(entry["logprob"]).shape == (2, 50_001)
    echoed = guarded.json(prompt="Hi", echo=True, logprobs=1, max_tokens=0)
    logprob = echoed["choices"][0]["logprobs"]["token_logprobs"][1]
    assert torch.tensor(logprob) == torch.tensor(entry["logprob"][0][-1])  # Compare in float32.


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("ask", "field"),
    [
        ({"output": {"gather": [VOCAB]}}, "logits.output.gather"),
        ({"output": {"gather": [-1]}}, "logits.output.gather[0]"),
        ({"output": {"gather": [[1], [2, 3]]}}, "logits.output.gather[0]"),
        ({"prompt": {"top_k": VOCAB + 1}}, "logits.prompt.top_k"),
        ({"prompt": {"temperature": 0}}, "logits.prompt.temperature"),
        ({"prompt": {"top_k": "5"}}, "logits.prompt.top_k"),
        ({"prompt": {"topk": 5}}, "logits.prompt.topk"),
        ({"prompt": {"start": 99}}, "logits.prompt.start"),
        ({"prompt": {}, "encoding": "xml"}, "logits.encoding"),
        ({"prompt": {}, "encoding": ["json"]}, "logits.encoding"),
        (True, "logits"),
    ],
)
def test_a_bad_option_is_a_400_that_names_it(server, ask, field, stream):
    for body in ({"prompt": [tokens(120), tokens(3)]}, {"messages": HELLO}):
        response = server.post(**body, stream=stream, logits=ask)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, field)
        assert error["message"].startswith(field)
    assert server.is_idle()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_beam_search": True}, "beam search"),
        ({"stream": True, "logits": ASK | {"encoding": "binary"}}, "cannot be binary in a stream"),
        ({"stream": True, "logits": {"in_prompt_logprobs": True}}, "not streamed"),
        ({"logits": None, "vllm_xargs": {"logits": "dense"}}, "only as a top-level field"),
    ],
)
def test_what_cannot_carry_logits_is_refused(server, options, message):
    response = server.post(**{"prompt": "Hi", "logits": ASK} | options)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
