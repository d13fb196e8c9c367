"""Our kernels beside torch: top-128 and all statistics. On a GPU, if there is one.

It needs neither vLLM nor, on a GPU, our native build.
"""

from collections.abc import Callable
from functools import partial

import torch
from timing import machine, medians

from vllm_logits.compute.kernels import cuda, native, reduce_uniform, reference

ON_GPU = torch.cuda.is_available()
ROWS, VOCAB, TOP_K = 256 if ON_GPU else 128, 151_936, 128
CALLS = 50 if ON_GPU else 1  # Calls are queued together, to amortise the wait for the device.


def shortest_torch(logits: torch.Tensor, targets: torch.Tensor) -> object:
    """Reduces in plain torch. It is faster than the reference, as it ignores ties and -inf."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    ranks = (logits >= logits.gather(1, targets[:, None])).sum(1, dtype=torch.int32)
    return logits.topk(TOP_K), -logprobs.exp().mul_(logprobs).sum(1), ranks


def repeat(call: Callable[[], object]) -> None:
    for _ in range(CALLS):
        call()
    if ON_GPU:
        torch.cuda.synchronize()


def measure(logits: torch.Tensor, targets: torch.Tensor) -> None:
    problem = (logits, targets, TOP_K, 1.0)
    kernels = {"torch reference": partial(reduce_uniform, reference.reduce, *problem)}
    others: dict[str, Callable[[], object]] = {
        "shortest torch": partial(shortest_torch, logits, targets),
        "one amax pass": partial(logits.amax, 1),
    }
    if ON_GPU:
        kernels["Triton"] = partial(reduce_uniform, cuda.reduce, *problem)
        kernels["Triton, statistics alone"] = partial(
            reduce_uniform, cuda.reduce, logits, targets, 0, 1.0
        )
        others["a copy, which moves twice the bytes"] = partial(logits.clone().copy_, logits)
    else:
        kernels |= {
            f"native {name}": partial(
                reduce_uniform, partial(native.reduce, instruction_set=name), *problem
            )
            for name in native.instruction_sets()
        }
    cases = {name: partial(repeat, call) for name, call in (kernels | others).items()}
    seconds = medians(cases, rounds=9)
    exact = reduce_uniform(partial(reference.reduce, precision=torch.float64), *problem).entropy
    want = kernels["torch reference"]()
    for kernel in kernels.values():
        got = kernel()
        torch.testing.assert_close(got.entropy, exact, rtol=0, atol=1e-4, check_dtype=False)
        assert torch.equal(got.target_ranks, want.target_ranks)
        assert got.top_ids is None or torch.equal(got.top_ids, want.top_ids)
    for name, took in seconds.items():
        error = f"{(kernels[name]().entropy - exact).abs().max():.0e}" if name in kernels else ""
        speed = f"{took / CALLS / ROWS * 1e6:,.2f} | {seconds['torch reference'] / took:.1f}"
        print(f"| {str(logits.dtype).removeprefix('torch.')} | {name} | {speed} | {error} |")


def main() -> None:
    torch.manual_seed(0)
    print(f"{machine()}; {ROWS} rows of {VOCAB:,} logits")
    print("| dtype | kernel | microseconds a row | times the reference | entropy error |")
    print("|---|---|---|---|---|")
    # A default device would slow down every call of torch on the host, so the inputs are moved.
    device = "cuda" if ON_GPU else "cpu"
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        logits, targets = torch.randn(ROWS, VOCAB) * 3, torch.randint(VOCAB, (ROWS,))
        measure(logits.to(device, dtype), targets.to(device))


if __name__ == "__main__":
    main()
