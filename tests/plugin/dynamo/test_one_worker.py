"""A worker that does both prefill and decoding."""

import asyncio

import openai
import pytest
import torch
from support.chats import HELLO
from support.commands import forked, succeeds
from support.corpora import ENGINE, KINDS_OF_DUMP, RECORDS, assert_same_records, write_jsonl
from support.docs import code_blocks
from support.dynamo import joined, nvext
from support.engines import offering
from support.models import tokenizer, tokens
from support.oracle import assert_same, check_rows
from support.servers import NAME

from vllm_logits import AsyncClient, Client, ServerError, from_openai
from vllm_logits.client.backend import ServerBackend

VIEW = {"dense": True, "top_k": 4, "gather": [5, 3], "sample": 3, "max_pool": True, "hidden": True}
ASK = {"prompt": VIEW | {"layers": [-1, 1]}, "output": VIEW | {"layers": [1], "lens": 1}}
SMALL = {"prompt": {"top_k": 3}, "output": {"top_k": 3}}
QUESTION = [{"role": "user", "content": "What is the time?"}]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def client(cluster, models):
    options = offering(serve_head=True)
    options["worker_extension_cls"] = "support.failing.Failing"
    cluster.wait_for(NAME, cluster.add_worker(models["llama"], NAME, **options))
    with cluster.client(NAME) as client:
        yield client


def reply_to(client, prompt, ask, streamed, **options):
    if isinstance(prompt[0], dict):
        if streamed:
            return joined(client.stream_chat(prompt, ask, **options))
        return client.chat(prompt, ask, **options)
    if streamed:
        return joined(client.stream(prompt, ask, **options))
    return client.generate([prompt], ask, **options)[0]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("prompt", [tokens(40), "A text", QUESTION], ids=["ids", "text", "chat"])
@pytest.mark.parametrize(("n", "encoding"), [(1, "base64"), (2, "json")])
def test_every_view_equals_transformers(client, oracle, prompt, streamed, n, encoding):
    options = GREEDY | {"n": n, "temperature": n - 1}
    reply = reply_to(client, prompt, ASK | {"encoding": encoding}, streamed, **options)
    assert [len(choice.token_ids) for choice in reply.outputs] == [6] * n
    oracle.check(reply, ASK)


@pytest.mark.parametrize("streamed", [False, True])
def test_processed_rows_are_those_that_were_sampled(client, oracle, streamed):
    ask = {"prompt": {"spans": [[1, 3], [20, 22]]}, "processed": {"dense": True}}
    reply = reply_to(client, tokens(30), ask, streamed, **GREEDY | {"temperature": 0.5, "top_k": 3})
    oracle.check(reply, ask)
    [choice] = reply.outputs
    want = oracle.generated(reply.prompt_token_ids, choice.token_ids) / 0.5
    want[want < want.topk(3).values[:, -1:]] = -torch.inf
    check_rows(choice.processed_logits, want, choice.token_ids, ask["processed"])


def test_a_stream_has_each_tokens_rows_beside_its_logprobs_and_id(client):
    chunks = list(client.stream_chat(QUESTION, SMALL, logprobs=True, top_logprobs=3, **GREEDY))
    assert len(chunks) > 1
    for chunk in chunks:
        [choice], [stock] = chunk.outputs, chunk.response["choices"]
        assert choice.token_ids == chunk.response["nvext"]["completion_token_ids"]
        top = [
            [x["logprob"] for x in each["top_logprobs"]] for each in stock["logprobs"]["content"]
        ]
        ours = choice.logits.top_logits - choice.logits.logsumexp[:, None]
        torch.testing.assert_close(ours, torch.tensor(top), rtol=0, atol=1e-4)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("n", [1, 2])
def test_stop_strings_lose_no_rows(cluster, client, oracle, streamed, n):
    options = {"max_tokens": 20, "stop": ["cd"], "n": n, "seed": 1, "temperature": 2}
    options["guided_regex"] = "[e-h]{1,9}cd[a-z]{30}"
    reply = reply_to(client, tokens(5), SMALL, streamed, **options)
    oracle.check(reply, SMALL)
    plain = cluster.post(model=NAME, prompt=tokens(5), **options).json()
    assert [x.text for x in reply.outputs] == [x["text"] for x in plain["choices"]]
    for choice in reply.outputs:
        assert tokenizer().decode(choice.token_ids) == choice.text + "cd"


def test_the_end_of_text_has_its_row(client, oracle):
    [reply] = client.generate([tokens(5)], SMALL, max_tokens=20, guided_choice=["ab"])
    assert tokenizer().decode(reply.outputs[0].token_ids) == "ab<eos>"
    oracle.check(reply, SMALL)


def test_score_takes_all_that_it_takes_on_an_engine(client, oracle):
    encode = tokenizer().encode
    prompts, completions = ["Two and", tokens(9), QUESTION, QUESTION], [" two", [7], "Ten", "Six"]
    chat = encode("<user>What is the time?<assistant>")
    contexts = [encode("Two and"), tokens(9), chat, chat]
    results = client.score(prompts, completions, dense=True)
    for rows, context, end in zip(results, contexts, completions, strict=True):
        ids = encode(end) if isinstance(end, str) else end
        check_rows(rows, oracle.generated(context, ids), ids, {"dense": True})
    for rows, text in zip(client.score(["One", "Café"], top_k=2), ["One", "Café"], strict=True):
        oracle.check_prompt(rows, encode(text), {"top_k": 2})
    [rows] = client.score(QUESTION, [{"role": "assistant", "content": "Ten"}], assistant_only=True)
    check_rows(rows, oracle.generated(chat, encode("Ten")), encode("Ten"), {})
    with pytest.raises(ValueError, match="leaves out the variable 'style'"):
        client.score(QUESTION, template_kwargs={"style": "terse"})
    [rows], ids = client.score(text := "A long text. " * 30, window=64), encode(text)
    check_rows(rows, oracle.windowed(ids, 64, 32), [*ids[1:], -100], {})


def test_the_head_rebuilds_the_logits(client, oracle):
    [states] = client.score([tokens(9)], hidden=True)
    oracle.check_prompt(client.head().view(states, top_k=3), tokens(9), {"top_k": 3})


def test_a_client_without_a_model_takes_the_only_one(cluster, client, oracle):
    async def score():
        async with AsyncClient(cluster.url, frontend="dynamo") as own:
            return await own.score([tokens(7)])

    oracle.check_prompt(asyncio.run(score())[0], tokens(7), {})


@pytest.mark.parametrize(("stream", "in_pieces"), [(False, False), (True, False), (True, True)])
def test_from_openai_reads_replies_and_streams(cluster, client, stream, in_pieces):
    extra = {"nvext": nvext(SMALL | {"stream": in_pieces}), "ignore_eos": True}
    options = {"max_tokens": 6, "temperature": 0, "stream": stream, "extra_body": extra}
    reply = cluster.openai.chat.completions.create(model=NAME, messages=QUESTION, **options)
    reply, want = list(reply) if stream else reply, client.chat(QUESTION, SMALL, **GREEDY)
    for _ in range(2):  # Reading a reply must leave it intact for a second reading.
        assert_same(from_openai(reply, "prompt"), want.prompt_logits, 1e-4)
        assert_same(from_openai(reply, "output"), want.outputs[0].logits, 1e-4)
    if in_pieces:
        assert sum(len(from_openai(chunk, "output")) for chunk in reply) == 6


@pytest.mark.parametrize(("max_tokens", "n"), [(40, 1), (1, 2)])
def test_pieces_of_a_reply_that_is_not_streamed_are_missed(cluster, client, max_tokens, n):
    body = {"prompt": "Hi", "ignore_eos": True, "nvext": nvext(SMALL | {"stream": True}, n)}
    with pytest.raises(ServerError, match=r'lost some.*"stream": true'):
        from_openai(cluster.post(model=NAME, **body, max_tokens=max_tokens, n=n).json(), "output")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"prompt": ["One", "Two"], "nvext": nvext(SMALL, 2)},
            "Send each prompt in a request of its own",
        ),
        ({"nvext": nvext(SMALL) | {"extra_fields": []}}, 'Add "engine_data"'),
        ({"nvext": nvext(SMALL) | {"annotations": ["logits:{"]}}, "is not JSON"),
        ({"nvext": nvext(SMALL) | {"annotations": ["logits:{}"] * 2}}, "more than once"),
        ({"nvext": nvext(SMALL, 2)}, 'needs "completion_token_ids"'),
        ({"nvext": nvext([])}, "a mapping of options"),
        ({"nvext": nvext({"prompt": {"topk": 1}})}, "top_k"),
        ({"nvext": nvext({"prompt": {"top_k": 999}})}, "the vocabulary has 264"),
        ({"nvext": nvext(SMALL | {"encoding": "binary"})}, "cannot be binary"),
        ({"nvext": nvext(SMALL | {"stream": 1})}, "true or false"),
        ({"nvext": nvext({"in_prompt_logprobs": True})}, "not available through Dynamo"),
        ({"nvext": nvext({"route": []})}, "one of tokenize"),
        ({"nvext": nvext({"route": "tokenize", "pairs": 1})}, "a list of 1 to"),
        ({"nvext": nvext({"route": "tokenize", "pairs": [[QUESTION, ""]]})}, "has no tokens"),
        ({"nvext": nvext({"route": "model", "more": 1})}, "is not an option"),
        ({"nvext": nvext({"route": "head", "question": "rows"})}, "first, stop"),
        ({"stop": ["a"], "min_tokens": 1}, "both stop strings and min_tokens"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusals_text_reaches_the_caller(cluster, client, fields, cause, stream):
    extra = {"prompt": "Hi", "nvext": nvext(SMALL)} | fields
    options = {"model": NAME, "prompt": "", "max_tokens": 2, "stream": stream, "extra_body": extra}
    with pytest.raises(openai.APIError, match=cause):
        list(cluster.openai.completions.create(**options))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("n", [1, 2])
def test_rows_that_fail_in_the_engine_fail_their_request_alone(client, oracle, streamed, n):
    with pytest.raises(ServerError, match="out of memory") as failure:
        reply_to(client, tokens(9), {"output": {"top_k": 13}}, streamed, max_tokens=9, n=n)
    assert failure.value.status == 500
    oracle.check(reply_to(client, tokens(9), SMALL, streamed, **GREEDY), SMALL)


def test_a_request_that_does_not_ask_gets_nothing_of_ours(cluster, client):
    reply = cluster.post(model=NAME, prompt="Hi", nvext={"extra_fields": ["engine_data"]}, **GREEDY)
    assert "prompt_token_ids" in reply.text
    assert "logits" not in reply.text


def test_a_job_can_watch_its_server_but_not_compare_tokenizers(client):
    watched = ServerBackend(client)
    assert watched.observed["weights_id"]
    with pytest.raises(ValueError, match="with vllm serve"):
        watched.check_tokenizer(None, "the student's", "")


def test_a_client_for_vllm_serve_is_told_the_option(cluster, client):
    with pytest.raises(ValueError, match='frontend="dynamo"'):
        Client(cluster.url, model=NAME).generate("Hi", SMALL)


@pytest.mark.parametrize("flags", [["--top-k=4", "--hidden"], *KINDS_OF_DUMP[:2]])
def test_dump_writes_the_store_that_an_engine_does(cluster, client, models, tmp_path, flags):
    chats = [{"id": i, "messages": HELLO * i} for i in (1, 2, 5)]
    corpus = write_jsonl(tmp_path / "c.jsonl", RECORDS[:9] if "--hidden" in flags else chats)
    for folder, where in (("a", ["--server", cluster.url]), ("b", ENGINE)):
        succeeds(forked("dump", models["llama"], corpus, tmp_path / folder, *flags, *where))
    assert_same_records(tmp_path / "a", tmp_path / "b")


def test_doctor_checks_the_worker(cluster, client, models):
    report = succeeds(forked("doctor", models["llama"], "--server", cluster.url))
    assert "4 rows for 4 tokens" in report
    assert "of transformers" in report


def test_the_pages_examples_run(cluster, client, capsys):
    for block in code_blocks("docs/dynamo.md", "python"):
        exec(block.replace("http://localhost:8000", cluster.url), {})
        assert "tensor(" in capsys.readouterr().out
