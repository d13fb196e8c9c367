"""What the benchmarks of `dump` share: a corpus of chats, a run on an engine, and a check."""

import functools
import io
import json
import random
from pathlib import Path
from typing import Any

import torch
from support.docs import ROOT
from support.oracle import Oracle

from vllm_logits.dump import job, model_info
from vllm_logits.dump.progress import Progress
from vllm_logits.dump.readers import open_corpus
from vllm_logits.dump.records import layouts
from vllm_logits.dump.runners import pipeline
from vllm_logits.dump.task import Task
from vllm_logits.dump.writer import Writer
from vllm_logits.scoring.engine_backend import EngineBackend

WORDS = (ROOT / "examples/passages.txt").read_text().split()


def write_chats(file: Path, count: int, words: int) -> Path:
    """Of one to three exchanges. An answer has about `words` words, and a question a quarter."""
    rng = random.Random(0)
    with file.open("w") as lines:
        for number in range(count):
            turns = [("user", words // 4), ("assistant", words)] * (1 + number % 3)
            messages = [{"role": r, "content": " ".join(rng.choices(WORDS, k=n))} for r, n in turns]
            lines.write(json.dumps({"messages": messages}) + "\n")
    return file


def run_dump(llm: Any, data: Any, task: Task, folder: Path) -> None:
    """Does what the command does once its engine has started."""
    info = model_info.of_config(llm.model_config.model, llm.model_config, "auto", None)
    with Writer(folder) as writer:
        corpus = open_corpus(data, layouts.reading(task), folder)
        run = functools.partial(pipeline.run, backend=EngineBackend(llm))
        job.dump(writer, corpus, task, info, Progress(io.StringIO()), run)


def check(record: Any, oracle: Oracle, atol: float = 0.02) -> None:
    want = oracle.logits(record.token_ids.tolist()).topk(128).values[: len(record.logits)]
    torch.testing.assert_close(record.logits.top_logits.float(), want, rtol=0.02, atol=atol)
