"""A server on loopback that follows a script, and so fails in ways that a real one rarely does."""

import json
import threading
import time

import pytest
import torch
from support.proxies import Quiet, listening

from vllm_logits import Logits
from vllm_logits.client import retries
from vllm_logits.protocol import wire

CHOICE = {"index": 0, "text": "a\u2028b"}
CHOICE["prompt_logits"] = Logits(vocab_size=2, entropy=torch.ones(1))


def as_json(*choices):
    return b"".join(wire.encode_json({"choices": list(choices)}, "base64"))


class Scripted:
    """Answers each request by the next step of `script`, and then always by `otherwise`.

    A step is a tuple of status, headers and body; bytes, which are sent as they are; "ok", which
    gives each prompt a row; or "silent", which waits for a second.
    """

    def __init__(self):
        self.script, self.otherwise, self.delay = [], "ok", 0
        self.arrivals, self.logins, self.sizes = [], [], []
        self.active = self.most_active = 0
        self._lock = threading.Lock()

    def answer(self, handler):
        body = handler.rfile.read(int(handler.headers["Content-Length"] or 0))
        with self._lock:
            self.arrivals.append(time.monotonic())
            self.logins.append(handler.headers["Authorization"])
            step = self.script.pop(0) if self.script else self.otherwise
            self.active += 1
            self.most_active = max(self.most_active, self.active)
        time.sleep(1 if step == "silent" else self.delay)
        with self._lock:
            self.active -= 1
        if step == "ok":
            prompts = json.loads(body)["prompt"]
            self.sizes.append(count := len(prompts) if isinstance(prompts, list) else 1)
            step = 200, {}, as_json(*[CHOICE] * count)
        if isinstance(step, tuple):
            status, headers, step = step
            handler.send_response(status)
            for name, value in headers.items():
                handler.send_header(name, str(value))
            handler.end_headers()
        if isinstance(step, bytes):
            handler.wfile.write(step)


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_DELAY", 0.001)
    server = Scripted()

    class Handler(Quiet):
        def do_POST(self):
            server.answer(self)

        do_GET = do_CONNECT = do_POST

    with listening(Handler) as server.url:
        yield server
