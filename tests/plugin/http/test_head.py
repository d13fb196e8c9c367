"""`Client.head`, and the routes that say what a server runs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import torch
from support.commands import fails, forked, succeeds
from support.models import VOCAB, tokens
from support.oracle import Oracle
from support.servers import FORK, serve

from vllm_logits import AsyncClient, Client, ServerError, open_store
from vllm_logits.head import fetch

HEAD, MODEL = "/v1/logits/head", "/v1/logits/model"


def test_the_head_rebuilds_the_models_logits(teacher, models, monkeypatch):
    monkeypatch.setattr(fetch, "BLOCK_BYTES", 50 * 128 * 4)  # The head then comes in blocks.
    oracle = Oracle(models["gemma2"])
    with Client(teacher.url, "key") as client, ThreadPoolExecutor(3) as pool:
        head, *others = pool.map(lambda _: client.head(), range(3))
        [rows] = client.score(tokens(30), hidden=True)
    assert all(other is head for other in others)
    assert torch.equal(head.weight, oracle.model.lm_head.weight)
    assert (head.id, head.soft_cap) == (rows.head_id, 2)
    torch.testing.assert_close(head(rows), oracle.logits(tokens(30)), rtol=0, atol=2e-4)

    async def fetch_again():
        async with AsyncClient(teacher.url, "key") as client:
            return await client.head()

    assert asyncio.run(fetch_again()).id == head.id
    assert teacher.is_idle()


def test_the_head_needs_the_setting_and_the_key(server, stock, teacher):
    for url, status, fix in (
        (server.url, 403, "serve_head"),
        (teacher.url, 401, "api_key"),
        (stock.url, 404, "Install this release"),
    ):
        with Client(url) as client, pytest.raises(ServerError, match=fix) as caught:
            client.head()
        assert caught.value.status == status
    rows = {"question": "rows", "arguments": [0, 1]}
    assert server.http.post(HEAD, json=rows).status_code == 403
    assert httpx2.post(teacher.url + MODEL, json={}).status_code == 401


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (HEAD, [], "JSON object"),
        (HEAD, {"question": "weights"}, "describe, rows or apply"),
        (HEAD, {"question": "describe", "first": 1}, "first"),
        (HEAD, {"question": "describe", "arguments": [1]}, "empty"),
        (HEAD, {"question": "rows", "arguments": [0, 10**6]}, "at most 8,192"),
        (HEAD, {"question": "rows", "arguments": [-1, 2]}, "first, stop"),
        (HEAD, {"question": "rows", "arguments": [0, "2"]}, "first, stop"),
        (HEAD, {"question": "rows"}, "first, stop"),
        (HEAD, {"question": "apply", "arguments": [[[1.0]]]}, "[1, 4, 128]"),
        (HEAD, {"question": "apply", "arguments": [[[None] * 128] * 4]}, "[1, 4, 128]"),
        (HEAD, {"question": "apply", "arguments": {"a": 1}}, "[1, 4, 128]"),
        (MODEL, {"vocabulary": "yes"}, "true or false"),
    ],
)
def test_a_malformed_question_is_refused(teacher, path, body, cause):
    response = teacher.http.post(path, json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_server_says_what_it_runs(server, teacher, models):
    facts = server.http.post(MODEL, json={"vocabulary": True}).json()
    assert facts["models"][0]["root"] == models["llama"]
    assert (facts["format_version"], facts["max_model_len"]) == (1, 256)
    assert facts["vocab_size"] == len(facts["vocabulary"]) == VOCAB
    assert facts["instance"] != teacher.http.post(MODEL, json={}).json()["instance"]


def test_dump_takes_the_head_that_is_offered(teacher, server, models, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("Hello there\n")
    flags = [corpus, tmp_path / "out", "--hidden", "--api-key", "key", "--server"]
    refused = forked("dump", models["llama"], *flags, server.url)
    fails(refused, "serve_head")
    assert "--head FILE" in refused.stderr
    succeeds(forked("dump", models["gemma2"], *flags, teacher.url))
    store = open_store(tmp_path / "out")
    want = Oracle(models["gemma2"]).logits(store[0].token_ids.tolist())
    torch.testing.assert_close(store.head(store[0].logits), want, rtol=0, atol=2e-4)


@pytest.mark.wide
def test_a_sharded_head_comes_beside_other_requests_and_again_when_it_changes(models, monkeypatch):
    monkeypatch.setattr(fetch, "BLOCK_BYTES", 1 << 18)
    settings = {"logits": {"serve_head": True}}
    env, oracle = {"VLLM_SERVER_DEV_MODE": "1"}, Oracle(models["wide"])
    with (
        serve(models["wide"], env, additional_config=settings, tensor_parallel_size=2) as server,
        Client(server.url) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        coming, served_meanwhile = pool.submit(client.head), 0
        while not coming.done():
            oracle.check_prompt(client.score(tokens(5), top_k=2)[0], tokens(5), {"top_k": 2})
            served_meanwhile += 1
        assert served_meanwhile > 3
        assert torch.equal(coming.result().weight, oracle.model.lm_head.weight)
        server.http.post("/collective_rpc", json={"method": "double_head"}).raise_for_status()
        assert torch.equal(client.head().weight, 2 * oracle.model.lm_head.weight)
        assert client.head().id == client.score(tokens(5), hidden=True)[0].head_id


@pytest.mark.wide
def test_the_head_needs_hidden_among_the_allowed_views(models):
    settings = {"logits": {"serve_head": True, "allowed_views": ["top_k"]}}
    with (
        serve(models["llama"], FORK, additional_config=settings) as server,
        Client(server.url) as client,
        pytest.raises(ServerError, match="Add hidden to its allowed_views"),
    ):
        client.head()
