"""A small corpus, and stores of it."""

import json

import torch

from support.oracle import assert_same
from vllm_logits import open_store

TEXTS = [f"{i}: café, " * (1 + i % 7) + "end" for i in range(48)]
RECORDS = [{"id": f"r{i}", "text": text} for i, text in enumerate(TEXTS)]
ENGINE = ["--dtype", "float32", "--max-model-len", "256", "--gpu-memory-utilization", "0.2"]
ENGINE += ["--enforce-eager", "--max-num-seqs", "4", "--max-num-batched-tokens", "64"]
VIEW = {"top_k": 8, "hidden": True, "sample": 4, "gather": [5, 3], "max_pool": True}
FLAGS = ["--top-k", "8", "--hidden", "--sample", "4", "--gather", "5,3", "--max-pool"]
FLAGS += ["--shard-mib", "0.12"]
KINDS_OF_DUMP = [
    ["--assistant-only", "--top-k=4", "--sample=2", "--max-pool", "--window=48"],
    ["--generate=6", "--top-k=4", "--sampling", '{"temperature": 0.8, "seed": 5}'],
    ["--sparse=16", "--window=48"],
]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def assert_same_records(first, second):
    """Equal but for rounding, which differs from one batch to another."""
    first, second = open_store(first), open_store(second)
    for store in (first, second):
        store.verify()
    assert [record.id for record in first] == [record.id for record in second]
    for a, b in zip(first, second, strict=True):
        assert torch.equal(a.token_ids, b.token_ids)
        assert a.fields == b.fields
        torch.testing.assert_close(a.loss_mask, b.loss_mask)
        assert_same(a.logits, b.logits, atol=1e-4)
        torch.testing.assert_close(a.sparse, b.sparse, rtol=0, atol=2e-3)
