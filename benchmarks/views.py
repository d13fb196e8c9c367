"""Measures the cost of a different view for each request, and of sharing one long list of ids."""

import argparse
import tempfile
from functools import partial
from typing import Any

import workload  # isort: skip

import torch
from support.oracle import Oracle
from timing import machine, medians
from vllm import LLM, SamplingParams

DECODES, STEPS, SINGLES = workload.prompts(128, 4), 16, workload.prompts(500, 1)


def sampling_params(part: str, view: dict[str, Any] | None, max_tokens: int) -> SamplingParams:
    extra = None if view is None else {"logits": {part: view}}
    options = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    return SamplingParams(max_tokens=max_tokens, extra_args=extra, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="wide", help="a name, a folder, or 'wide'")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        oracle = Oracle(model := workload.model_path(args.model, folder))
        llm = LLM(model, max_model_len=64, max_num_seqs=128, enable_prefix_caching=False)
    vocab_size = llm.llm_engine.model_config.get_vocab_size()
    ids = torch.randint(vocab_size, (len(DECODES), 32), generator=torch.Generator().manual_seed(0))
    distinct = [
        {"gather": each, "temperature": 0.5 + i / 128} for i, each in enumerate(ids.tolist())
    ]
    sampling = [view | {"sample": 50, "seed": i} for i, view in enumerate(distinct)]
    # Each group's key is the part to request and `max_tokens`. Its first case is the baseline.
    groups = {
        ("output", STEPS): {
            "128 decoding, one shared view": [distinct[0]] * len(distinct),
            "each with its own ids and temperature": distinct,
            "and with 50 draws": sampling,
            "not asked": [None] * len(distinct),
        },
        ("prompt", 1): {
            "500 one-token prompts, dense": [{"dense": True}] * len(SINGLES),
            "sharing a gather of every id": [{"gather": list(range(vocab_size))}] * len(SINGLES),
        },
    }
    print(f"{args.model}: {machine()}\n\n| case | seconds | over the first |\n|---|---|---|")
    for (part, max_tokens), cases in groups.items():
        prompts = [{"prompt_token_ids": p} for p in (DECODES if part == "output" else SINGLES)]
        runs = {}
        for name, views in cases.items():
            params = [sampling_params(part, view, max_tokens) for view in views]
            runs[name] = partial(llm.generate, prompts, params, use_tqdm=False)
            oracle.check(runs[name]()[-1], {} if views[-1] is None else {part: views[-1]})
        seconds = medians(runs, args.rounds)
        for name, took in seconds.items():
            print(f"| {name} | {took:.2f} | {took / next(iter(seconds.values())):.2f} |")


if __name__ == "__main__":
    main()
