"""What the client says when a server, or the way to it, fails; and what it never says."""

import base64
import json
import logging
import pickle
import traceback

import pytest
from support.commands import forked

from vllm_logits import Client, ServerError

SECRET = "open-sesame"
BASIC = "Basic " + base64.b64encode(f"user:{SECRET}".encode()).decode()
GZIP, EVENTS = {"Content-Encoding": "gzip"}, {"Content-Type": "text/event-stream"}
CALLS = {
    "score": lambda client: client.score("a"),
    "tokenize": lambda client: client.score("a", "b"),
    "generate": lambda client: client.generate(["a", "b"], {"prompt": {}}),
    "stream": lambda client: list(client.stream("a", {"prompt": {}})),
    "head": lambda client: client.head(),
}


def with_login(scripted):
    return scripted.url.replace("//", f"//user:{SECRET}@")


def all_that_it_shows(error):
    """Includes the exceptions that a traceback leaves out, since error trackers report them."""
    if error is None:
        return ""
    earlier = all_that_it_shows(error.__cause__ or error.__context__)
    return "".join([repr(error), *traceback.format_exception_only(error), earlier])


def test_a_key_from_a_file_and_a_login_in_the_url_reach_the_server(scripted):
    Client(scripted.url + "\n", f"{SECRET}\r\n").score("a")
    Client(with_login(scripted).replace("-", "%2D"), "another").score("a")
    Client(scripted.url).score("a")
    assert scripted.logins == [f"Bearer {SECRET}", BASIC, None]


@pytest.mark.parametrize("key", [f"{SECRET}\nmore", f"{SECRET}\0", f"{SECRET}é", SECRET.encode()])
def test_a_key_that_cannot_be_a_header_is_refused_unseen(scripted, key):
    with pytest.raises(ValueError, match="api_key must be one line") as caught:
        Client(scripted.url, key)
    assert SECRET not in all_that_it_shows(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        f"u:{SECRET}@localhost",
        f"ftp://u:{SECRET}@localhost",
        f"http://u:{SECRET}/x@localhost",
        f"http://u:1#{SECRET}@localhost",
        f"http://u:{SECRET}@localhost:99999",
        f"http://u:{SECRET}@",
    ],
)
def test_a_malformed_url_is_refused_unseen(url):
    with pytest.raises(ValueError, match="base_url must be a URL") as caught:
        Client(url)
    assert SECRET not in all_that_it_shows(caught.value)


@pytest.mark.parametrize("in_url", [False, True])
@pytest.mark.parametrize(
    "reply",
    [
        b"",
        f"You sent {SECRET}\r\n\r\n".encode(),
        (401, {}, json.dumps({"error": {"message": f"{SECRET} is wrong"}}).encode()),
        (401, {}, f"{'x' * 290}{SECRET}".encode()),
        (200, EVENTS, b'data: {"error": "%b is wrong"}\n\n' % SECRET.encode()),
        (308, {"Location": f"https://user:{SECRET}@localhost/v1/completions"}, b""),
    ],
    ids=["hang-up", "no-http", "echo", "cut-echo", "echo-in-stream", "redirect"],
)
def test_no_failure_shows_a_key_or_a_password(scripted, caplog, reply, in_url):
    caplog.set_level(logging.INFO)
    scripted.otherwise = reply
    arguments = [with_login(scripted)] if in_url else [scripted.url, SECRET]
    with Client(*arguments, max_retries=0) as client, pytest.raises(ServerError) as caught:
        CALLS["stream"](client)
    assert SECRET[:8] not in all_that_it_shows(caught.value) + caplog.text + repr(client)


@pytest.mark.parametrize("command", ["doctor", "dump", "eval"])
def test_no_command_shows_a_password(scripted, tmp_path, command):
    scripted.otherwise = b""
    (corpus := tmp_path / "corpus.txt").write_text("Hello\n")
    (task := tmp_path / "task.yaml").write_text("task: none\n")
    own = {"dump": [corpus, tmp_path / "out"], "eval": ["--tasks", task]}
    flags = [*own.get(command, ()), "--server", with_login(scripted), "--verbose"]
    done = forked(command, "model", *flags)
    assert f"The connection to {scripted.url}" in done.stdout + done.stderr
    assert SECRET not in done.stdout + done.stderr
    assert set(scripted.logins) == {BASIC}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        ((308, {"Location": "https://localhost/v1/x"}, b""), 308, "redirects to https://localhost"),
        ((502, {}, b"<html>Bad Gateway</html>"), 502, "Check that the server behind"),
        ((504, {}, b""), 504, "Check that the server behind"),
        ((401, {}, b""), 401, "api_key"),
        ((405, {}, b""), 405, "answered 405|lacks the route"),
        ((200, GZIP | EVENTS, b"not gzip"), None, "cannot be decompressed"),
        ((503, GZIP, b"not gzip"), 503, "cannot be decompressed"),
        ((200, {}, b"<html>"), None, "Check that base_url is a vLLM"),
        ((200, {"Content-Type": "application/octet-stream"}, b"x"), None, "base_url is a vLLM"),
        ((200, EVENTS, b"data: 1\n\n"), None, "Check that base_url is a vLLM"),
        ((200, {}, b'{"choices": [1, 1], "pairs": [1]}'), None, "Check that base_url is a vLLM"),
        ((200, {}, b'{"choices": [1]}'), None, "Check that base_url is a vLLM"),
        (b"", None, "connection to .* failed"),
    ],
)
def test_a_failure_is_a_server_error_with_its_own_cause(scripted, call, reply, status, cause):
    scripted.otherwise = reply
    with (
        Client(scripted.url, max_retries=0) as client,
        pytest.raises(ServerError, match=cause) as caught,
    ):
        CALLS[call](client)
    assert caught.value.status == status
    assert 'encoding="base64"' not in str(caught.value)


@pytest.mark.parametrize(
    "reply",
    [
        (500, {}, b"Internal Server Error"),
        (200, {"Content-Type": "application/json"}, bytes(8) + b'{"__metadata__": {}}'),
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
    ],
)
def test_a_proxy_that_fails_on_a_binary_reply_is_still_suspected(scripted, reply):
    scripted.otherwise = reply
    with pytest.raises(ServerError, match='encoding="base64"'):
        Client(scripted.url, max_retries=0).score("a")


def test_a_forward_proxy_that_refuses_or_is_misspelt(scripted, monkeypatch):
    scripted.otherwise = 407, {}, b""
    monkeypatch.setenv("https_proxy", scripted.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ServerError, match="407"):
        Client(scripted.url.replace("http", "https"), max_retries=0).score("a")
    monkeypatch.setenv("https_proxy", f"http://user:{SECRET}/x@localhost")
    with pytest.raises(ValueError, match="HTTPS_PROXY") as caught:
        Client(scripted.url)
    assert SECRET not in all_that_it_shows(caught.value)


@pytest.mark.parametrize("status", [429, 529])
def test_an_overloaded_server_gets_the_same_request_again(scripted, status):
    scripted.script = [(status, {}, b"")] * 3
    assert len(Client(scripted.url).score(["a", "b"])) == 2
    scripted.otherwise, scripted.logins = (status, {}, b""), []
    with pytest.raises(ServerError, match=f"answered {status}"):
        Client(scripted.url, max_retries=2).score(["a", "b"])
    assert len(scripted.logins) == 3  # It was not halved.


@pytest.mark.parametrize(
    "words",
    [
        ["doctor", f"--apikey={SECRET}"],
        ["eval", "model", "--tasks", "a", "--server", "http://localhost:1", f"--apikey={SECRET}"],
        ["lens", "model", "text", "--server", f"http://u:{SECRET}@localhost", "--api-key", SECRET],
        ["score", "model", "text", "--sever", f"http://u:{SECRET}@localhost", "--apikey", SECRET],
    ],
    ids=lambda words: words[0],
)
def test_a_flag_that_is_misspelt_or_out_of_place_is_named_without_its_secret(words):
    done = forked(*words)
    assert "--api" in done.stderr
    assert SECRET not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (b"", "unreachable"),
        ("silent", "timed_out"),
        ((404, {}, b'{"detail": "No model, or no such thing"}'), "no_route"),
        (
            (404, {}, b'{"error": {"message": "?", "type": "NotFoundError", "code": 404}}'),
            "unknown_model",
        ),
        ((500, {}, b'{"error": "In any words. [vllm-logits: rows_failed]"}'), "rows_failed"),
        ((500, {}, b'{"error": "This request could not be given its logits"}'), None),
    ],
)
def test_an_errors_code_does_not_depend_on_its_words(scripted, reply, code):
    scripted.otherwise = reply
    with pytest.raises(ServerError) as caught:
        Client(scripted.url, max_retries=0, timeout=0.5 if reply == "silent" else 60).score(
            "a", "b"
        )
    assert caught.value.code == code
    assert pickle.loads(pickle.dumps(caught.value)).code == code
