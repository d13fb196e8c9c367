"""What the client says when a server, or the way to it, fails; and what it never says."""

import base64
import http.server
import json
import logging
import threading
import traceback

import pytest
import torch
from support.commands import forked

from vllm_logits import Client, Logits, ServerError
from vllm_logits.client import transport
from vllm_logits.protocol import wire

SECRET = "open-sesame"
REPLY = {"choices": [{"index": 0, "prompt_logits": Logits(vocab_size=2, entropy=torch.ones(1))}]}
JSON = b"".join(wire.encode_json(REPLY, "base64"))
BASIC = "Basic " + base64.b64encode(f"user:{SECRET}".encode()).decode()
GZIP, EVENTS = {"Content-Encoding": "gzip"}, {"Content-Type": "text/event-stream"}
CALLS = {
    "score": lambda client: client.score("a"),
    "tokenize": lambda client: client.score("a", "b"),
    "generate": lambda client: client.generate(["a", "b"], {"prompt": {}}),
    "stream": lambda client: list(client.stream("a", {"prompt": {}})),
    "head": lambda client: client.head(),
}


class Handler(http.server.BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn, and then the last again. Bytes go out as they are."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.logins.append(self.headers["Authorization"])
        reply = self.server.replies[min(len(self.server.logins), len(self.server.replies)) - 1]
        if isinstance(reply, bytes):
            return self.wfile.write(reply)
        status, headers, body = reply
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_CONNECT = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_DELAY", 0.001)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.logins = [(200, {}, JSON)], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.with_login = server.url.replace("//", f"//user:{SECRET}@")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def all_that_it_shows(error):
    """Includes the exceptions that a traceback leaves out, since error trackers report them."""
    if error is None:
        return ""
    earlier = all_that_it_shows(error.__cause__ or error.__context__)
    return "".join([repr(error), *traceback.format_exception_only(error), earlier])


def test_a_key_from_a_file_and_a_login_in_the_url_reach_the_server(server):
    Client(server.url + "\n", f"{SECRET}\r\n").score("a")
    Client(server.with_login.replace("-", "%2D"), "another").score("a")
    Client(server.url).score("a")
    assert server.logins == [f"Bearer {SECRET}", BASIC, None]


@pytest.mark.parametrize("key", [f"{SECRET}\nmore", f"{SECRET}\0", f"{SECRET}é", SECRET.encode()])
def test_a_key_that_cannot_be_a_header_is_refused_unseen(server, key):
    with pytest.raises(ValueError, match="api_key must be one line") as caught:
        Client(server.url, key)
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
def test_no_failure_shows_a_key_or_a_password(server, caplog, reply, in_url):
    caplog.set_level(logging.INFO)
    server.replies = [reply]
    arguments = [server.with_login] if in_url else [server.url, SECRET]
    with Client(*arguments, max_retries=0) as client, pytest.raises(ServerError) as caught:
        CALLS["stream"](client)
    assert SECRET[:8] not in all_that_it_shows(caught.value) + caplog.text + repr(client)


@pytest.mark.parametrize("command", ["doctor", "dump", "eval"])
def test_no_command_shows_a_password(server, tmp_path, command):
    server.replies = [b""]
    (corpus := tmp_path / "corpus.txt").write_text("Hello\n")
    (task := tmp_path / "task.yaml").write_text("task: none\n")
    own = {"dump": [corpus, tmp_path / "out"], "eval": ["--tasks", task]}
    flags = [*own.get(command, ()), "--server", server.with_login, "--verbose"]
    done = forked(command, "model", *flags)
    assert f"The connection to {server.url}" in done.stdout + done.stderr
    assert SECRET not in done.stdout + done.stderr
    assert set(server.logins) == {BASIC}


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
def test_a_failure_is_a_server_error_with_its_own_cause(server, call, reply, status, cause):
    server.replies = [reply]
    with (
        Client(server.url, max_retries=0) as client,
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
def test_a_proxy_that_fails_on_a_binary_reply_is_still_suspected(server, reply):
    server.replies = [reply]
    with pytest.raises(ServerError, match='encoding="base64"'):
        Client(server.url, max_retries=0).score("a")


def test_a_forward_proxy_that_refuses_or_is_misspelt(server, monkeypatch):
    server.replies = [(407, {}, b"")]
    monkeypatch.setenv("https_proxy", server.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ServerError, match="407"):
        Client(server.url.replace("http", "https"), max_retries=0).score("a")
    monkeypatch.setenv("https_proxy", f"http://user:{SECRET}/x@localhost")
    with pytest.raises(ValueError, match="HTTPS_PROXY") as caught:
        Client(server.url)
    assert SECRET not in all_that_it_shows(caught.value)


@pytest.mark.parametrize("status", [429, 529])
def test_an_overloaded_server_gets_the_same_request_again(server, status):
    both = b"".join(wire.encode_json({"choices": REPLY["choices"] * 2}, "base64"))
    server.replies = [(status, {}, b"")] * 3 + [(200, {}, both)]
    assert len(Client(server.url).score(["a", "b"])) == 2
    server.replies, server.logins = [(status, {}, b"")], []
    with pytest.raises(ServerError, match=f"answered {status}"):
        Client(server.url, max_retries=2).score(["a", "b"])
    assert len(server.logins) == 3  # It was not halved.


@pytest.mark.parametrize(
    "words",
    [
        ["doctor", f"--apikey={SECRET}"],
        ["eval", "model", "--tasks", "a", "--server", "http://localhost:1", f"--apikey={SECRET}"],
        ["score", "model", "text", "--server", f"http://u:{SECRET}@localhost", "--api-key", SECRET],
    ],
    ids=lambda words: words[0],
)
def test_a_flag_that_is_misspelt_or_out_of_place_is_named_without_its_secret(words):
    done = forked(*words)
    assert "--api" in done.stderr
    assert SECRET not in done.stdout + done.stderr
