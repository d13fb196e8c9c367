"""Measures a store of top-128 rows of real prose: its size, its reading, and `dump`'s speed.

The prose is that of Python's language reference, which comes with Python, in records of 500 tokens.
"""

import argparse
import pydoc_data.topics
import random
import tempfile
import time
from pathlib import Path

import workload  # noqa: F401  # isort: skip

import numpy as np
import torch
from dumping import check, run_dump
from support.models import SMOLLM
from support.oracle import Oracle
from timing import machine
from vllm import LLM, SamplingParams

from vllm_logits import open_store
from vllm_logits.dump.task import read_task
from vllm_logits.store import Store, manifest

LENGTH = 500


def prose(llm: LLM, count: int) -> list[str]:
    """Returns texts that are spread evenly over the reference. Indented code is left out."""
    paragraphs = (x for topic in pydoc_data.topics.topics.values() for x in topic.split("\n\n"))
    flowed = (" ".join(x.split()) for x in paragraphs if len(x) > 200 and not x.startswith(" "))
    ids = (tokenizer := llm.get_tokenizer()).encode("\n".join(dict.fromkeys(flowed)))
    firsts = np.linspace(0, len(ids) - LENGTH, count, dtype=int)
    assert count * LENGTH <= len(ids)
    return [tokenizer.decode(ids[first : first + LENGTH]) for first in firsts]


def tokens_read_a_second(store: Store) -> float:
    """Reads at random from the page cache, on one thread, with each record's checksum verified."""
    threads, rng, began = torch.get_num_threads(), random.Random(0), time.perf_counter()
    torch.set_num_threads(1)
    tokens = sum(len(store[rng.randrange(len(store))].token_ids) for _ in range(5000))
    seconds = time.perf_counter() - began
    torch.set_num_threads(threads)
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", help="the model's dtype")
    parser.add_argument("--records", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    options = {"max_model_len": 512, "max_num_batched_tokens": 1024, "enable_prefix_caching": False}
    llm = LLM(SMOLLM, dtype=args.dtype, **options)
    texts, task = prose(llm, args.records), read_task({"top_k": 128})
    prompts = [{"prompt_token_ids": llm.get_tokenizer().encode(text)} for text in texts]
    ask = {"logits": {"prompt": {"top_k": 128}}}
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, extra_args=ask)
    llm.generate(prompts[:2], params, use_tqdm=False)  # This is a warm-up.
    with tempfile.TemporaryDirectory() as folder:
        ratios = []
        for number in range(args.rounds):
            began = time.perf_counter()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            bare = time.perf_counter() - began
            run_dump(llm, texts, task, path := Path(folder, str(number)))
            ratios.append(bare / (time.perf_counter() - began - bare))
        store = open_store(path)
        check(store[0], Oracle(SMOLLM), 0.05 * outputs[0].prompt_logits.top_logits.max().item())
        size, tokens = (manifest.total(store.manifest, name) for name in ("bytes", "tokens"))
        plain = sum(x.nbytes for record in store for x in record.logits.arrays().values())
        print(f"{machine()}; {args.dtype}, {tokens:,} tokens in {len(store)} records")
        print(f"bytes a token: {size / tokens:.0f}, of {plain / tokens + 4:.0f} uncompressed")
        print(f"shuffled reads: {tokens_read_a_second(store):,.0f} tokens a second")
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"dump's rate over that of LLM.generate: {np.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
