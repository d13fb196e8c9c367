"""`Client.score`, and the requests of many prompts behind it."""

import asyncio
import json
import socket

import httpx2
import pytest
from support.models import VOCAB, tokens
from support.oracle import assert_same
from support.proxies import json_proxy
from support.scoring import *  # noqa: F403
from support.scoring import CHAT, check_pair

from vllm_logits import AsyncClient, Client, ServerError, from_openai


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def score(client):
    return client.score


@pytest.fixture
def prefilled(server):
    def count():
        hits = server.metric("vllm:prefix_cache_hits_total")
        return server.metric("vllm:prompt_tokens_total") - hits

    return count


def requests(server):
    return server.log().count('"POST /v1/')


def test_many_prompts_share_a_request(server, score, oracle):
    prompts, before = [tokens(3, seed) for seed in range(300)], requests(server)
    results = score(prompts, views=[{"gather": [seed % VOCAB]} for seed in range(300)], start=-1)
    assert requests(server) - before == 2
    for seed in range(0, 300, 23):
        oracle.check_prompt(results[seed], prompts[seed], {"gather": [seed % VOCAB], "start": -1})


def test_bad_prompts_of_each_kind_leave_all_the_rest(score, oracle):
    prompts, completions = [tokens(3, seed) for seed in range(40)], [[5, 6]] * 40
    prompts[3], completions[17], completions[18], prompts[39] = (
        tokens(300),
        "",
        [2, 1.5],
        [VOCAB, 1],
    )
    with pytest.raises(ServerError, match=r"prompt 3, and 3 more failed \(17, 18, 39\)") as raised:
        score(prompts, completions)
    assert set(range(40)) - raised.value.completed.keys() == {3, 17, 18, 39}
    for index, rows in raised.value.completed.items():
        check_pair(oracle, rows, prompts[index], completions[index], {})


def test_a_long_run_of_bad_prompts_leaves_the_rest_too(score):
    prompts = [tokens(300)] * 40 + [tokens(3)] * 4
    for completions in (None, [[id_] for id_ in range(44)]):
        with pytest.raises(ServerError, match="prompt 0, and 39 more failed") as raised:
            score(prompts, completions)
        assert sorted(raised.value.completed) == [40, 41, 42, 43]


def test_behind_a_prefill_proxy_no_prompt_gets_anothers_cache(server, oracle):
    """vLLM gives every prompt of a list the connector's parameters, which are the first's."""
    added, prompts = {"kv_transfer_params": {"do_remote_decode": True}}, [tokens(3), tokens(4)]
    refused = server.post(prompt=prompts, logits={"output": {}}, **added)
    assert (refused.status_code, "first one's cache" in refused.text) == (400, True)
    with json_proxy(server, added) as url, Client(url, encoding="base64") as client:
        for reply in client.generate(prompts, {"output": {}}, max_tokens=2):
            oracle.check(reply, {"output": {}})


def test_the_client_keeps_within_a_servers_limits(guarded):
    """It takes 10 prompts a request, and 100 ids a row."""
    with Client(guarded.url, guarded.key) as client:
        prompts = [tokens(2, seed) for seed in range(25)]
        for rows, prompt in zip(client.score(prompts), prompts, strict=True):
            assert rows.target_ids.tolist() == [prompt[1], -100]
        results = client.score(["Hi"] * 150, [[id_] for id_ in range(150)])
        assert [rows.target_ids.item() for rows in results] == list(range(150))
        with pytest.raises(ServerError, match="next_ids asks for 101 ids a row"):
            client.score("Hi", next_ids=range(101))


def test_generating_for_a_list_gives_the_replies_that_each_would_get_alone(server, guarded):
    prompts, ask = [tokens(40, 77), tokens(3), tokens(35, 77)], {"prompt": {"start": -1}}
    options = {"n": 2, "seed": 1, "max_tokens": 3, "logprobs": 1}
    for each in (server, guarded):  # the second reports cached tokens
        with Client(each.url, each.key) as client:
            client.generate(prompts, ask, max_tokens=1)
            before = requests(each)
            together = client.generate(prompts, ask | {"output": {}}, **options)
            assert requests(each) - before == 1
            for reply, prompt in zip(together, prompts, strict=True):
                [alone] = client.generate(prompt, ask | {"output": {}}, **options)
                assert reply.response.keys() == alone.response.keys()
                for name in ("usage", "prompt_token_ids", "response_token_ids"):
                    assert reply.response[name] == alone.response[name]
                assert_same(reply.prompt_logits, alone.prompt_logits, atol=1e-4)
                for a, b in zip(reply.outputs, alone.outputs, strict=True):
                    assert (a.index, a.text, a.token_ids) == (b.index, b.text, b.token_ids)
                    assert_same(a.logits, b.logits, atol=1e-4)
    assert together[0].response["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


def test_a_list_of_conversations(client, oracle):
    ask, other = {"output": {"top_k": 2}}, [{"role": "user", "content": "Hi"}]
    replies = client.chat([CHAT, other], ask, max_tokens=2)
    assert [len(reply.prompt_token_ids) for reply in replies] == [11, 4]
    for reply in replies:
        oracle.check(reply, ask)
    with pytest.raises(ServerError, match="This was prompt 0") as raised:
        client.chat([[{"role": "user", "content": "a" * 300}], other], ask, max_tokens=2)
    assert list(raised.value.completed) == [1]


def test_the_async_client(server, oracle):
    async def use():
        async with AsyncClient(server.url) as remote:
            return await remote.score(["Hi"], [" there"], window=100, top_k=2)

    check_pair(oracle, *asyncio.run(use()), "Hi", " there", {"top_k": 2})


@pytest.mark.parametrize("stream", [False, True])
def test_views_in_a_plain_request(server, oracle, stream):
    prompts, views = [tokens(20), tokens(3), tokens(4)], [{"start": 18}, None, {"top_k": 3}]
    body = {"prompt": prompts, "max_tokens": 1, "logits": {"prompt": {"top_k": 1}, "views": views}}
    reply = (server.chunks if stream else server.json)(**body)
    for index, (prompt, view) in enumerate(zip(prompts, views, strict=True)):
        oracle.check_prompt(from_openai(reply, choice=index), prompt, {"top_k": 1} | (view or {}))
    for wrong, param in (([{}] * 2, ""), ([{}] * 4, ""), ({}, ""), ([{}, 1, {}], "[1]")):
        error = server.post(**body | {"logits": {"views": wrong}}, stream=stream).json()["error"]
        assert (error["code"], error["param"]) == (400, f"logits.views{param}")


def test_detokenize_false_gives_no_text(server):
    body = {"prompt": "Hi", "logit_bias": {64: 100}, "max_tokens": 2, "logits": {"output": {}}}
    texts = [server.json(**body, detokenize=on)["choices"][0]["text"] for on in (True, False)]
    assert texts == ["aa", ""]
    assert "stop strings" in server.post(**body, detokenize=False, stop="a").text


def test_a_text_past_the_default_limit_of_tokenize_is_taken_and_an_endless_one_is_not(score):
    [rows] = score("a" * 140_000, window=16, start=-1)
    assert rows.start == 139_999
    [rows] = score([{"role": "user", "content": "a" * 140_000}], window=16, start=-1)
    assert rows.start == 140_001
    with pytest.raises(ServerError, match="Tokenize it yourself"):
        score("a" * 9_000_000, window=16)


@pytest.mark.parametrize("body", [[], {}, {"pairs": [["a"]]}, {"pairs": [[1, 2]]}, {"pair": []}])
def test_the_tokenizing_route_refuses_bad_bodies_and_needs_the_key(guarded, body):
    assert guarded.http.post("/v1/logits/tokenize", json=body).status_code == 400
    assert httpx2.post(f"{guarded.url}/v1/logits/tokenize", json=body).status_code == 401


def test_a_server_without_the_route_is_named(stock):
    with pytest.raises(ServerError, match="Install this release of vllm-logits"):
        Client(stock.url).score("a", "b")


def test_behind_a_proxy_that_reads_replies_as_json(server, oracle):
    with json_proxy(server) as url:
        for call in (lambda c: c.score("Hi"), lambda c: c.chat(CHAT, {"output": {}}, max_tokens=1)):
            with pytest.raises(ServerError, match='encoding="base64"'):
                call(Client(url))
            call(Client(url, encoding="base64"))
        check_pair(oracle, *Client(url, encoding="base64").score("Hi", "!"), "Hi", "!", {})


def test_a_client_may_hang_up_on_the_tokenizing_route(server, score):
    """Once with its body half sent, and once while its text is being tokenized."""
    logged_before = len(server.log())
    body = json.dumps({"pairs": [["a b " * 50_000, None]] * 20}).encode()
    head = f"POST /v1/logits/tokenize HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    for sent in (body[:100], body):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(head.encode() + sent)
    assert len(score("Hi", " there")) == 1
    assert "Traceback" not in server.log()[logged_before:]
