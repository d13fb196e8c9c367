"""Measures the CPU time that scores add to a decode step in the engine's process.

A GPU waits for that process between steps. All cases run on one multi-process engine, since two
engines differ in speed by more than the plugin costs. The stock requests do not ask for logits, so
the plugin does not touch them. host_cost.py runs this too.
"""

import os
import tempfile
from functools import partial
from typing import Any

import workload  # isort: skip

import cpu_time
import numpy as np
import torch
from cpu_time import Case, with_quartiles
from support.oracle import Oracle
from vllm import LLM, SamplingParams

PROMPTS, STEPS = workload.prompts(256, 4, 512), 64
OWN_VIEWS = [
    {"gather": ids, "temperature": 0.5 + i / 256}
    for i, ids in enumerate(workload.prompts(len(PROMPTS), 20, 512))
]
SAMPLING = {"max_tokens": STEPS, "temperature": 0, "ignore_eos": True, "detokenize": False}


def cases_on(llm: LLM, oracle: Oracle) -> dict[str, Case]:
    """Returns the cases, of which the first asks for no scores. Each checks its last request."""

    def case(options: list[dict[str, Any]], check: Any) -> Case:
        params = [SamplingParams(**SAMPLING | each) for each in options]
        prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
        run = partial(llm.generate, prompts, params, use_tqdm=False)
        return Case(os.getpid(), run, lambda outputs: check(outputs[-1]))

    def ours(asks: list[dict[str, Any]]) -> Case:
        options = [{"extra_args": {"logits": ask}} for ask in asks]
        return case(options, lambda output: check_ours(output, asks[-1]))

    def check_ours(output: Any, ask: dict[str, Any]) -> None:
        [(part, view)] = ask.items()
        if part == "processed":  # Greedy sampling leaves the logits as they are.
            output.outputs[0].logits = output.outputs[0].processed_logits
            output.outputs[0].processed_logits = None
        oracle.check(output, {"output": view})

    def check_stock(output: Any) -> None:
        [choice] = output.outputs
        want = oracle.generated(PROMPTS[-1], choice.token_ids).log_softmax(1).topk(20).values
        got = torch.tensor(choice.logprobs.logprobs).view(STEPS, -1)[:, -20:]
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4)

    count = len(PROMPTS)
    return {
        "no scores": case([{}] * count, lambda output: oracle.check(output, {})),
        "stock, logprobs=20": case([{"logprobs": 20, "flat_logprobs": True}] * count, check_stock),
        "top-20": ours([{"output": {"top_k": 20}}] * count),
        "own 20 ids and temperature": ours([{"output": view} for view in OWN_VIEWS]),
        "the same, processed": ours([{"processed": view} for view in OWN_VIEWS]),
    }


def report(model: str, rounds: int) -> None:
    sizes = {"max_model_len": 128, "max_num_seqs": len(PROMPTS), "max_num_batched_tokens": 2048}
    llm = LLM(model, enable_prefix_caching=False, **sizes)
    cases = cases_on(llm, Oracle(model))
    cpu_time.measure(list(cases.values()), rounds)
    llm.llm_engine.engine_core.shutdown()
    print("\n| a decode step | engine, ms | added to no scores | caller, ms |")
    print("|---" * 4 + "|")
    plain = cases["no scores"].seconds("engine")
    for name, case in cases.items():
        engine, caller = (np.median(case.seconds(x)) / STEPS * 1e3 for x in ("engine", "client"))
        added = with_quartiles(case.seconds("engine") / plain - 1, ".0%")
        print(f"| {name} | {engine:.1f} | {added} | {caller:.1f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report(workload.model_path("tiny", folder), rounds=11)
