"""The token route returns rows, and no route silently ignores the `logits` field."""

import asyncio

import httpx2
import pytest
from starlette.responses import PlainTextResponse
from support.engines import VLLM
from support.models import tokens
from support.oracle import assert_same
from support.replies import decode_binary
from support.servers import NAME, STREAMED_CHOICES

from vllm_logits import from_openai
from vllm_logits.plugin.http.middleware import ReplyMiddleware
from vllm_logits.protocol import routes

TOKENS = "/inference/v1/generate"
VIEW = {"dense": True, "top_k": 2}
ASK = {"prompt": VIEW, "output": VIEW, "processed": {"top_k": 5}}
HELLO = [{"role": "user", "content": "Hello"}]
PROMPT = tokens(40)


def body_of(**sampling):
    params = {"max_tokens": 4, "seed": 1, "top_k": 3, "ignore_eos": True} | sampling
    return {"token_ids": PROMPT, "sampling_params": params}


@pytest.mark.parametrize("mode", ["tokens", "text"])
@pytest.mark.parametrize("sampling", [{}, {"n": STREAMED_CHOICES}, {"logprobs": 2}], ids=str)
def test_the_token_route_gives_rows_in_every_form(server, oracle, sampling, mode):
    body = body_of(**sampling) | {"output_mode": mode}
    whole, chunks = (
        server.json(TOKENS, **body, logits=ASK),
        server.chunks(TOKENS, **body, logits=ASK),
    )
    binary = decode_binary(server.post(TOKENS, **body, logits=ASK | {"encoding": "binary"}).content)
    for rows in (
        *(from_openai(each, "prompt") for each in (whole, chunks)),
        binary["prompt_logits"],
    ):
        oracle.check_prompt(rows, PROMPT, VIEW)
    for index, choice in enumerate(whole["choices"]):
        rows = from_openai(whole, "output", index)
        oracle.check_generated(rows, PROMPT, choice["token_ids"], VIEW)
        assert_same(from_openai(chunks, "output", index), rows, atol=1e-4)
        assert_same(binary["choices"][index]["logits"], rows, atol=1e-4)
        assert from_openai(whole, "processed", index).top_logits.isfinite().sum() == 4 * 3
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert [id_ for piece in own for id_ in piece["token_ids"]] == choice["token_ids"]
        assert bool(choice["logprobs"]) == ("logprobs" in sampling)
    plain = server.json(TOKENS, **body)
    assert whole.keys() - plain.keys() == {"prompt_logits"}
    assert [c["token_ids"] for c in plain["choices"]] == [c["token_ids"] for c in whole["choices"]]


def test_the_token_routes_chunks_fit_vllms_own_schema(server):
    from pydantic import TypeAdapter
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateStreamResponse

    for mode in ("tokens", "text"):
        for chunk in server.chunks(TOKENS, **body_of(), output_mode=mode, logits=ASK):
            parsed = TypeAdapter(GenerateStreamResponse).validate_python(chunk)
            assert getattr(parsed, "output_mode", None) == (mode if VLLM > (0, 31) else None)


@pytest.mark.parametrize("stream", [False, True])
def test_the_token_route_has_the_same_limits_and_key(guarded, stream):
    body = body_of(max_tokens=200, n=2) | {"stream": stream}
    for view, message in (({"dense": True}, "limit is 60 MiB"), ({"hidden": True}, "not allowed")):
        response = guarded.post(TOKENS, **body, logits={"output": view})
        assert (response.status_code, message in response.text) == (400, True)
    assert httpx2.post(guarded.url + TOKENS, json=body | {"logits": ASK}).status_code == 401
    assert guarded.is_idle()


@pytest.mark.skipif(VLLM < (0, 33), reason="the route does not parse reasoning yet")
def test_the_token_route_keeps_hidden_reasoning_hidden(server):
    body = body_of() | {"output_mode": "derender", "parse_context": {"include_reasoning": False}}
    assert "would reveal the reasoning" in server.post(TOKENS, **body, logits=ASK).text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions/batch", {"messages": [HELLO], "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1, "stream": True}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "stream": True}),
        ("/generative_scoring", {"query": "a", "items": ["b"], "label_token_ids": [1, 2]}),
        ("/tokenize", {"prompt": "Hi"}),
        ("/detokenize", {"tokens": [1]}),
        ("/v1/completions/render", {"prompt": "Hi"}),
        ("/v1/chat/completions/render", {"messages": HELLO}),
    ],
)
def test_other_routes_refuse_before_anything_runs(server, path, body):
    body, before = body | {"model": NAME}, server.metric("vllm:prompt_tokens_total")
    response = server.http.post(path, json=body | {"logits": ASK})
    assert response.status_code == 400
    assert "only as a top-level field of /v1/completions" in response.json()["error"]["message"]
    assert server.metric("vllm:prompt_tokens_total") == before
    assert server.http.post(path, json=body | {"logits": None}).status_code == 200


@pytest.mark.parametrize("extra", [{"messages": HELLO}, {"max_completion_tokens": 5}], ids=str)
def test_a_completion_ignores_the_fields_of_a_chat(server, extra):
    reply = server.json(
        "/v1/completions", prompt=PROMPT, max_tokens=0, logits={"prompt": {}}, **extra
    )
    assert len(from_openai(reply, "prompt")) == len(PROMPT)
    assert "prompt_logits" in reply["choices"][0]


@pytest.mark.parametrize(
    ("route", "body"),
    [(routes.MODEL, {"weights": True}), (routes.TOKENIZE, {"pairs": [["Hi", None]]})],
)
def test_an_unknown_model_has_the_error_type_that_our_client_looks_for(server, route, body):
    response = server.http.post(f"/v1/{route}", json=body | {"model": "absent"})
    assert (response.status_code, response.json()["error"]["type"]) == (404, "NotFoundError")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"json": {"padding": "a" * 100_000, "logits": {}}}, 400),
        ({"json": {"inner": {"logits": {}}, "text": '"logits": {}'}}, 200),
        ({"json": ["logits"]}, 200),
        ({"content": b'not JSON "logits"'}, 200),
        ({"data": {"logits[output][top_k]": "2"}, "files": {"file": b"sound"}}, 400),
        ({"files": {"file": b"logits"}}, 200),
    ],
)
def test_an_unknown_route_refuses_only_a_top_level_field(sent, status):
    async def route(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await PlainTextResponse("done")(scope, receive, send)

    async def post():
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(ReplyMiddleware(route))
        ) as http:
            return await http.post("http://test/new", **sent)

    assert asyncio.run(post()).status_code == status
