"""Puts a server under mixed load, fails on any 5xx or wrong row, and reports its memory growth.

32 clients send 2,000 requests over loopback. A tenth of the requests are invalid, and in another
tenth the client disconnects early. The model is the tests' random two-layer Llama with a vocabulary
of 50,000, and every row is checked against transformers.
"""

import asyncio
import collections
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import conftest  # noqa: F401  (Importing it sets the tests' environment variables.)
import httpx2
import psutil
from support.models import TinyModels, tokens
from support.oracle import Oracle
from support.servers import Server, serve, wait_until
from timing import machine

from vllm_logits import AsyncClient, Logits, ServerError

REQUESTS, WARM_UP, CLIENTS = 2000, 400, 32
VIEWS = [{}, {"top_k": 20}, {"top_k": 128, "temperature": 2}, {"gather": [9, 3]}, {"dense": True}]
INVALID = [{"topk": 5}, {"top_k": 10**6}, {"gather": [-1]}, {"temperature": 0}]


class Load:
    def __init__(self, server: Server, oracle: Oracle) -> None:
        self.server, self.oracle = server, oracle
        self.outcomes: collections.Counter[str] = collections.Counter()

    async def run(self, seeds: range) -> None:
        pending = iter(seeds)

        async def one_client() -> None:
            async with (
                AsyncClient(self.server.url, max_retries=0) as client,
                httpx2.AsyncClient(base_url=self.server.url, timeout=600) as http,
            ):
                for seed in pending:
                    try:
                        self.outcomes[await self.request(client, http, seed)] += 1
                    except ServerError as error:
                        self.outcomes[f"FAILED with {error.status}"] += 1
                    except AssertionError:
                        self.outcomes["FAILED with wrong rows"] += 1

        await asyncio.gather(*(one_client() for _ in range(CLIENTS)))

    async def request(self, client: AsyncClient, http: httpx2.AsyncClient, seed: int) -> str:
        """Sends the request that `seed` determines, checks the reply, and returns the outcome."""
        rng = random.Random(seed)
        prompt, stream = tokens(rng.randint(1, 48), seed), rng.random() < 0.4
        logits = {"prompt": rng.choice(VIEWS), "output": rng.choice(VIEWS)}
        options = {"max_tokens": rng.randint(1, 8), "seed": seed}
        body = {"prompt": prompt, "stream": stream, "logits": logits, **options}
        if seed % 10 == 0:
            logits["prompt"] = rng.choice(INVALID)
            status = (await http.post("/v1/completions", json=body)).status_code
            return "refused with 400" if status == 400 else f"FAILED with {status}"
        if seed % 10 == 1:
            await self.hang_up(body | {"max_tokens": 100, "ignore_eos": True}, rng.uniform(0, 2))
            return "hung up"
        if stream:
            await self.check_stream(client, prompt, logits, options)
        else:
            encoding = {"encoding": rng.choice(["binary", "binary", "base64", "json"])}
            options["n"] = rng.choice([1, 1, 2])
            [reply] = await client.generate([prompt], logits | encoding, **options)
            self.oracle.check(reply, logits)
        return "right rows"

    async def check_stream(
        self, client: AsyncClient, prompt: list, logits: dict, options: dict
    ) -> None:
        chunks = [chunk async for chunk in client.stream(prompt, logits, **options)]
        rows = Logits.concat(chunk.prompt_logits for chunk in chunks if chunk.prompt_logits)
        self.oracle.check_prompt(rows, prompt, logits["prompt"])
        pieces = [piece for chunk in chunks for piece in chunk.outputs if piece.token_ids]
        token_ids = [id_ for piece in pieces for id_ in piece.token_ids]
        rows = Logits.concat(piece.logits for piece in pieces)
        self.oracle.check_generated(rows, prompt, token_ids, logits["output"])

    async def hang_up(self, body: dict, after: float) -> None:
        """Sends a request, reads nothing, and closes the connection `after` seconds later."""
        _, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        with contextlib.closing(writer):
            content = json.dumps(body)
            writer.write(
                "POST /v1/completions HTTP/1.1\r\nHost: load\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(content)}\r\n\r\n{content}".encode()
            )
            await asyncio.sleep(after)


def resident_mib(server: Server) -> dict[str, float]:
    wait_until(server.is_idle, "the server is idle")
    time.sleep(3)  # A server returns freed memory to the OS once it has been idle for a second.
    front_end = psutil.Process(server.pid)
    groups = {"API server": [front_end], "engine": front_end.children(recursive=True)}
    return {name: sum(p.memory_info().rss for p in group) / 2**20 for name, group in groups.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = TinyModels(Path(folder))["wide"]
        with serve(model, max_num_seqs=64, max_num_batched_tokens=256) as server:
            oracle = Oracle(model)
            asyncio.run(Load(server, oracle).run(range(REQUESTS, REQUESTS + WARM_UP)))
            load, warm, began = Load(server, oracle), resident_mib(server), time.monotonic()
            asyncio.run(load.run(range(REQUESTS)))
            seconds, end = time.monotonic() - began, resident_mib(server)
            errors = server.metric(
                'http_requests_total{handler="/v1/completions",method="POST",status="5'
            )
            too_large = {"prompt": [tokens(200)] * 100, "logits": {"prompt": {"dense": True}}}
            refusal = server.post(**too_large)
    print(f"{machine()}; {REQUESTS:,} requests in {seconds:.0f} s")
    print(dict(load.outcomes), f"and {errors:.0f} 5xx by the server's own count")
    for name in warm:
        print(
            f"{name}: {warm[name]:.0f} MiB warm, {end[name] / warm[name]:.3f} times that at the end"
        )
    print(f"past the limit: {refusal.status_code} in {refusal.elapsed.total_seconds():.2f} s")
    sys.exit(bool(errors) or any(outcome.startswith("FAILED") for outcome in load.outcomes))


if __name__ == "__main__":
    main()
