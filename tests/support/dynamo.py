"""Starts Dynamo's real front end and workers. Workers listen on every network interface, so this
runs only in a network namespace that has nothing but loopback.
"""

import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys

import httpx2
import openai

from support.chats import HELLO
from support.engines import DEFAULTS, flags
from support.servers import FORK, free_port, wait_until
from vllm_logits import Client, Logits
from vllm_logits.client.replies import Choice
from vllm_logits.request.settings import VIEWS

WITHOUT_PLUGIN = {"VLLM_PLUGINS": "vllm_logits_cpu"}
_LISTENERS = ("HTTP", "TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
# ExampleConnector is vLLM's only KV connector that needs no GPU, and Dynamo does not know it. It
# passes no state between workers, so it can borrow the protocol of another that passes none.
_WITH_EXAMPLE_CONNECTOR = """
import runpy
from dynamo.vllm import kv_connector_protocols as known
known.KV_CONNECTOR_PROTOCOLS["ExampleConnector"] = known.LMCacheMPConnectorProtocol
runpy.run_module("dynamo.vllm", run_name="__main__")
"""


class Process:
    def __init__(self, arguments, env, log):
        self._log, self._is_ours = log, True
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                [sys.executable, *arguments, "--discovery-backend", "file"],
                env=env,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def log(self):
        return self._log.read_text(errors="replace")

    def is_running(self):
        return self._process.poll() is None

    def stop(self):
        """Stops a worker gracefully. Unlike a killed one, it tells the front end as it leaves."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self.kill()

    def kill(self):
        if self._is_ours:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._is_ours = False  # Another process may get its id, and must not be killed.


class Cluster:
    """Runs one front end and its workers. Each model name has workers of its own."""

    def __init__(self, folder, *front_end_flags):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-dynamo`"
        port = free_port()
        self.url, self.folder, self.processes = f"http://127.0.0.1:{port}", folder, []
        self._env = os.environ | FORK | {f"DYN_{each}_HOST": "127.0.0.1" for each in _LISTENERS}
        self._env |= {"DYN_FILE_KV": str(folder / "discovery"), "HF_HUB_OFFLINE": "1"}
        self.http = httpx2.Client(base_url=self.url, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0)
        address = ("--http-host", "127.0.0.1", "--http-port", str(port))
        self.front_end = self._start(["-m", "dynamo.frontend", *address, *front_end_flags])

    def add_worker(self, model, name, env=None, allows_all=True, **options):
        if allows_all:
            given = options.get("additional_config", {}).get("logits", {})
            options["additional_config"] = {"logits": {"allowed_views": list(VIEWS)} | given}
        program = ["-m", "dynamo.vllm"]
        if "disaggregation_mode" in options:
            program = ["-c", _WITH_EXAMPLE_CONNECTOR]
            # That connector stops its engine on a prompt of one token, or after a longer local hit.
            options |= {"enable_prefix_caching": False, "max_num_batched_tokens": 256}
            options["kv_transfer_config"] = {
                "kv_connector": "ExampleConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"shared_storage_path": str(self.folder / name)},
            }
        options = DEFAULTS | {"model": model, "served_model_name": name} | options
        options["namespace"] = _namespace(name)
        return self._start([*program, *flags(options)], env)

    def wait_for(self, name, *workers):
        """Waits until the front end knows every worker, and answers a request without logits."""

        def answers():
            with contextlib.suppress(httpx2.TransportError):
                are_known = len(self.worker_ids(name)) == len(workers)
                body = {"model": name, "messages": HELLO[:1], "max_tokens": 1}
                return are_known and self.http.post("/v1/chat/completions", json=body).is_success

        def is_settled():
            for process in (self.front_end, *workers):
                assert process.is_running(), process.log()[-5000:]
            return answers()

        wait_until(is_settled, f"{name} answers", 240)

    def worker_ids(self, name):
        known, wanted = self.http.get("/health").json().get("instances", []), _namespace(name)
        return [
            x["instance_id"]
            for x in known
            if (x["namespace"], x["endpoint"]) == (wanted, "generate")
        ]

    def requests_received(self):
        return sum(worker.log().count("request received") for worker in self.processes[1:])

    def wait_for_requests(self, count):
        wait_until(lambda: self.requests_received() >= count, "the workers have the requests")

    def post(self, **body):
        return self.http.post("/v1/completions", json=body)

    def client(self, name, **options):
        return Client(self.url, frontend="dynamo", model=name, progress=False, **options)

    def close(self):
        for process in self.processes:
            process.kill()

    def _start(self, arguments, env=None):
        log = self.folder / f"{len(self.processes)}.log"
        self.processes.append(process := Process(arguments, self._env | (env or {}), log))
        return process


def _namespace(name):
    return re.sub(r"\W", "", name).lower()


def nvext(ask, n=1):
    fields = ["engine_data", "worker_id", *["completion_token_ids"] * (n == 1)]
    return {"annotations": [f"logits:{json.dumps(ask)}"], "extra_fields": fields}


def _concat(choices, name):
    pieces = [rows for choice in choices if (rows := getattr(choice, name)) is not None]
    return Logits.concat(pieces) if pieces else None


def joined(chunks):
    """Returns the reply that the chunks of one of our client's streams add up to."""
    chunks, outputs = list(chunks), []
    choices = [choice for chunk in chunks for choice in chunk.outputs]
    for index in sorted({choice.index for choice in choices}):
        own = [choice for choice in choices if choice.index == index]
        rows = {name: _concat(own, name) for name in ("logits", "processed_logits")}
        text, ids = "".join(x.text for x in own), [id_ for x in own for id_ in x.token_ids]
        reason = own[-1].finish_reason
        outputs.append(Choice(index=index, text=text, token_ids=ids, finish_reason=reason, **rows))
    [first] = [chunk for chunk in chunks if chunk.prompt_token_ids is not None]
    return dataclasses.replace(first, outputs=outputs)
