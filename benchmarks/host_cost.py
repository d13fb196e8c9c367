"""What scores cost the host over HTTP: processor time in the API server and in the client.

Behind a GPU this is the limit, so the model here has next to no arithmetic. Stock is a server
without the plugin, asked in each way that it offers, and the cheapest of those counts.
"""

import argparse
import asyncio
import base64
import contextlib
import gc
import io
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import workload  # isort: skip

import aiohttp
import numpy as np
import orjson
import torch
from support.oracle import Oracle
from support.servers import Server, serve
from timing import machine

from vllm_logits import Client

ENGINE = {
    "enable_prefix_caching": False,  # which would skip the repeated prompts
    "enable_scale_out": True,
    "max_logprobs": 128,
    "max_model_len": 512,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 256,
}
TOKENS, COMPLETIONS = "/inference/v1/generate", "/v1/completions"
LONG, SHORT = workload.prompts(32, 500, 512), workload.prompts(1000, 16, 512)
FEW, IDS = SHORT[:64], [5, 50, 300, 500]
STUDENT = np.random.default_rng(0).integers(0, 512, (32, 500, 32), np.int32)
GREEDY = {"max_tokens": 1, "temperature": 0}
DECODE = {"max_tokens": 32, "temperature": 0, "ignore_eos": True}


@dataclass
class Case:
    """`check` fails unless what `run` returned is what transformers gives."""

    server: Server
    run: Callable[[], Any]
    check: Callable[[Any], None]
    seconds: list[tuple[float, float]] = field(default_factory=list)  # the server's; the client's

    def measure(self) -> None:
        clock = (~self.server.pid << 3) | 2  # Linux's id for another process's processor time
        before = time.clock_gettime(clock), time.process_time()
        result = self.run()
        client = time.process_time() - before[1]
        time.sleep(0.05)  # for the server to free the reply
        self.seconds.append((time.clock_gettime(clock) - before[0], client))
        self.check(result)

    def totals(self) -> np.ndarray:
        return np.sum(self.seconds[1:], axis=1)  # the first round warms up


@dataclass
class Contest:
    """`plain` sends the same prompts to stock in one list, and asks for no scores."""

    rows: int
    ours: Case
    plain: Case
    stock: list[Case]


def post_all(server: Server, path: str, bodies: list[dict[str, Any]]) -> list[Any]:
    """The cheapest client that we know. Replies are parsed, and not turned into tensors."""

    async def post(session: aiohttp.ClientSession, body: dict[str, Any]) -> Any:
        content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        async with session.post(server.url + path, data=content) as response:
            return orjson.loads(await response.read())

    async def run() -> list[Any]:
        headers = {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
            return await asyncio.gather(*(post(session, body) for body in bodies))

    return asyncio.run(run())


def contests(ours: Server, stock: Server, client: Client, oracle: Oracle) -> dict[str, Contest]:
    """Each case checks the result of its last prompt."""

    def logprobs(prompt: list[int]) -> torch.Tensor:
        return oracle.logits(prompt).log_softmax(1)

    def close(got: Any, want: torch.Tensor) -> None:
        torch.testing.assert_close(torch.as_tensor(got).float(), want, rtol=0, atol=1e-4)

    def by_tokens(prompts: list[Any], params: list[dict[str, Any]], check: Any) -> Case:
        bodies = [
            {"token_ids": prompt, "sampling_params": own | {"detokenize": False}}
            for prompt, own in zip(prompts, params, strict=True)
        ]
        return Case(stock, partial(post_all, stock, TOKENS, bodies), lambda all: check(all[-1]))

    def in_a_list(prompts: list[Any], options: dict[str, Any], check: Any) -> Case:
        body = {"prompt": prompts, "return_tokens_as_token_ids": True} | options
        run = partial(post_all, stock, COMPLETIONS, [body])
        return Case(stock, run, lambda replies: check(replies[0]["choices"][-1]))

    def check_prompt_logprobs(holder: dict[str, Any]) -> None:
        rows = [sorted(e["logprob"] for e in row.values()) for row in holder["prompt_logprobs"][1:]]
        close([row[:-129:-1] for row in rows], logprobs(LONG[-1])[:-1].topk(128).values)

    def check_generated(reply: dict[str, Any]) -> None:
        [choice] = reply["choices"]
        entries = (row["top_logprobs"] for row in choice["logprobs"]["content"])
        rows = [[entry["logprob"] for entry in row] for row in entries]
        close(rows, oracle.generated(FEW[-1], choice["token_ids"]).log_softmax(1).topk(20).values)

    def check_first_generated(choice: dict[str, Any]) -> None:
        top = sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)
        close(top, logprobs(FEW[-1])[-1].topk(20).values)

    def check_last_ids(choice: dict[str, Any]) -> None:
        [top] = choice["logprobs"]["top_logprobs"]
        close([top[f"token_id:{id_}"] for id_ in IDS], logprobs(SHORT[-1])[-1, IDS])

    def check_plain(choice: dict[str, Any]) -> None:
        assert choice["finish_reason"] in ("length", "stop")

    def check_at_ids(reply: dict[str, Any]) -> None:
        got = np.load(io.BytesIO(base64.b64decode(reply["prompt_token_id_logprobs"])))
        close(got, logprobs(LONG[-1]).gather(1, torch.tensor(STUDENT[-1]).long())[:-1])

    def scoring(prompts: list[Any], last_view: dict[str, Any], **options: Any) -> Case:
        run = partial(client.score, prompts, **options)
        return Case(ours, run, lambda all: oracle.check_prompt(all[-1], prompts[-1], last_view))

    def plain(prompts: list[Any], options: dict[str, Any]) -> Case:
        return in_a_list(prompts, options, check_plain)

    top, last, ask = {"top_k": 128}, {"start": -1, "gather": IDS}, {"output": {"top_k": 20}}
    views = [{"gather": ids} for ids in STUDENT]
    top_128 = [GREEDY | {"flat_logprobs": True, "prompt_logprobs": 128}] * len(LONG)
    top_20 = DECODE | {"logprobs": 20}
    last_ids = GREEDY | {"logprob_token_ids": IDS, "logprobs": len(IDS)}
    at_ids = [GREEDY | {"prompt_logprob_token_ids": ids[:-1]} for ids in STUDENT]
    generate = partial(client.generate, FEW, ask, **DECODE)
    return {
        "32 prompts of 500 tokens, top-128": Contest(
            16_000,
            scoring(LONG, top, **top),
            plain(LONG, GREEDY),
            [by_tokens(LONG, top_128, check_prompt_logprobs)],
        ),
        "32 prompts of 500 tokens, 32 ids for each position": Contest(
            16_000,
            scoring(LONG, views[-1], views=views),
            plain(LONG, GREEDY),
            [by_tokens(LONG, at_ids, check_at_ids)],
        ),
        "64 prompts, 32 generated tokens each, top-20": Contest(
            2048,
            Case(ours, generate, lambda replies: oracle.check(replies[-1], ask)),
            plain(FEW, DECODE),
            [
                by_tokens(FEW, [top_20] * len(FEW), check_generated),
                in_a_list(FEW, top_20, check_first_generated),
            ],
        ),
        "1,000 prompts of 16 tokens, 4 ids at the last position": Contest(
            1000,
            scoring(SHORT, last, **last),
            plain(SHORT, GREEDY),
            [in_a_list(SHORT, last_ids, check_last_ids)],
        ),
    }


def report(name: str, contest: Contest) -> None:
    def cost(case: Case) -> str:
        return f"{np.median(case.totals()) / contest.rows * 1e6:,.1f}"

    def ratio(a: Case, b: Case) -> str:
        low, median, high = np.percentile(a.totals() / b.totals(), [25, 50, 75])
        return f"{median:.3g} ({low:.3g} to {high:.3g})"

    ours, plain = contest.ours, contest.plain
    stock = min(contest.stock, key=lambda case: np.median(case.totals()))
    cells = (name, cost(ours), cost(stock), cost(plain), ratio(stock, ours), ratio(ours, plain))
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = workload.model_path("tiny", folder)
        ours = stack.enter_context(serve(model, **ENGINE))
        stock = stack.enter_context(serve(model, {"VLLM_PLUGINS": "vllm_logits_cpu"}, **ENGINE))
        client = stack.enter_context(Client(ours.url, progress=False))
        print(f"{machine()}; microseconds a row\n")
        print("| case | ours | stock | plain | stock over ours | ours over plain |")
        print("|---" * 6 + "|")
        held = contests(ours, stock, client, Oracle(model))
        gc.freeze()  # so that no contestant pays for walking the oracle's objects
        for name, contest in held.items():
            for _ in range(args.rounds + 1):
                for case in (contest.ours, contest.plain, *contest.stock):
                    case.measure()
            report(name, contest)


if __name__ == "__main__":
    main()
