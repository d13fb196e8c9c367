"""What top-100 teacher scores cost the host: `TeacherClient` beside TRL's own client on stock.

The method and the model are those of host_cost.py.
"""

import contextlib
import gc
import tempfile
from functools import partial
from typing import Any

import workload  # isort: skip

import numpy as np
import torch
from host_cost import ENGINE, LONG, Case
from support.oracle import Oracle
from support.servers import serve
from timing import machine
from trl.generation.vllm_client import VLLMClient

from vllm_logits.integrations.trl import TeacherClient

# The prompts are short, as TRL's client also pays for rows of those that it then drops.
SEQUENCES, PROMPT, ROUNDS = LONG[:8], 16, 5


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = workload.model_path("tiny", folder)
        ours = stack.enter_context(serve(model, **ENGINE))
        stock = stack.enter_context(serve(model, {"VLLM_PLUGINS": "vllm_logits_cpu"}, **ENGINE))
        want = Oracle(model).logits(SEQUENCES[-1])[PROMPT - 1 : -1].log_softmax(1).topk(100).values

        def check(result: dict[str, Any]) -> None:
            got = torch.tensor(result["logprobs"][-1])
            torch.testing.assert_close(got, want, rtol=0, atol=1e-4)

        lengths = [PROMPT] * len(SEQUENCES)
        clients = (ours, TeacherClient(ours.url)), (stock, VLLMClient(base_url=stock.url))
        cases = [
            Case(server, partial(client.get_sequence_logprobs, SEQUENCES, lengths, 100), check)
            for server, client in clients
        ]
        gc.freeze()  # so that no contestant pays for walking the oracle's objects
        for _ in range(ROUNDS + 1):
            for case in cases:
                case.measure()
    rows = sum(len(ids) - PROMPT for ids in SEQUENCES)
    print(f"{machine()}; microseconds a row\n")
    print("| client | server | client | both |\n|---|---|---|---|")
    for name, case in zip(("TeacherClient", "TRL's own"), cases, strict=True):
        costs = np.array([*np.median(case.seconds[1:], axis=0), np.median(case.totals())])
        print(f"| {name} | {' | '.join(f'{cost:,.1f}' for cost in costs / rows * 1e6)} |")
    low, median, high = np.percentile(cases[1].totals() / cases[0].totals(), [25, 50, 75])
    print(f"\nTRL's own over ours: {median:.3g} ({low:.3g} to {high:.3g})")


if __name__ == "__main__":
    main()
