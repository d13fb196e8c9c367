"""Limits, keys, hidden reasoning, and readers that stall or leave."""

import time

import httpx2
import pytest
from support.models import tokens
from support.servers import NAME, unread, wait_until

from vllm_logits import Client

HELLO = [{"role": "user", "content": "Hello"}]
DENSE = {"prompt": {"dense": True}}
LARGE = {"prompt": tokens(200), "max_tokens": 1, "logits": DENSE}  # Its reply has 51 MiB of base64.


def refusals(server, reason):
    return server.metric(f'vllm_logits_refusals_total{{reason="{reason}"}}')


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            {"logits": DENSE | {"encoding": "json"}},
            "prompt.dense needs 19.1 MiB (100 rows x 50,000",
        ),
        ({"logits": DENSE, "n": 3}, "(300 rows"),
        ({"logits": DENSE, "prompt": [tokens(100)] * 3}, "(300 rows"),
        (
            {"logits": {"output": {"dense": True}}, "max_tokens": 150, "n": 2},
            "lower max_tokens or n",
        ),
    ],
)
def test_a_reply_that_could_pass_the_limit_is_a_400_before_it_runs(guarded, body, cause, stream):
    before = refusals(guarded, "too_large"), guarded.metric("vllm:prompt_tokens_total")
    response = guarded.post(**{"prompt": tokens(100), "stream": stream} | body)
    message = response.json()["error"]["message"]
    assert response.status_code == 400
    assert cause in message
    assert "the limit is 60 MiB" in message
    assert "raise max_request_bytes" in message
    after = refusals(guarded, "too_large"), guarded.metric("vllm:prompt_tokens_total")
    assert after == (before[0] + 1, before[1])


def test_the_default_limit_is_2_gib(server):
    response = server.post(prompt="a", n=8000, max_tokens=250, logits={"output": {"dense": True}})
    assert "the limit is 2 GiB" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ({"gather": [1]}, "gather is not allowed"),
        ({"hidden": True}, "hidden is not allowed"),
        ({"top_k": 101}, "this engine allows 100"),
    ],
)
def test_views_that_are_not_allowed(guarded, view, message):
    response = guarded.post(prompt="Hi", logits={"output": view})
    assert response.status_code == 400
    assert message in response.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_holds_the_budget_only_until_it_is_dropped(guarded, stream):
    stalled, busy = refusals(guarded, "stalled"), refusals(guarded, "busy")
    with unread(guarded, LARGE | {"stream": stream}) as connection:
        connection.recv(1)
        turned_away = guarded.post(**LARGE)
        assert (turned_away.status_code, turned_away.headers["Retry-After"]) == (429, "1")
        assert "max_inflight_bytes" in turned_away.text
        assert guarded.post(prompt="Hi", logits={"output": {"top_k": 5}}).status_code == 200
        assert guarded.post(prompt="Hi").status_code == 200
        with Client(guarded.url, guarded.key) as client:  # The client retries after a 429.
            [rows] = client.score(tokens(200), dense=True)
        assert rows.dense.shape == (200, 50_000)
        wait_until(guarded.is_idle, "the budget is free")
    assert refusals(guarded, "stalled") == stalled + 1
    assert refusals(guarded, "busy") >= busy + 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("when", ["generating", "sending"])
def test_a_reader_that_leaves_frees_its_share(guarded, stream, when):
    endless = {
        "prompt": "a",
        "max_tokens": 250,
        "n": 40,
        "ignore_eos": True,
        "logits": {"output": {}},
    }
    stalled, generated = (
        refusals(guarded, "stalled"),
        guarded.metric("vllm:generation_tokens_total"),
    )
    with unread(guarded, (endless if when == "generating" else LARGE) | {"stream": stream}) as link:
        wait_until(lambda: guarded.metric("vllm_logits_inflight"), "the request is admitted")
        if when == "sending":
            link.recv(1)
        else:
            time.sleep(0.3)
    wait_until(guarded.is_idle, "the request is gone")
    assert refusals(guarded, "stalled") == stalled
    assert guarded.metric("vllm:generation_tokens_total") - generated < 250 * 40


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "Hi", "logits": DENSE},
        {"prompt": "Hi", "logits": DENSE, "stream": True},
        # This server has LOGITS_IN_PROMPT_LOGPROBS set, so this also returns dense rows.
        {"prompt": "Hi", "prompt_logprobs": 0},
        {"messages": HELLO, "logits": DENSE},
    ],
)
def test_no_route_gives_logits_without_the_key(guarded, body):
    body = body | {"model": NAME, "max_tokens": 1}
    for path in ("/invocations", "/v1/completions", "/v1/chat/completions"):
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert httpx2.post(guarded.url + path, json=body, headers=headers).status_code == 401
    allowed = guarded.http.post("/invocations", json=body)
    assert allowed.status_code == 200
    assert len(allowed.content) > 400_000


def test_invocations_without_logits_stays_as_open_as_in_stock(guarded):
    assert httpx2.post(f"{guarded.url}/invocations", json={"prompt": "Hi"}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_hidden_reasoning_stays_hidden(server, stream):
    body = {"messages": HELLO, "include_reasoning": False, "max_tokens": 3, "stream": stream}
    refused = server.post(**body, logits={"output": {}})
    assert refused.status_code == 400
    assert "would reveal the reasoning" in refused.text
    response = server.post(**body, logits={"prompt": {}}, return_token_ids=True)
    assert "prompt_logits" in response.text
    assert '"token_ids":[' not in response.text
    assert '"response_token_ids":[' not in response.text


def test_rows_bytes_and_refusals_are_counted(server):
    series = [
        'vllm_logits_rows_total{part="prompt"}',
        'vllm_logits_rows_total{part="output"}',
        'vllm_logits_bytes_total{encoding="json"}',
        'vllm_logits_refusals_total{reason="invalid"}',
    ]
    before = list(map(server.metric, series))
    ask = {"prompt": {}, "output": {}, "encoding": "json"}
    body = {"prompt": tokens(20), "max_tokens": 3, "n": 2, "ignore_eos": True, "logits": ask}
    size = sum(len(server.post(**body, stream=stream).content) for stream in (False, True))
    server.post(prompt="Hi", logits={"prompt": {"top_k": 999}})
    assert [server.metric(s) - b for s, b in zip(series, before, strict=True)] == [40, 12, size, 1]
