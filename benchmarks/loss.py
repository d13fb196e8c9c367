"""Compares `linear_distillation_loss` with the plain loss and with TRL's chunked loss.

Each call is a forward and a backward pass, from the hidden states of a teacher and a student. It
runs in bfloat16 on a GPU if there is one, and otherwise in float32.
"""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import workload  # noqa: F401  # isort: skip

import numpy as np
import torch
from contestants import DEVICE, Contestant
from hosts import Host
from timing import machine

from vllm_logits import Head, transforms

VOCAB, HIDDEN = 151_936, 2048 if DEVICE == "cuda" else 256
DTYPE, TOLERANCE = (torch.bfloat16, 0.02) if DEVICE == "cuda" else (torch.float32, 1e-4)


class Losses(Contestant):
    def __init__(self) -> None:
        torch.manual_seed(0)
        self._student = torch.nn.Linear(HIDDEN, VOCAB, bias=False, device=DEVICE, dtype=DTYPE)
        self._teacher = Head(torch.randn_like(self._student.weight) * 3 / HIDDEN**0.5)

    def step(self, way: str, rows: int, beta: float) -> Callable[[], Any]:
        torch.manual_seed(1)
        hidden, states = torch.randn(2, rows, HIDDEN, device=DEVICE, dtype=DTYPE)
        student, teacher, hidden = self._student, self._teacher, hidden.requires_grad_()

        def plain() -> torch.Tensor:
            """This is the leanest plain form. `distillation_loss` also handles -inf, with masks."""
            logits = student(hidden), teacher(states)
            pair = [each.log_softmax(1, dtype=torch.float32) for each in logits][
                :: -1 if beta else 1
            ]
            del logits
            return torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True)

        def trl() -> torch.Tensor:
            from trl.trainer.distillation_trainer import _chunked_divergence_loss

            inputs = hidden[None], states[None], student.weight, teacher.weight
            return _chunked_divergence_loss(*inputs, hidden.new_ones(1, rows), beta)[0]

        ways: dict[str, Callable[[], torch.Tensor]] = {
            "ours": lambda: transforms.linear_distillation_loss(
                hidden, student, states, teacher, beta
            ),
            "plain": plain,
            "TRL": trl,
        }

        def run() -> Any:
            gradients = torch.autograd.grad(loss := ways[way](), [hidden, student.weight])
            return loss.item(), *gradients

        return run

    def excerpt(self, result: Any) -> Any:
        return [np.array(result[0]), *(x[:256].float().numpy(force=True) for x in result[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beta", type=int, choices=(0, 1), default=0)
    args = parser.parse_args()
    print(f"{machine()}; {args.rows:,} rows, {VOCAB:,} logits, hidden size {HIDDEN}\n")
    with contextlib.closing(Host(Losses)) as host:
        cases = [("plain", args.rows), ("TRL", args.rows), ("ours", args.rows // 4)]
        found = {case: host.inspect("step", *case, args.beta) for case in cases}
        found["ours", args.rows] = host.inspect("step", "ours", args.rows, args.beta)
        plain_peak, want, _ = found["plain", args.rows]
        print("| loss | rows | extra peak MiB | over the plain loss's | error |")
        print("|---" * 5 + "|")
        for (way, rows), (peak, got, interpreted) in found.items():
            assert not interpreted
            pairs = zip(got, want, strict=True) if rows == args.rows else ()
            error = max((np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs), default=0)
            print(f"| {way} | {rows:,} | {peak >> 20:,} | {peak / plain_peak:.3f} | {error:.0e} |")
            assert error <= TOLERANCE
        seconds = np.array(
            [
                [host.seconds("step", way, args.rows, args.beta) for way in ("ours", "TRL")]
                for _ in range(args.rounds)
            ]
        )
    (ours, trl), ratios = np.median(seconds, 0), seconds[:, 1] / seconds[:, 0]
    print(f"\nOurs takes {ours:.3g} s, and TRL's {trl:.3g} s.", end=" ")
    print(
        f"Its time over ours is {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})."
    )


if __name__ == "__main__":
    main()
