"""Compares our throughput and memory with those of stock vLLM, transformers and a lower bound.

The lower bound, "floor", is a prefill plus one bare matrix product of the LM head's shape. Stock
vLLM gets its fastest options. Cases that are compared run in alternation. A ratio is computed for
each round, and the median is reported.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import workload  # isort: skip

import numpy as np
import torch
from contestants import Engine, Server, Transformers
from hosts import Host
from support.oracle import Oracle
from timing import machine

ON_GPU = bool(torch.cuda.device_count())
PROMPTS = workload.prompts(16 if ON_GPU else 4, 256)
DECODES, STEPS = workload.prompts(64 if ON_GPU else 32, 4), 64 if ON_GPU else 16
# The tolerance is relative to the largest logit. On a GPU, the model runs in 16 bits.
TOLERANCE = 0.05 if ON_GPU else 1e-4
# Each pair names a case and its baseline.
RATIOS = (
    ("top-128", "floor"),
    ("top-128", "stock top-128"),
    ("top-128", "stock top-128, logprobs"),
    ("dense", "transformers"),
    ("dense", "stock dense"),
    ("top-128, multi-process", "floor"),
    ("top-128, multi-process", "stock top-128, multi-process"),
    ("dense, multi-process", "transformers"),
    ("hidden", "prefill"),
    ("start=-1", "prefill"),
    ("prefill, not asked", "stock prefill"),
    ("decode, not asked", "stock decode"),
    ("decode top-20", "decode"),
    ("decode top-20", "stock decode top-20"),
    ("HTTP top-128", "top-128"),
    ("top-128, 10 times the prompts", "top-128"),
)


@dataclass
class Case:
    """A call to time. `call` is the name of a contestant's method, and then its arguments."""

    host: Host
    call: tuple[Any, ...]
    tokens: int = sum(map(len, PROMPTS))
    seconds: list[float] = field(default_factory=list)

    def rates(self) -> np.ndarray:
        """Returns the tokens a second in each round, `[rounds]`."""
        return self.tokens / np.array(self.seconds)


def request(part: str = "prompt", **view: Any) -> dict[str, Any]:
    """Returns the arguments of `SamplingParams` that request this view."""
    return {"extra_args": {"logits": {part: view}}}


def case_groups(
    ours: Host, multi: Host, stock: Host, server: Host, hf: Host
) -> list[tuple[int, dict[str, Case]]]:
    """Returns the groups of cases that alternate, each with a multiplier for the number of rounds.

    Short cases need more rounds to resolve a difference of a few percent. `ours` is an in-process
    engine with the plugin, `multi` is a multi-process one, and `hf` is transformers.
    """

    def prefill(host: Host, **options: Any) -> Case:
        return Case(host, ("generate", PROMPTS, options))

    def decode(host: Host, **options: Any) -> Case:
        options |= {"max_tokens": STEPS}
        return Case(host, ("generate", DECODES, options), len(DECODES) * STEPS)

    def unwrapped(case: Case) -> Case:
        return Case(case.host, ("unwrapped", *case.call[1:]), case.tokens)

    many = workload.prompts(10 * len(PROMPTS), 256)
    rows = {
        "floor": Case(ours, ("floor", PROMPTS)),
        "top-128": prefill(ours, **request(top_k=128)),
        "top-128, multi-process": prefill(multi, **request(top_k=128)),
        "HTTP top-128": Case(server, ("ours", PROMPTS, 128)),
        "stock top-128": prefill(stock, prompt_logprobs=128, flat_logprobs=True),
        "stock top-128, logprobs": prefill(ours, prompt_logprobs=128, flat_logprobs=True),
        "stock top-128, multi-process": prefill(multi, prompt_logprobs=128, flat_logprobs=True),
        "dense": prefill(ours, **request(dense=True)),
        "dense, multi-process": prefill(multi, **request(dense=True)),
        "transformers": Case(hf, ("forward", PROMPTS)),
        "stock dense": Case(stock, ("every_id", PROMPTS)),
        "top-128, 10 times the prompts": Case(
            ours, ("generate", many, request(top_k=128)), 256 * len(many)
        ),
    }
    prefills = {
        "prefill": prefill(ours),
        "hidden": prefill(ours, **request(hidden=True)),
        "start=-1": prefill(ours, **request(start=-1, dense=True)),
    }
    decodes = {
        "decode": decode(ours),
        "decode top-20": decode(ours, **request("output", top_k=20)),
        "stock decode top-20": decode(ours, logprobs=20, flat_logprobs=True),
    }
    return [
        (1, rows),
        (6, prefills),
        (6, {"stock prefill": unwrapped(prefill(ours)), "prefill, not asked": prefill(ours)}),
        (2, {"stock decode": unwrapped(decode(ours)), "decode, not asked": decode(ours)}),
        (2, decodes),
    ]


def run(cases: dict[str, Case], rounds: int) -> None:
    """Times the cases, after a warm-up round.

    Every other round runs in reverse order, so that no case always follows the same one.
    """
    for number in range(rounds + 1):
        for case in list(cases.values())[:: -1 if number % 2 else 1]:
            seconds = case.host.seconds(*case.call)
            case.seconds += [seconds] * (number > 0)


def print_cases(cases: dict[str, Case], oracle: np.ndarray) -> None:
    """Prints each case's speed, peak memory and error, and fails if the error is too large.

    `oracle` holds the logits that transformers gives for the first prompt, `[T, V]`.
    """
    print(
        "\n| case | tokens a second | quartiles | peak MiB | largest error |\n|---|---|---|---|---|"
    )
    for name, case in cases.items():
        peak, excerpt, interpreted = case.host.inspect(*case.call)
        assert not interpreted, f"{name} ran a kernel under Triton's interpreter"
        error = ""
        if excerpt is not None:
            ids, values = excerpt
            rows = oracle[-1:] if len(ids) == 1 else oracle[: len(ids)]
            largest = abs(np.take_along_axis(rows, ids, 1) - values).max()
            assert largest <= TOLERANCE * abs(rows).max(), f"{name} is off by {largest}"
            error = f"{largest:.0e}"
        low, median, high = np.percentile(case.rates(), [25, 50, 75])
        print(f"| {name} | {median:,.0f} | {low:,.0f} to {high:,.0f} | {peak >> 20:,} | {error} |")


def print_ratios(cases: dict[str, Case], ours: Host, dense_bytes: int) -> None:
    """Prints the ratios of speed, and the peak memory that top-128 and dense logits take."""
    print("\n| case | against | ratio | quartiles |\n|---|---|---|---|")
    for name, other in RATIOS:
        ratios = cases[name].rates() / cases[other].rates()
        low, median, high = np.percentile(ratios, [25, 50, 75])
        print(f"| {name} | {other} | {median:.2f} | {low:.2f} to {high:.2f} |")

    def peak(length: int, options: dict[str, Any]) -> int:
        return ours.inspect("generate", workload.prompts(1, length), options)[0]

    for length in (512, 4096):
        extra = peak(length, request(top_k=128)) - peak(length, {})
        print(
            f"\nTop-128 of {length:,} tokens peaks {extra >> 20:,} MiB above prefill alone.", end=""
        )
    for name in ("dense", "dense, multi-process"):
        share = cases[name].host.inspect(*cases[name].call)[0] / dense_bytes
        print(f"\nThe peak of {name} is {share:.2f} of its result.", end="")
    print()


def plot(cases: dict[str, Case], title: str, file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes, names = figure.subplots(), [name for name in cases if "times" not in name]
    rates = [statistics.median(cases[name].rates()) for name in names]
    others = ("stock", "floor", "transformers")
    bars = axes.barh(names, rates, color=["0.7" if n.startswith(others) else "C0" for n in names])
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("prompt tokens a second; vllm-logits in blue")
    figure.suptitle(title, fontsize=10)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="wide", help="a name, a folder, 'wide' or 'large'"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--engine", type=json.loads, default={}, help="LLM's arguments, as JSON")
    args = parser.parse_args()
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = workload.model_path(args.model, folder)
        oracle = Oracle(model).logits(PROMPTS[0])
        # With raw logits, stock vLLM does not have to compute a log-softmax.
        raw = args.engine | {"logprobs_mode": "raw_logits"}
        hosts = [
            stack.enter_context(contextlib.closing(Host(contestant, variables)))
            for contestant, variables in (
                (partial(Engine, model, args.engine), env),
                (partial(Engine, model, args.engine), {}),
                (partial(Engine, model, raw), env | {"VLLM_PLUGINS": "vllm_logits_cpu"}),
                (partial(Server, model, args.engine), {}),
                (partial(Transformers, model), {}),
            )
        ]
        everything: dict[str, Case] = {}
        for multiplier, cases in (groups := case_groups(*hosts)):
            run(cases, multiplier * args.rounds)
            everything |= cases
        print(title := f"{args.model}: {machine()}")
        print_cases(everything, oracle.numpy())
        itemsize = 2 if ON_GPU else 4
        print_ratios(everything, hosts[0], len(PROMPTS) * oracle.numel() * itemsize)
        if args.plot:
            plot(groups[0][1], title, args.plot)


if __name__ == "__main__":
    main()
