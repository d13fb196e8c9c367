"""Five-shot, four-choice questions in lm-evaluation-harness: our back end beside its own.

The harness writes the requests. Each back end answers them from a cold prefix cache, and fails
unless it agrees with `hf`. Engines are in vLLM's default, multi-process mode.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from jobs import TOLERANCE, generate, stock_likelihoods
from lm_eval.api.registry import get_model
from support.docs import ROOT
from support.models import SMOLLM
from support.tasks import evaluate, write_tasks
from timing import machine

import vllm_logits.integrations.lm_eval  # noqa: F401

WORDS = (ROOT / "examples/passages.txt").read_text().split()
LISTED = "".join(f"\n{letter}. {{{{choices[{i}]}}}}" for i, letter in enumerate("ABCD"))
SHARED = {"output_type": "multiple_choice", "doc_to_target": "answer", "num_fewshot": 5}
SHARED |= {"metric_list": [{"metric": "acc"}]}
TASKS = {
    # As in MMLU: the same five examples for each question, and a letter as the answer.
    "letters": SHARED
    | {
        "doc_to_text": "{{question}}" + LISTED + "\nAnswer:",
        "doc_to_choice": ["A", "B", "C", "D"],
        "fewshot_config": {"sampler": "first_n"},
    },
    # As in ARC: five examples drawn for each question, and words as the answer.
    "words": SHARED
    | {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"},
}


def write_questions(folder: Path, count: int) -> None:
    rng = random.Random(0)

    def words(length: int) -> str:
        return " ".join(rng.choices(WORDS, k=length))

    def questions(count: int) -> list[dict[str, Any]]:
        return [
            {"question": words(20), "choices": [words(3) for _ in "ABCD"], "answer": number % 4}
            for number in range(count)
        ]

    tasks = {}
    for name, task in TASKS.items():
        shots = {"samples": questions(5 if name == "letters" else 200)}
        tasks[name] = task | {"fewshot_split": None}
        tasks[name]["fewshot_config"] = task.get("fewshot_config", {}) | shots
    write_tasks(folder, tasks, questions(count))


def stock_at_its_best(backend: Any, requests: list[Any]) -> Any:
    """What a user could write: `prompt_logprob_start` with the cache on, and contexts first."""
    pairs = [backend._encode_pair(*request.args) for request in requests]
    generate(backend.model, [context for context, _ in pairs[::4]], [{}] * (len(pairs) // 4))
    texts, starts = [a + b for a, b in pairs], [len(context) for context, _ in pairs]
    return stock_likelihoods(backend.model, texts, starts).tolist()


def stock_at_ids(backend: Any, requests: list[Any]) -> Any:
    """The same for one-token choices, by `logprob_token_ids`."""
    pairs = [backend._encode_pair(*request.args) for request in requests]
    contexts, ids = [context for context, _ in pairs[::4]], [id_ for _, [id_] in pairs[:4]]
    options = [{"logprob_token_ids": ids, "logprobs": 4}] * len(contexts)
    outputs = generate(backend.model, contexts, options)
    return [each.outputs[0].logprobs[0][id_].logprob for each in outputs for id_ in ids]


def likelihoods(backend: Any, requests: list[Any]) -> list[float]:
    return [value for value, _ in backend.loglikelihood(requests, disable_tqdm=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    on_cpu = not torch.cuda.device_count()
    usual = {"pretrained": args.model, "max_length": 1024, "dtype": "float32" if on_cpu else "auto"}
    engine = usual | {"gpu_memory_utilization": 0.3, "block_size": 16}  # a GPU's; a CPU has 128
    ours, vllm = (get_model(name)(**engine) for name in ("vllm-logits", "vllm"))
    device = "cpu" if on_cpu else "cuda"
    hf = {size: get_model("hf")(**usual, device=device, batch_size=size) for size in (1, 16)}
    ways: dict[str, Callable[[list[Any]], list[float]]] = {
        "vllm-logits": partial(likelihoods, ours),
        "vllm": partial(likelihoods, vllm),
        **{f"hf, batch size {size}": partial(likelihoods, each) for size, each in hf.items()},
        "stock with prompt_logprob_start": partial(stock_at_its_best, vllm),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_questions(Path(folder), args.questions)
        samples = evaluate(hf[1], None, folder, TASKS)["samples"]
    print(f"{args.model}: {machine()}\n")
    print("| task | back end | seconds | over ours |\n|---|---|---|---|")
    for task in TASKS:
        requests = [SimpleNamespace(args=pair) for s in samples[task] for pair in s["arguments"]]
        want = [value for sample in samples[task] for [(value, _)] in sample["resps"]]
        own = {"stock with logprob_token_ids": partial(stock_at_ids, vllm)}
        contestants = ways | (own if task == "letters" else {})
        seconds = {name: np.zeros(args.rounds) for name in contestants}
        for way in contestants.values():
            way(requests[:4])  # to warm up
        for number in range(args.rounds):
            for name, way in contestants.items():
                assert all(llm.reset_prefix_cache() for llm in (ours.backend.llm, vllm.model))
                began = time.perf_counter()
                got = way(requests)
                seconds[name][number] = time.perf_counter() - began
                np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCE)
        length = np.mean([len(ours.tok_encode(request.args[0])) for request in requests])
        for name, times in seconds.items():
            low, median, high = np.percentile(times / seconds["vllm-logits"], [25, 50, 75])
            cells = f"{np.median(times):.1f} | {median:.2f} ({low:.2f} to {high:.2f})"
            print(f"| {task}, {length:.0f} tokens | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
