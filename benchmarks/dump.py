"""`dump` of chats: beside bare `LLM.generate`, with no engine, and at ten times the corpus."""

import functools
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workload  # isort: skip

from dumping import WORDS, check, run_dump, write_chats
from support.models import SMOLLM
from support.oracle import Oracle
from timing import machine, medians

from vllm_logits import View, open_store
from vllm_logits.cli import engine
from vllm_logits.dump import model_info
from vllm_logits.dump.blocks import BlockBuilder, encode_here
from vllm_logits.dump.encoder import ItemEncoder
from vllm_logits.dump.readers import open_corpus
from vllm_logits.dump.readers.items import Item
from vllm_logits.dump.records import layouts
from vllm_logits.dump.task import Task, read_task
from vllm_logits.store import manifest

VIEW, RECORDS = {"top_k": 128, "dtype": "bfloat16"}, 40
FLAGS = ["--max-model-len", "512", "--max-num-batched-tokens", "1024", "--no-enable-prefix-caching"]
SHARD_MIB = 0.25  # a few records, so that whatever grows with each shard shows


def real_model() -> model_info.ModelInfo:
    config = engine.engine_args(SMOLLM, []).create_model_config()
    return model_info.of_config(SMOLLM, config, "auto", None)


def measure_reading(folder: Path) -> None:
    """In processor time, over all threads, with a real tokenizer and template."""
    file = write_chats(folder / "real.jsonl", 1500, 120)
    teacher = real_model()
    for name, only in (("every token", False), ("--assistant-only", True)):
        encoder = ItemEncoder(teacher, task := Task(view=View(), assistant_only=only))
        began = time.process_time()
        corpus = open_corpus(file, layouts.reading(task), folder / "out")
        blocks = BlockBuilder(encode_here(encoder, enumerate(corpus)), task).blocks()
        tokens = sum(len(each.token_ids) for block in blocks for each in block.examples)
        rate = tokens / (time.process_time() - began)
        print(f"reading, {name}: {rate:,.0f} tokens a second ({tokens / 1500:.0f} a chat)")


def compare_long_chats() -> None:
    """No two chats have the same shape, so that no cached rendering of one serves another."""
    teacher = real_model()
    rng, task = random.Random(0), Task(view=View(), assistant_only=True, truncate=True)
    encoder = ItemEncoder(teacher, task)

    def encode_chats(turns: int) -> None:
        for _ in range(10):
            texts = (" ".join(rng.choices(WORDS, k=40)) for _ in range(turns))
            roles = itertools.cycle(("user", "assistant"))
            chat = [
                {"role": role, "content": text} for text, role in zip(texts, roles, strict=False)
            ]
            chat[0]["name"] = f"user{rng.getrandbits(32)}"
            encoder(Item(0, {"messages": chat}), 0, {})

    seconds = medians({str(n): functools.partial(encode_chats, n) for n in (20, 200)}, rounds=7)
    print(f"--assistant-only, 200 turns over 20: {seconds['200'] / seconds['20']:.1f} times")


def compare_speed(model: str, small: Path, large: Path) -> None:
    """On one engine, so that its start-up does not count. The bare call is given the ids."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": r.token_ids.tolist()} for r in open_store(f"{small}.out")]
    ask = {"logits": {"prompt": VIEW}}
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, extra_args=ask)
    task = read_task(VIEW | {"shard_mib": SHARD_MIB})
    with engine.running(engine.engine_args(model, FLAGS)) as llm:

        def dump(file: Path) -> None:
            run_dump(llm, file, task, Path(tempfile.mkdtemp(dir=file.parent)))

        bare = {"bare": lambda: llm.generate(prompts, params, use_tqdm=False)}
        seconds = medians(bare | {"small": lambda: dump(small)}, rounds=7)
        began = time.perf_counter()
        dump(large)
        longer = (time.perf_counter() - began) / seconds["small"]
    print(f"dump's rate over that of LLM.generate: {seconds['bare'] / seconds['small']:.2f}")
    print(f"time at ten times the corpus: {longer:.1f} times")


def peak_of_command(model: str, corpus: Path) -> int:
    command = [Path(sys.executable).parent / "vllm-logits", "dump", model, corpus, f"{corpus}.out"]
    command += ["--top-k", "128", "--store-dtype", "bfloat16", "--shard-mib", str(SHARD_MIB)]
    command += FLAGS
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    assert status == 0
    return usage.ru_maxrss


def compare_shuffled_reads(folder: Path) -> None:
    """The same shards listed again and again, and each read from a store that was just opened."""
    stored, rng, seconds = manifest.read(folder), random.Random(0), []
    for count in (200, 1200):
        manifest.write(folder, stored | {"shards": (stored["shards"] * count)[:count]})
        store, began = open_store(folder), time.perf_counter()
        for _ in range(10_000):
            assert len(store[rng.randrange(len(store))].logits)
        seconds.append((time.perf_counter() - began) / 10_000)
    print(f"a shuffled read at 200 shards: {seconds[0] * 1e3:.2f} ms", end="; ")
    print(f"at 1,200: {seconds[1] / seconds[0]:.2f} times that")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), workload.model_path("wide", f"{name}/model")
        small = write_chats(folder / "small.jsonl", RECORDS, 12)  # this model's tokens are bytes
        large = write_chats(folder / "large.jsonl", 10 * RECORDS, 12)
        peaks = [peak_of_command(model, file) for file in (small, large)]
        store = open_store(f"{large}.out")
        check(store[len(store) - 1], Oracle(model))
        size, tokens = (manifest.total(store.manifest, name) for name in ("bytes", "tokens"))
        print(f"{machine()}; {tokens:,} tokens in {len(store.manifest['shards'])} shards")
        print(f"peak memory at ten times the corpus: {peaks[1] / peaks[0]:.2f} times")
        print(f"bytes a token: {size / tokens:.0f}")
        compare_shuffled_reads(store.path)
        measure_reading(folder)
        compare_long_chats()
        compare_speed(model, small, large)


if __name__ == "__main__":
    main()
