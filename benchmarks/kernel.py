"""The native reduction beside torch: top-128 and all statistics, on the same threads."""

from collections.abc import Callable
from functools import partial

import torch
from timing import machine, medians

from vllm_logits.kernels import native, reference

ROWS, VOCAB, TOP_K = 128, 151_936, 128


def shortest_torch(logits: torch.Tensor, targets: torch.Tensor) -> object:
    """What one would write by hand: faster than the reference, as it ignores ties and -inf."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    ranks = (logits >= logits.gather(1, targets[:, None])).sum(1, dtype=torch.int32)
    return logits.topk(TOP_K), -logprobs.exp().mul_(logprobs).sum(1), ranks


def main() -> None:
    torch.manual_seed(0)
    print(f"{machine()}; {ROWS} rows of {VOCAB:,} logits")
    print("| dtype | kernel | ms a row | times the reference | entropy error |")
    print("|---|---|---|---|---|")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        logits, targets = (torch.randn(ROWS, VOCAB) * 3).to(dtype), torch.randint(VOCAB, (ROWS,))
        problem = (logits, targets, TOP_K, 1.0)
        kernels = {"torch reference": partial(reference.reduce, *problem)}
        for name in native.instruction_sets():
            kernels[f"native {name}"] = partial(native.reduce, *problem, name)
        others: dict[str, Callable[[], object]] = {
            "shortest torch": partial(shortest_torch, logits, targets),
            "one amax pass": partial(logits.amax, 1),
        }
        seconds = medians(kernels | others, rounds=9)
        exact = reference.reduce(*problem, torch.float64).entropy
        for name, took in seconds.items():
            error = (
                f"{(kernels[name]().entropy - exact).abs().max():.0e}" if name in kernels else ""
            )
            speed = f"{took / ROWS * 1e3:.3f} | {seconds['torch reference'] / took:.1f}"
            print(f"| {str(dtype).removeprefix('torch.')} | {name} | {speed} | {error} |")


if __name__ == "__main__":
    main()
