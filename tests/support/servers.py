"""A real `vllm serve` on loopback."""

import contextlib
import json
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import openai
import pytest

from support import forkserver
from support.engines import DEFAULTS, VLLM, flags
from support.marking import starts_engine
from support.models import SMOLLM

NAME = SMOLLM  # Every server answers to the model name that the docs' examples use.
VLLM_PROGRAM = Path(sys.executable).parent / "vllm"
# With this environment, a server starts in seconds: it comes from `support.forkserver`, and forks
# its engine core. Without it, both are new interpreters, as they are for a user.
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
# On /inference/v1/generate, vLLM 0.31 itself breaks off most streams of several choices.
STREAMED_CHOICES = 2 if VLLM >= (0, 32) else 1
OFFERS_HEAD = {
    "additional_config": {"logits": {"serve_head": True}},
    "enable_prompt_tokens_details": True,
}


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


class Server:
    def __init__(self, pid, port, key, log):
        self.pid = pid
        self.port, self.key, self.url, self._log = port, key, f"http://127.0.0.1:{port}", log
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)

    def post(self, path=None, **body):
        """Posts `body`, by default to the completions route, or to chat if it has messages.

        Sampling is greedy unless the body has `n`.
        """
        path = path or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        return self.http.post(path, json={"model": NAME, "temperature": int("n" in body)} | body)

    def json(self, path=None, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def chunks(self, path=None, **body):
        response = self.post(path, **body, stream=True)
        assert response.status_code == 200, response.text
        *events, done, nothing = response.text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    def metric(self, series):
        """Returns the sum of the Prometheus series whose names start with `series`."""
        lines = re.findall(rf"^{re.escape(series)}\S* (\S+)$", self.http.get("/metrics").text, re.M)
        return sum(map(float, lines))

    def memory(self):
        """Returns the API server's resident bytes of anonymous and shared memory."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", status, re.M)))

    def is_idle(self):
        return not self.metric("vllm_logits_inflight") + self.metric("vllm:num_requests_running")

    def is_up(self):
        with contextlib.suppress(httpx2.TransportError):
            return self.http.get("/health").is_success

    def log(self):
        return Path(self._log.name).read_text(errors="replace")


@starts_engine
@contextlib.contextmanager
def serve(model, env=None, program=VLLM_PROGRAM, **options):
    """Yields a running `Server`. Afterwards, checks that it logged no unexpected traceback."""
    options = (
        DEFAULTS | {"host": "127.0.0.1", "port": free_port(), "served_model_name": NAME} | options
    )
    command, env = [program, "serve", model, *flags(options)], env or {}
    fork = program == VLLM_PROGRAM and FORK.items() <= env.items()
    with (
        tempfile.NamedTemporaryFile("ab") as file,
        forkserver.started(command, env, file, file, fork) as process,
    ):
        server = Server(process.pid, options["port"], options.get("api_key"), file)
        wait_until(lambda: process.poll() is not None or server.is_up(), "vLLM is up", 500)
        assert process.poll() is None, server.log()
        yield server
        log = server.log()
        if VLLM < (0, 32):  # It logs each refusal on /generative_scoring with a traceback.
            log = re.sub(r"during generation\n.*Traceback(?s:.*?)LogitsRequestError", "", log)
        # The failures that `support.failing` causes are logged on purpose.
        log = re.sub(r"logits failed\.\n.*Traceback(?s:.*?)\(simulated\)\n", "", log)
        assert "Traceback" not in log, log


@contextlib.contextmanager
def unread(server, body):
    """Sends a completion request and yields the socket, without reading the reply."""
    content = json.dumps(body).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {server.key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(head.encode() + content)
        yield connection
