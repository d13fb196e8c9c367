"""Our clients, against a real server."""

import asyncio
import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch
from support.models import tokenizer, tokens
from support.oracle import assert_same
from support.servers import wait_until

from vllm_logits import AsyncClient, Client, Head, Logits, LogitsParams, ServerError, View

ASK = {"prompt": {"top_k": 3}, "output": {"dense": True}}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(server):
    with Client(server.url + "/v1/") as client:
        yield client


def test_score_keeps_order_and_shows_progress(client, oracle, capsys):
    prompts = [tokens(1 + 7 * i % 40, seed=i) for i in range(40)]
    for rows, prompt in zip(client.score(prompts, dense=True, start=-3), prompts, strict=True):
        oracle.check_prompt(rows, prompt, {"dense": True, "start": -3})
    assert "40/40" in capsys.readouterr().err


@pytest.mark.parametrize(
    "prompt", ["Hi", ["Hi"], [39, 72], np.array([39, 72]), torch.tensor([[39, 72]]), iter(["Hi"])]
)
def test_every_form_of_one_prompt(client, oracle, prompt):
    [rows] = client.score(prompt, gather=[4])
    oracle.check_prompt(rows, [39, 72], {"gather": [4]})


@pytest.mark.parametrize("encoding", [None, "base64", "json"])
def test_generate_and_chat_look_like_offline_outputs(client, oracle, encoding):
    ask = LogitsParams(prompt=View(top_k=3), output=View(dense=True), encoding=encoding)
    replies = client.generate(["Hi", tokens(20)], ask, n=2, max_tokens=3)
    replies.append(client.chat(HELLO, ask, max_tokens=3))
    assert [len(reply.prompt_token_ids) for reply in replies] == [2, 20, 7]
    for reply in replies:
        oracle.check(reply, ASK)
    assert replies[0].response["usage"]["prompt_tokens"] == 2


@pytest.mark.parametrize("encoding", ["binary", "base64", "json"])
def test_pooled_sampled_and_hidden_rows(client, oracle, encoding):
    view = {"max_pool": True, "sample": 5, "seed": 1, "hidden": True}
    ask = {"prompt": view, "output": view, "encoding": encoding}
    options = {"max_tokens": 4, "temperature": 0}
    [reply] = client.generate([tokens(40)], ask, **options)
    oracle.check(reply, ask)
    head = Head(oracle.model.lm_head.weight.detach())
    assert reply.prompt_logits.head_id == head.id
    oracle.check_prompt(head.view(reply.prompt_logits, top_k=2), tokens(40), {"top_k": 2})
    if encoding != "binary":
        chunks = list(client.stream(tokens(40), ask, **options))
        [prompt] = [chunk.prompt_logits for chunk in chunks if chunk.prompt_logits]
        assert_same(prompt, reply.prompt_logits)
        pieces = (c.logits for chunk in chunks for c in chunk.outputs if c.logits)
        assert_same(Logits.concat(pieces), reply.outputs[0].logits)


def check_stream(chunks, oracle, prompt):
    pieces = [choice for chunk in chunks for choice in chunk.outputs if choice.token_ids]
    token_ids = [id_ for piece in pieces for id_ in piece.token_ids]
    rows = Logits.concat(piece.logits for piece in pieces)
    oracle.check_generated(rows, prompt, token_ids, ASK["output"])
    rows = Logits.concat(chunk.prompt_logits for chunk in chunks if chunk.prompt_logits)
    oracle.check_prompt(rows, prompt, ASK["prompt"])


def test_streams(client, oracle):
    check_stream(list(client.stream(tokens(40), ASK)), oracle, tokens(40))
    chunks = list(client.stream_chat(HELLO, ASK, max_tokens=5))
    check_stream(chunks, oracle, tokenizer().encode("<user>Hello<assistant>"))


def test_leaving_a_stream_ends_its_request(client, server):
    generated = server.metric("vllm:generation_tokens_total")
    for _ in client.stream("a", ASK, max_tokens=250, n=40, ignore_eos=True):
        break
    wait_until(server.is_idle, "the request is gone")
    assert server.metric("vllm:generation_tokens_total") - generated < 250 * 40


def test_the_async_client(server, client, oracle):
    async def use():
        async with AsyncClient(server.url) as remote:
            [rows], reply = await asyncio.gather(
                remote.score("Hi"), remote.chat(HELLO, ASK, max_tokens=2)
            )
            chunks = [chunk async for chunk in remote.stream(tokens(5), ASK, max_tokens=3)]
        assert len(client.score("Hi")) == 1  # the blocking one works inside a running loop too
        return rows, reply, chunks

    rows, reply, chunks = asyncio.run(use())
    oracle.check_prompt(rows, [39, 72], {})
    oracle.check(reply, ASK)
    check_stream(chunks, oracle, tokens(5))


def test_a_forked_process_can_use_its_parents_client(client):
    client.score("Hi")
    child = multiprocessing.get_context("fork").Process(target=client.score, args=("Hi",))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert len(client.score("Hi")[0]) == 2


def test_datasets_map_can_send_a_client_to_its_processes(guarded, monkeypatch):
    import datasets

    # `map` replaces os.environ with a copy. Libraries that hold the original would then miss the
    # variables that later tests set, so monkeypatch is made to put the original back.
    monkeypatch.setattr("os.environ", os.environ)

    def add_length(record):
        return {"rows": len(client.score(record["text"])[0])}

    with Client(guarded.url, guarded.key, max_retries=1) as client:
        hashed = datasets.fingerprint.Hasher.hash(add_length)
        client.score("Hi")
        assert datasets.fingerprint.Hasher.hash(add_length) == hashed  # So `map` can cache.
        texts = datasets.Dataset.from_dict({"text": ["Hi", "Hello"]})
        assert list(texts.map(add_length, num_proc=2)["rows"]) == [2, 5]
        with pickle.loads(pickle.dumps(client)) as copy:
            assert len(copy.score("Hi")[0]) == 2


def test_a_refused_prompt_is_named_and_the_finished_ones_are_kept(server):
    with Client(server.url, max_concurrency=1) as client, pytest.raises(ServerError) as raised:
        client.score(["Hello", "Hi", "there"], start=3)
    assert isinstance(raised.value, ValueError)
    assert (raised.value.status, list(raised.value.completed)) == (400, [0, 2])
    raised.match(r"(?s)logits\.prompt\.start is 3.*This was prompt 1")


def test_a_missing_key_is_named(guarded):
    with pytest.raises(ServerError, match=r"401.*api_key"):
        Client(guarded.url).score("Hi")
