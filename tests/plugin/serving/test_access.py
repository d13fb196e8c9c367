"""What remote callers may have. These tests pose as one by adding a proxy's header."""

import types

import pytest
from starlette.requests import Request
from support.chats import HELLO

from vllm_logits.plugin.http import trust

PROXIED = {"X-Forwarded-For": "203.0.113.7"}
DISCLOSING = [
    {"prompt": {"dense": True}},
    {"output": {"max_pool": True}},
    {"processed": {"dense": True}},
    {"prompt": {"hidden": True}},
    {"output": {"top_k": 257}},
    {"output": {"sample": 257}},
    {"prompt": {"gather": [1] * 257}},
    {"prompt": {"top_k": 200, "gather": [1] * 57}},
    {"views": [{"dense": True}]},
    {"in_prompt_logprobs": True},
]
ROUTES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO[:1], "max_tokens": 1, "stream": True},
    "/invocations": {"prompt": "Hi", "max_tokens": 1},
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 1}},
}


def post(server, ask, headers=None, path="/v1/completions"):
    body = ROUTES[path] | {"logits": ask}
    body |= {"prompt_logprobs": 1} if "in_prompt_logprobs" in ask else {}
    return server.http.post(path, json=body, headers=headers)


def head(server, headers=None):
    return server.http.post("/v1/logits/head", json={"question": "describe"}, headers=headers)


@pytest.mark.parametrize("ask", DISCLOSING)
def test_by_default_only_local_callers_get_views_that_disclose_the_model(server, ask):
    assert post(server, ask).status_code == 200
    refused = post(server, ask, PROXIED)
    assert refused.status_code == 400
    assert "--api-key" in refused.text
    assert "allowed_views" in refused.text


@pytest.mark.parametrize("view", [{"layers": [1]}, {"lens": 1}, {"lens": 0, "top_k": 1}])
def test_layers_disclose_the_model_and_have_their_own_entry_in_allowed_views(server, public, view):
    assert "would disclose the model" in post(server, {"output": view}, PROXIED).text
    assert (
        "this engine offers none. Start it with the setting" in post(server, {"output": view}).text
    )
    assert "is not allowed on this engine" in post(public, {"output": view}).text


@pytest.mark.parametrize("path", ROUTES)
def test_remote_callers_get_narrow_views_on_every_route(server, path):
    narrow = {"top_k": 200, "gather": [1] * 50, "sample": 6}
    assert post(server, {"prompt": narrow, "output": {}}, PROXIED, path).status_code == 200
    assert post(server, {"output": {"dense": True}}, PROXIED, path).status_code == 400


def test_an_api_key_or_allowed_views_lifts_the_restriction(teacher, public):
    for server in (teacher, public):
        ask = {"prompt": {"dense": True, "hidden": True, "top_k": 260}}
        assert post(server, ask, PROXIED).status_code == 200


def test_remote_callers_get_the_head_only_with_a_key(teacher, public):
    assert (head(teacher, PROXIED).status_code, head(public).status_code) == (200, 200)
    refused = head(public, PROXIED)
    assert refused.status_code == 403
    assert "--api-key" in refused.text


@pytest.mark.parametrize(
    ("host", "header", "is_local"),
    [
        ("127.0.0.1", None, True),
        ("127.0.1.1", "accept", True),
        ("::1", None, True),
        ("::ffff:127.0.0.1", None, True),
        ("a Unix socket", None, True),
        ("a Unix socket", "x-real-ip", False),
        ("172.17.0.1", None, False),
        ("::ffff:10.0.0.2", None, False),
        ("unknown", None, False),
        (None, None, False),
        *[("127.0.0.1", x, False) for x in ("forwarded", "x-forwarded-proto", "via", "x-real-ip")],
    ],
)
def test_who_is_local(host, header, is_local):
    args = types.SimpleNamespace(uds="vllm.sock" if host == "a Unix socket" else None)
    scope = {"type": "http", "app": types.SimpleNamespace(state=types.SimpleNamespace(args=args))}
    scope["client"] = (host, 50000) if host and not args.uds else None
    scope["headers"] = [(header.encode(), b"127.0.0.1")] if header else []
    assert trust.is_local(Request(scope)) == is_local
