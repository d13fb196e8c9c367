"""What top-100 teacher scores cost the host: `TeacherClient` beside TRL's own client on stock.

The method and the model are those of host_cost.py.
"""

import contextlib
import gc
import tempfile
from functools import partial
from typing import Any

import workload  # isort: skip

import cpu_time
import numpy as np
import torch
from cpu_time import Case, with_quartiles
from host_cost import ENGINE, LONG
from support.oracle import Oracle
from support.servers import serve
from timing import machine
from trl.generation.vllm_client import VLLMClient

from vllm_logits.integrations.trl import TeacherClient

# The prompts are short, as TRL's client also pays for rows of those that it then drops.
SEQUENCES, PROMPT, ROUNDS = LONG[:8], 16, 5
BOTH = ("server", "client")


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
            Case(server.pid, partial(client.get_sequence_logprobs, SEQUENCES, lengths, 100), check)
            for server, client in clients
        ]
        gc.freeze()  # so that no contestant pays for walking the oracle's objects
        cpu_time.measure(cases, ROUNDS)
    rows = sum(len(ids) - PROMPT for ids in SEQUENCES)
    print(f"{machine()}; microseconds a row\n")
    print("| client | server | client | both |\n|---|---|---|---|")
    for name, case in zip(("TeacherClient", "TRL's own"), cases, strict=True):
        columns = (["server"], ["client"], BOTH)
        costs = np.array([np.median(case.seconds(*processes)) for processes in columns])
        print(f"| {name} | {' | '.join(f'{cost:,.1f}' for cost in costs / rows * 1e6)} |")
    ratios = cases[1].seconds(*BOTH) / cases[0].seconds(*BOTH)
    print(f"\nTRL's own over ours: {with_quartiles(ratios)}")


if __name__ == "__main__":
    main()
