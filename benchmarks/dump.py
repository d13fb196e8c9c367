"""`dump` beside bare `LLM.generate`, and at ten times the corpus. Top-128, on "wide"."""

import io
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import workload  # isort: skip

import torch
from support.oracle import Oracle
from timing import machine, medians

from vllm_logits import View, open_store
from vllm_logits.cli import engine, scorers
from vllm_logits.dump import job
from vllm_logits.dump.corpus import Corpus
from vllm_logits.dump.writer import Writer
from vllm_logits.store import manifest

VIEW, RECORDS = {"top_k": 128, "dtype": "bfloat16"}, 40
FLAGS = ["--max-model-len", "512", "--max-num-batched-tokens", "1024"]
SHARD_MIB = 0.25  # a few records, so that whatever grows with each shard shows


def write_corpus(file: Path, count: int) -> list[str]:
    rng = random.Random(0)  # the model's tokens are bytes
    texts = ["".join(rng.choices("etaoin shrdlu", k=50 + 10 * (i % 20))) for i in range(count)]
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def compare_speed(model: str, folder: Path, texts: list[str]) -> None:
    """On one engine, so that its start-up does not count."""
    from vllm import SamplingParams

    options = job.Options(View(**VIEW), None, [], False, False, SHARD_MIB * 2**20)
    teacher, _ = scorers.on_engines(model, FLAGS, options.view, False, None)
    params = SamplingParams(max_tokens=1, temperature=0, extra_args={"logits": {"prompt": VIEW}})
    with engine.running(engine.engine_args(model, FLAGS)) as llm:

        def dump(name: str) -> None:
            with Writer(out := Path(tempfile.mkdtemp(dir=folder))) as writer:
                corpus = Corpus([str(folder / name)], None, ["text"], out)
                run = scorers.on_llm(llm, options.view)
                job.dump(writer, corpus, teacher, options, run, io.StringIO())

        cases = {
            "bare": lambda: llm.generate(texts, params, use_tqdm=False),
            "small": lambda: dump("small.jsonl"),
            "large": lambda: dump("large.jsonl"),
        }
        seconds = medians(cases, rounds=3)
    print(f"dump's rate over that of LLM.generate: {seconds['bare'] / seconds['small']:.2f}")
    print(f"time at ten times the corpus: {seconds['large'] / seconds['small']:.1f} times")


def peak_of_command(model: str, corpus: Path) -> int:
    command = [Path(sys.executable).parent / "vllm-logits", "dump", model, corpus, f"{corpus}.out"]
    command += ["--top-k", "128", "--store-dtype", "bfloat16", "--shard-mib", str(SHARD_MIB)]
    command += FLAGS
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    assert status == 0
    return usage.ru_maxrss


def check(record: Any, oracle: Oracle) -> None:
    want = oracle.logits(record.token_ids.tolist()).topk(128).values[: len(record.logits)]
    torch.testing.assert_close(record.logits.top_logits.float(), want, rtol=0.02, atol=0.02)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), workload.model_path("wide", f"{name}/model")
        texts = write_corpus(folder / "small.jsonl", RECORDS)
        write_corpus(folder / "large.jsonl", 10 * RECORDS)
        small, large = (peak_of_command(model, folder / f"{n}.jsonl") for n in ("small", "large"))
        print(f"{machine()}; {sum(map(len, texts)):,} tokens")
        print(f"peak memory at ten times the corpus: {large / small:.2f} times")
        store = open_store(folder / "large.jsonl.out")
        check(store[len(store) - 1], Oracle(model))
        print(f"shards: {len((stored := store.manifest)['shards'])}")
        size, tokens = (manifest.total(stored, name) for name in ("bytes", "tokens"))
        print(f"bytes a token: {size / tokens:.0f}")
        compare_speed(model, folder, texts)


if __name__ == "__main__":
    main()
