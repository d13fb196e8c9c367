"""Residuals and the lens through a server: replies, streams, limits, the head and `dump`."""

import dataclasses

import pytest
import safetensors.torch
from support.chats import HELLO
from support.commands import forked, succeeds
from support.corpora import RECORDS, write_jsonl
from support.engines import offering
from support.models import tokens
from support.oracle import Oracle, assert_same
from support.servers import FORK, NAME, serve

from vllm_logits import Client, Logits, ServerError, from_openai, open_store, write_store

VIEW = {"layers": [-1, 2], "lens": 5, "top_k": 3}
ASK = {"prompt": VIEW, "output": VIEW}
GREEDY = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def layered(models):
    settings = offering([2, 5, 12], serve_head=True, max_request_bytes=250_000)
    with serve(models["deep_llama"], FORK, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def client(layered):
    with Client(layered.url) as client:
        yield client


@pytest.fixture(scope="module")
def deep(models):
    return Oracle(models["deep_llama"])


@pytest.mark.parametrize("encoding", ["binary", "base64", "json"])
def test_a_reply_in_each_encoding(client, deep, encoding):
    options = GREEDY | {"n": 2, "temperature": 1}
    [reply] = client.generate([tokens(20)], ASK | {"encoding": encoding}, **options)
    deep.check(reply, ASK)


def test_the_pieces_of_a_stream_join_into_the_whole(client, deep):
    chunks = list(client.stream(tokens(40), ASK, **GREEDY))
    pieces = [chunk.prompt_logits for chunk in chunks if chunk.prompt_logits is not None]
    choices = [choice for chunk in chunks for choice in chunk.outputs if choice.token_ids]
    assert len(pieces) > 1
    deep.check_prompt(Logits.concat(pieces), tokens(40), VIEW)
    ids = [token for choice in choices for token in choice.token_ids]
    deep.check_generated(Logits.concat(x.logits for x in choices), tokens(40), ids, VIEW)


def test_openais_client_and_a_saved_file(layered, deep, tmp_path):
    body = {"logits": {"prompt": VIEW}}
    reply = layered.openai.completions.create(model=NAME, prompt=tokens(9), extra_body=body)
    deep.check_prompt(rows := from_openai(reply, "prompt"), tokens(9), VIEW)
    rows[2:].save(file := tmp_path / "rows")
    assert_same(loaded := Logits.load(file), rows[2:])
    assert (loaded.head_id, loaded.norm_id) == (rows.head_id, rows.norm_id) != (None, None)
    dataclasses.replace(rows, tail_logprobs=None).save(file)
    with safetensors.safe_open(file, "pt") as opened:
        assert opened.metadata()["format_version"] == "3"


def test_the_servers_head_has_the_final_norm(client, deep):
    [rows], view = client.score(tokens(9), layers=[2, 5]), {"lens": 2, "dense": True}
    deep.check_prompt(client.head().view(rows, **view), tokens(9), view)


def test_residuals_count_towards_the_limit_on_size(client):
    with pytest.raises(ServerError, match=r"layers needs .*\(200 rows x 3 x 128 x float32\)"):
        client.score(tokens(200), layers=[2, 5, 12])
    with pytest.raises(ServerError, match=r"names layer 3, but this engine offers \[2, 5, 12\]"):
        client.score(tokens(2), lens=3)


def test_a_dump_from_a_server_that_withholds_its_head_and_hidden_states(client, models, tmp_path):
    settings = offering([1], allowed_views=["layers"])
    with serve(models["llama"], FORK, **settings) as server, Client(server.url) as own:
        store = write_store(own, RECORDS[:2], tmp_path / "out", layers=[1])
        with pytest.raises(ValueError, match="but the server's head is"):
            write_store(own, RECORDS[:2], tmp_path / "other", layers=[1], head=client.head())
    ids = store[1].token_ids.tolist()
    Oracle(models["llama"]).check_prompt(store[1].logits, ids, {"layers": [1]})
    with pytest.raises(ValueError, match=r"is missing.* Write it with `vllm-logits head --lens`"):
        _ = store.head


def test_a_dump_through_the_server(layered, deep, models, tmp_path):
    corpus = write_jsonl(tmp_path / "in.jsonl", [*RECORDS[:2], {"messages": HELLO}])
    flags = ["--server", layered.url, "--layers", "5,-1"]
    succeeds(forked("dump", models["deep_llama"], corpus, tmp_path / "out", *flags))
    for record in (store := open_store(tmp_path / "out")):
        ids, view = record.token_ids.tolist(), {"lens": 5, "top_k": 2}
        deep.check_prompt(record.logits, ids, {"layers": [5, 12]})
        deep.check_prompt(store.head.view(record.logits, **view), ids, view)
    assert store[0].loss_mask.all()
    assert 0 < store[2].loss_mask.sum() < len(store[2].token_ids)
