"""The client against a scripted server on loopback, which fails in ways a real one rarely does."""

import http.server
import json
import threading
import time

import pytest
import torch

from vllm_logits import Client, Logits, ServerError
from vllm_logits.client import transport
from vllm_logits.protocol import wire

ROWS = Logits(vocab_size=2, entropy=torch.ones(1))
REPLY = {"choices": [{"index": 0, "text": "a\u2028b", "prompt_logits": ROWS}]}
JSON = b"".join(wire.encode_json(REPLY, "base64"))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        prompts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        with self.server.lock:
            self.server.arrivals.append(time.monotonic())
            step = self.server.script.pop(0) if self.server.script else "ok"
            self.server.active += 1
            self.server.most_active = max(self.server.most_active, self.server.active)
        time.sleep(1 if step == "silent" else 0.02)
        with self.server.lock:
            self.server.active -= 1
        if isinstance(step, int):
            self.answer(
                json.dumps({"error": {"message": "busy"}}).encode(), step, {"Retry-After": 0.2}
            )
        elif isinstance(step, bytes):
            self.answer(
                step, headers={"Content-Type": "text/event-stream"} if b"data:" in step else {}
            )
        elif step == "cut":
            self.answer(JSON[:10], headers={"Content-Length": len(JSON)})
        elif step == "ok":
            count = len(prompts) if isinstance(prompts, list) else 1
            self.server.sizes.append(count)
            reply = {"choices": REPLY["choices"] * count}
            self.answer(b"".join(wire.encode_json(reply, "base64")))

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_DELAY", 0.01)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.arrivals, server.lock = [], [], threading.Lock()
        server.active = server.most_active = 0
        server.sizes = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_busy_servers_and_broken_connections_are_tried_again(server):
    server.script = [429, 503, "hang up", "cut"]
    assert Client(server.url).score("a")[0].entropy.tolist() == [1]
    assert len(server.arrivals) == 5
    assert server.arrivals[1] - server.arrivals[0] >= 0.2  # Retry-After


@pytest.mark.parametrize(
    ("script", "tries", "message"),
    [
        ([503] * 9, 3, "answered 503: busy"),
        ([429] * 9, 3, "answered 429: busy"),
        (["hang up"] * 9, 3, "connection to .* failed"),
        ([400], 1, "answered 400"),
        ([500], 1, "answered 500"),
        (["silent"], 1, "silent for 0.5 seconds"),
        ([b"<html>"], 1, "cannot be read"),
        ([b"{}"], 1, "has no choices"),
    ],
)
def test_when_it_gives_up(server, script, tries, message):
    server.script = script
    with pytest.raises(ServerError, match=message):
        Client(server.url, max_retries=2, timeout=0.5 if script == ["silent"] else 60).score("a")
    assert len(server.arrivals) == tries


def test_concurrency_is_bounded(server):
    assert len(Client(server.url, max_concurrency=3).score([[1] * 5000] * 12)) == 12
    assert server.most_active in (2, 3)


@pytest.mark.parametrize(
    ("prompts", "view", "sizes"),
    [
        (["a"] * 600, {}, [88, 256, 256]),
        ([[1] * 500] * 20, {}, [4, 16]),
        (["a", [1]] * 3, {}, [3, 3]),
        ([[1] * 100] * 5, {"top_k": 10_000}, [1, 2, 2]),
        ([[1] * 100] * 3, {"dense": True}, [1, 1, 1]),
        ([[1] * 100] * 3, {"dense": True, "start": -1}, [3]),
    ],
)
def test_a_request_is_bounded_in_prompts_tokens_and_bytes(server, prompts, view, sizes):
    assert len(Client(server.url).score(prompts, **view)) == len(prompts)
    assert sorted(server.sizes) == sizes


@pytest.mark.parametrize(("status", "sizes"), [(503, [128, 128, 256]), (413, [128] * 4)])
def test_a_request_that_may_be_too_large_is_halved(server, status, sizes):
    """A full queue passes, and a limit on size holds for the rest of the call."""
    server.script = [status]
    assert len(Client(server.url, max_concurrency=1).score(["a"] * 512)) == 512
    assert server.sizes == sizes


def test_after_a_timeout_prompts_go_one_at_a_time_as_they_may_by_choice(server):
    server.script = ["silent"]
    assert len(Client(server.url, timeout=0.5).score(["a"] * 4)) == 4
    assert len(Client(server.url, max_prompts_per_request=1).score(["a"] * 3)) == 3
    assert server.sizes == [1] * 7


def test_a_refusal_of_every_prompt_ends_a_long_call_early(server):
    server.script = [400] * 10_000
    with pytest.raises(ServerError, match="32 refusals and no success"):
        Client(server.url, progress=False).score(["a"] * 5000)
    assert len(server.arrivals) < 300


def test_rows_are_never_matched_to_the_wrong_prompts_or_cut_short(server):
    aborted = {"choices": [REPLY["choices"][0] | {"finish_reason": "abort"}]}
    server.script = [JSON, b"".join(wire.encode_json(aborted, "base64"))]
    with pytest.raises(ServerError, match="has 1 choices, and not 2"):
        Client(server.url).score(["a", "b"])
    with pytest.raises(ServerError, match="aborted"):
        Client(server.url).score("a")


@pytest.mark.parametrize(
    ("ending", "message"),
    [(b"", "ended early"), (b'data: {"error": {"message": "lost", "code": 500}}\n\n', "500: lost")],
)
def test_a_stream_that_has_begun_is_never_repeated_or_cut_silently(server, ending, message):
    server.script = [503, b": keep-alive\n\ndata: " + JSON + b"\r\n\r\n" + ending]
    stream = Client(server.url).stream("a", {"prompt": {}})
    assert next(stream).outputs[0].text == "a\u2028b"
    with pytest.raises(ServerError, match=message):
        next(stream)
    assert len(server.arrivals) == 2


def test_mistakes_are_caught_before_sending(server):
    with pytest.raises(ValueError, match="base_url must be a URL"):
        Client("localhost:8000")
    with pytest.raises(ValueError, match="Did you mean top_k"):
        Client(server.url).score("a", topk=5)
    with pytest.raises(ValueError, match="A prompt must be a text"):
        Client(server.url).score(["a", None])
    assert Client(server.url).score([]) == server.arrivals == []
