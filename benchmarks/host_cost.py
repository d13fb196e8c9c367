"""Measures the CPU time that scoring over HTTP takes in the client, the API server and the engine.

When the model runs on a GPU, this time limits throughput. To isolate it, the model here does almost
no arithmetic. The baseline, "stock", is a server without the plugin. It is asked for the same
scores in each way that it offers, and the cheapest way is reported.
"""

import argparse
import asyncio
import base64
import contextlib
import gc
import io
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import workload  # isort: skip

import aiohttp
import cpu_time
import decode_step
import numpy as np
import orjson
import torch
from cpu_time import Case, with_quartiles
from support.oracle import Oracle
from support.servers import Server, serve
from timing import machine

from vllm_logits import Client

ENGINE = {
    "enable_prefix_caching": False,  # Prefix caching would skip prompts after the first round.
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
class Comparison:
    """The cases that are compared on one workload, which has `rows` rows of logits.

    `plain` sends the same prompts to stock vLLM in one request and asks for no scores, so it shows
    the least that any case can cost.
    """

    rows: int
    ours: Case
    plain: Case
    stock: list[Case]


def post_all(server: Server, path: str, bodies: list[dict[str, Any]]) -> list[Any]:
    """Posts the bodies concurrently, and returns the parsed JSON replies.

    This is the cheapest client that we know. To favour stock vLLM, it builds no tensors.
    """

    async def post(session: aiohttp.ClientSession, body: dict[str, Any]) -> Any:
        content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        async with session.post(server.url + path, data=content) as response:
            return orjson.loads(await response.read())

    async def run() -> list[Any]:
        headers = {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
            return await asyncio.gather(*(post(session, body) for body in bodies))

    return asyncio.run(run())


def comparisons(
    ours: Server, stock: Server, client: Client, oracle: Oracle
) -> dict[str, Comparison]:
    """Returns the comparison for each workload. A case checks only its last prompt's result."""

    def logprobs(prompt: list[int]) -> torch.Tensor:
        return oracle.logits(prompt).log_softmax(1)

    def close(got: Any, want: torch.Tensor) -> None:
        torch.testing.assert_close(torch.as_tensor(got).float(), want, rtol=0, atol=1e-4)

    def token_route(prompts: list[Any], params: list[dict[str, Any]], check: Any) -> Case:
        bodies = [
            {"token_ids": prompt, "sampling_params": each | {"detokenize": False}}
            for prompt, each in zip(prompts, params, strict=True)
        ]
        return Case(stock.pid, partial(post_all, stock, TOKENS, bodies), lambda got: check(got[-1]))

    def completions_route(prompts: list[Any], options: dict[str, Any], check: Any) -> Case:
        body = {"prompt": prompts, "return_tokens_as_token_ids": True} | options
        run = partial(post_all, stock, COMPLETIONS, [body])
        return Case(stock.pid, run, lambda replies: check(replies[0]["choices"][-1]))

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
        return Case(ours.pid, run, lambda got: oracle.check_prompt(got[-1], prompts[-1], last_view))

    def plain(prompts: list[Any], options: dict[str, Any]) -> Case:
        return completions_route(prompts, options, check_plain)

    top, last, logits = {"top_k": 128}, {"start": -1, "gather": IDS}, {"output": {"top_k": 20}}
    views = [{"gather": ids} for ids in STUDENT]
    top_128 = [GREEDY | {"flat_logprobs": True, "prompt_logprobs": 128}] * len(LONG)
    top_20 = DECODE | {"logprobs": 20}
    last_ids = GREEDY | {"logprob_token_ids": IDS, "logprobs": len(IDS)}
    at_ids = [GREEDY | {"prompt_logprob_token_ids": ids[:-1]} for ids in STUDENT]
    generate = partial(client.generate, FEW, logits, **DECODE)
    return {
        "32 prompts of 500 tokens, top-128": Comparison(
            16_000,
            scoring(LONG, top, **top),
            plain(LONG, GREEDY),
            [token_route(LONG, top_128, check_prompt_logprobs)],
        ),
        "32 prompts of 500 tokens, 32 ids for each position": Comparison(
            16_000,
            scoring(LONG, views[-1], views=views),
            plain(LONG, GREEDY),
            [token_route(LONG, at_ids, check_at_ids)],
        ),
        "64 prompts, 32 generated tokens each, top-20": Comparison(
            2048,
            Case(ours.pid, generate, lambda replies: oracle.check(replies[-1], logits)),
            plain(FEW, DECODE),
            [
                token_route(FEW, [top_20] * len(FEW), check_generated),
                completions_route(FEW, top_20, check_first_generated),
            ],
        ),
        "1,000 prompts of 16 tokens, 4 ids at the last position": Comparison(
            1000,
            scoring(SHORT, last, **last),
            plain(SHORT, GREEDY),
            [completions_route(SHORT, last_ids, check_last_ids)],
        ),
    }


def report(name: str, comparison: Comparison) -> None:
    """Prints a line for the API server with the client, and one for the engine's process."""
    for label, processes in ((name, ("server", "client")), ("  in the engine", ("engine",))):
        ours, plain, *ways = (
            case.seconds(*processes) / comparison.rows * 1e6
            for case in (comparison.ours, comparison.plain, *comparison.stock)
        )
        stock = min(ways, key=np.median)
        costs = (f"{np.median(each):,.1f}" for each in (ours, stock, plain))
        cells = (label, *costs, with_quartiles(stock / ours), with_quartiles(ours / plain))
        print(f"| {' | '.join(cells)} |", flush=True)


def report_http(model: str, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(serve(model, **ENGINE))
        stock = stack.enter_context(serve(model, {"VLLM_PLUGINS": "vllm_logits_cpu"}, **ENGINE))
        client = stack.enter_context(Client(ours.url, progress=False))
        print("\n| microseconds a row | ours | stock | plain | stock over ours | ours over plain |")
        print("|---" * 6 + "|")
        by_name = comparisons(ours, stock, client, Oracle(model))
        gc.freeze()  # Otherwise a case could be charged for a GC pass over the oracle's objects.
        for name, comparison in by_name.items():
            cpu_time.measure([comparison.ours, comparison.plain, *comparison.stock], rounds)
            report(name, comparison)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        model = workload.model_path("tiny", folder)
        report_http(model, args.rounds)
        decode_step.report(model, args.rounds)


if __name__ == "__main__":
    main()
