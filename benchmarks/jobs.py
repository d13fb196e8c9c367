"""Times whole jobs with `score`, and with the fastest options that stock vLLM has for them.

Both run on one engine, in vLLM's default multi-process mode. The stock requests do not ask for
logits, so the plugin does not touch them. Each job starts with an empty prefix cache, ends with its
answer as a tensor, and fails unless that answer agrees with transformers.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import workload  # isort: skip

import numpy as np
import torch
from support.oracle import Oracle
from timing import machine
from vllm import LLM, SamplingParams

from vllm_logits import score

Implementation = Callable[[], torch.Tensor]
WINDOW, STRIDE = 256, 128
LEAST_SECONDS = 20
TOLERANCE = 0.5 if torch.cuda.device_count() else 2e-3  # On a GPU, the model runs in 16 bits.


@dataclass
class Job:
    """The answer that transformers gives, and the two implementations that must match it."""

    want: torch.Tensor
    ours: Implementation
    stock: Implementation


def generate(llm: LLM, prompts: list[list[int]], options: list[dict[str, Any]]) -> Any:
    shared = {"max_tokens": 1, "temperature": 0, "detokenize": False, "flat_logprobs": True}
    params = [SamplingParams(**shared | each) for each in options]
    return llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)


def stock_likelihoods(llm: LLM, texts: list[list[int]], starts: list[int]) -> torch.Tensor:
    """Returns the log-likelihood of each text's tokens from its start on, `[texts]`.

    vLLM is told where the scores begin, so that the prefix cache can serve the earlier tokens.
    """
    cached = {"prompt_logprobs": 0, "skip_reading_prefix_cache": False}
    outputs = generate(llm, texts, [cached | {"prompt_logprob_start": s - 1} for s in starts])
    pairs = zip(outputs, texts, starts, strict=True)
    return torch.tensor([sum(o.prompt_logprobs.logprobs[s - len(t) :]) for o, t, s in pairs])


def logprobs_of(logits: torch.Tensor, ids: Any) -> torch.Tensor:
    """Returns the log-probabilities `[R, N]` at `ids`, which is `[R, N]`, or `[R]` if N is 1."""
    return logits.log_softmax(1).gather(1, torch.as_tensor(ids).long().view(len(logits), -1))


def multiple_choice(llm: LLM, oracle: Oracle, length: int) -> Job:
    choices = workload.prompts(4, length)
    pairs = [(context, choice) for context in workload.prompts(4, 250) for choice in choices]
    want = torch.stack([logprobs_of(oracle.generated(*pair), pair[1]).sum() for pair in pairs])

    def ours() -> torch.Tensor:
        results = score(llm, *zip(*pairs, strict=True))
        return torch.stack([rows.target_logprobs.sum() for rows in results])

    def stock_one_token() -> torch.Tensor:
        contexts, ids = [context for context, _ in pairs[::4]], [id_ for [id_] in choices]
        outputs = generate(llm, contexts, [{"logprob_token_ids": ids, "logprobs": 4}] * 4)
        return torch.tensor([o.outputs[0].logprobs[0][i].logprob for o in outputs for i in ids])

    def stock() -> torch.Tensor:
        # For prompt logprobs, stock vLLM runs the LM head on every token that it computes. So the
        # contexts go first, without logprobs, to get them into the prefix cache.
        generate(llm, [context for context, _ in pairs[::4]], [{}] * 4)
        return stock_likelihoods(llm, [context + choice for context, choice in pairs], [250] * 16)

    return Job(want, ours, stock_one_token if length == 1 else stock)


def perplexity(llm: LLM, oracle: Oracle) -> Job:
    [ids] = workload.prompts(1, 640)
    want = logprobs_of(oracle.windowed(ids, WINDOW, STRIDE)[:-1], ids[1:]).mean()

    def ours() -> torch.Tensor:
        [rows] = score(llm, ids, window=WINDOW, stride=STRIDE)
        return rows.target_logprobs.nanmean()

    def stock() -> torch.Tensor:
        firsts = range(0, len(ids) - STRIDE, STRIDE)
        starts = [WINDOW - STRIDE + 1 if first else 1 for first in firsts]
        windows = [ids[first : first + WINDOW + 1] for first in firsts]
        return stock_likelihoods(llm, windows, starts).sum() / (len(ids) - 1)

    return Job(want, ours, stock)


def top_128(llm: LLM, oracle: Oracle) -> Job:
    texts = workload.prompts(4, 256)
    want = torch.cat([oracle.logits(text)[:-1].log_softmax(1).topk(128).values for text in texts])

    def ours() -> torch.Tensor:
        return torch.cat([rows.top_logprobs[:-1] for rows in score(llm, texts, top_k=128)])

    def stock() -> torch.Tensor:
        outputs = generate(llm, texts, [{"prompt_logprobs": 128}] * len(texts))
        values = np.array([each.prompt_logprobs.logprobs for each in outputs], np.float32)
        return torch.from_numpy(values).view(-1, 129)[:, 1:]  # Column 0 is the target token's.

    return Job(want, ours, stock)


def gather_student_ids(llm: LLM, oracle: Oracle) -> Job:
    texts = workload.prompts(4, 256)
    ids = np.random.default_rng(0).integers(0, 30_000, (256, 32), np.int32)
    want = torch.cat([logprobs_of(oracle.logits(text), ids)[:-1] for text in texts])

    def ours() -> torch.Tensor:
        return torch.cat([rows.gathered_logprobs[:-1] for rows in score(llm, texts, gather=ids)])

    def stock() -> torch.Tensor:
        outputs = generate(llm, texts, [{"prompt_logprob_token_ids": ids[:-1]}] * len(texts))
        return torch.from_numpy(np.concatenate([o.prompt_token_id_logprobs for o in outputs]))

    return Job(want, ours, stock)


def measure(llm: LLM, job: Job, rounds: int) -> np.ndarray:
    """Returns our seconds and stock vLLM's in each round. The two alternate in going first.

    A short job is noisy, so it gets more than `rounds` rounds, until it has run for some seconds.
    """
    seconds: list[list[float]] = []
    while len(seconds) <= rounds or np.sum(seconds) < LEAST_SECONDS:
        seconds.append([0, 0])
        for column, run in list(enumerate((job.ours, job.stock)))[:: 1 if len(seconds) % 2 else -1]:
            assert llm.reset_prefix_cache()
            began = time.perf_counter()
            got = run()
            seconds[-1][column] = time.perf_counter() - began
            torch.testing.assert_close(got.float(), job.want, rtol=0, atol=TOLERANCE)
    return np.array(seconds[1:])  # The first round is a warm-up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="wide", help="a name, a folder, 'wide' or 'large'"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        oracle = Oracle(model := workload.model_path(args.model, folder))
        llm = LLM(model, max_model_len=512, max_logprobs=128)
    jobs = {
        "4 questions of 250 tokens, 4 choices of 4 tokens": partial(multiple_choice, length=4),
        "the same, with choices of one token": partial(multiple_choice, length=1),
        "perplexity of 640 tokens, in windows of 256": perplexity,
        "top-128 of 4 texts of 256 tokens": top_128,
        "32 ids for each position of the same": gather_student_ids,
    }
    print(f"{args.model}: {machine()}\n")
    print("| job | ours, s | stock, s | stock over ours |\n|---|---|---|---|")
    for name, make in jobs.items():
        ours, stock = measure(llm, make(llm, oracle), args.rounds).T
        low, median, high = np.percentile(stock / ours, [25, 50, 75])
        times = f"{np.median(ours):.2f} | {np.median(stock):.2f}"
        print(f"| {name} | {times} | {median:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


if __name__ == "__main__":
    main()
