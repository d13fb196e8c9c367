"""Compares our server's replies with those of stock vLLM."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import NAME

from vllm_logits import Client, ServerError, from_openai

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = [
    {"prompt": ["Hi", "there"], "n": 2, "temperature": 1, "seed": 0},
    {"prompt": "Hi", "echo": True, "logprobs": 2},
    {"prompt": "Hi", "logprobs": 0},
    {"messages": HELLO, "logprobs": True, "top_logprobs": 0},
    {"messages": HELLO, "top_logprobs": 2},
    {"messages": HELLO, "max_tokens": 0},
]


def comparable(value):
    if isinstance(value, dict):
        varying = ("id", "created", "system_fingerprint")
        return {key: comparable(item) for key, item in value.items() if key not in varying}
    if isinstance(value, list):
        return list(map(comparable, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("body", BODIES)
def test_a_request_without_logits_gets_stocks_reply(server, stock, body):
    ours, theirs = (each.post(**{"max_tokens": 4} | body) for each in (server, stock))
    assert (ours.status_code, ours.headers.keys()) == (theirs.status_code, theirs.headers.keys())
    assert comparable(ours.json()) == comparable(theirs.json())


@pytest.mark.parametrize("body", [{"prompt": "Hi"}, {"messages": HELLO, "return_token_ids": True}])
def test_a_stream_without_logits_is_stocks(server, stock, body):
    ours, theirs = (each.chunks(**body, max_tokens=1) for each in (server, stock))
    assert comparable(ours) == comparable(theirs)


@pytest.mark.parametrize("body", BODIES[:5])
def test_logits_change_nothing_else_in_a_reply(server, stock, body):
    ours = server.post(**body, max_tokens=4, logits={"output": {}}).json()
    for choice in ours.get("choices", ()):
        del choice["logits"]
    assert comparable(ours) == comparable(stock.post(**body, max_tokens=4).json())


def test_300_plain_requests_are_untouched_by_logits_requests_of_which_some_fail(public, stock):
    """vLLM's front end reads a step's outputs in slices of 128, and finds logprobs by index."""
    body = {"prompt": [[i % 94, i // 94] for i in range(300)], "logprobs": 2, "max_tokens": 12}
    body |= {"ignore_eos": True, "return_tokens_as_token_ids": True}

    def ask_until_done(top_k):
        statuses = []
        while not plain.done():
            ask = {"output": {"top_k": top_k}}
            statuses.append(public.post(prompt="Hi", max_tokens=2, logits=ask).status_code)
        return statuses

    with ThreadPoolExecutor(3) as pool:
        plain = pool.submit(public.json, **body)
        fine, failed = pool.map(ask_until_done, (2, 13))
    assert (set(fine), set(failed)) == ({200}, {500})
    assert comparable(plain.result()) == comparable(stock.json(**body))


def test_logprobs_0_and_top_logprobs_alone(server):
    ask = {"logits": {"output": {}}, "max_tokens": 2}
    logprobs = server.json(prompt="Hi", logprobs=0, **ask)["choices"][0]["logprobs"]
    assert [list(top.values()) for top in logprobs["top_logprobs"]] == [
        [logprob] for logprob in logprobs["token_logprobs"]
    ]
    refused = server.post(messages=HELLO, top_logprobs=2, **ask)
    assert refused.status_code == 400
    assert "`logprobs` must be set to true" in refused.text


@pytest.mark.parametrize("body", [{"prompt": "Hi"}, {"messages": HELLO}])
def test_return_token_ids_adds_two_fields(server, stock, body):
    body = body | {"return_token_ids": True, "max_tokens": 3, "n": 2, "temperature": 1, "seed": 0}
    ours, theirs = server.json(**body), stock.json(**body)
    prompt_ids = theirs.get("prompt_token_ids") or theirs["choices"][0]["prompt_token_ids"]
    response_ids = [choice["token_ids"] for choice in theirs["choices"]]
    added = {"prompt_token_ids": prompt_ids, "response_token_ids": response_ids}
    assert comparable(ours) == comparable(theirs | added)


def test_the_setting_gives_ids_to_clients_that_send_no_flag(guarded):
    chat = guarded.json(messages=HELLO, max_tokens=3, ignore_eos=True)
    assert (len(chat["prompt_token_ids"]), len(chat["response_token_ids"][0])) == (7, 3)
    echoed = guarded.json(prompt="Hi", max_tokens=1, echo=True)
    assert (echoed["prompt_token_ids"], echoed["choices"][0]["text"][:2]) == ([39, 72], "Hi")
    chunks = guarded.chunks(messages=HELLO, max_tokens=3, ignore_eos=True)
    streamed = [id_ for chunk in chunks for id_ in chunk["choices"][0].get("token_ids") or ()]
    assert [streamed] == chat["response_token_ids"]


def test_a_server_without_the_plugin_is_a_clear_error(stock):
    ask = {"output": {}}
    response = stock.openai.completions.create(model=NAME, prompt="Hi", extra_body={"logits": ask})
    with Client(stock.url) as client:
        for call in (
            lambda: client.score("Hi"),
            lambda: client.generate("Hi", {"prompt": {}}, max_tokens=0),
            lambda: client.chat(HELLO, ask, max_tokens=1),
            lambda: next(client.stream("Hi", ask)),
            lambda: from_openai(response),
        ):
            with pytest.raises(ServerError, match="Install vllm-logits where the server runs"):
                call()
