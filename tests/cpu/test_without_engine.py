"""The parts of the CPU fallback that need no engine."""

import math

import numpy as np
import pytest
import torch

from vllm_logits import cpu
from vllm_logits.cpu import attention, sampling
from vllm_logits.memory import available_bytes

HEADS, KV_HEADS, SIZE, BLOCK = 4, 2, 8, 4


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize(
    "features",
    [{}, {"soft_cap": 1.5}, {"alibi_slopes": torch.rand(HEADS)}, {"sinks": torch.randn(HEADS)}],
    ids=lambda features: next(iter(features), "plain"),
)
def test_paged_attention_equals_one_query_at_a_time(window, features):
    torch.manual_seed(0)
    lengths, queries = np.array([1, 9, 12, 15, 300, 7]), np.array([1, 1, 1, 3, 290, 7])
    table = torch.randperm(6 * 75).view(6, 75)
    cache = torch.full((6 * 75, KV_HEADS, BLOCK, 2 * SIZE), math.nan)
    entries = [torch.randn(2, length, KV_HEADS, SIZE) for length in lengths]
    for blocks, (key, value) in zip(table, entries, strict=True):
        at = torch.arange(len(key))
        attention.store(cache, key, value, blocks[at // BLOCK] * BLOCK + at % BLOCK)
    query = torch.randn(queries.sum(), HEADS, SIZE)
    got, scoring = torch.empty_like(query), attention.ScoreOptions(0.3, **features)
    for tiles in attention.plan(np.r_[0, queries.cumsum()], lengths, table.numpy(), BLOCK, window):
        attention.attend(query, cache, tiles, scoring, got)

    rows = iter(zip(query, got, strict=True))
    for pair, length, count in zip(entries, lengths, queries, strict=True):
        for position in range(length - count, length):
            q, out = next(rows)
            seen = torch.arange(max(0, position + 1 - (window or length)), position + 1)
            key, value = pair[:, seen].repeat_interleave(HEADS // KV_HEADS, dim=2)
            scores = torch.einsum("hd,khd->kh", q, key) * 0.3
            if cap := features.get("soft_cap"):
                scores = cap * torch.tanh(scores / cap)
            scores += features.get("alibi_slopes", 0) * (seen - position)[:, None]
            sink = features.get("sinks", torch.full((HEADS,), -math.inf))
            weights = torch.cat([scores, sink[None]]).softmax(0)[:-1]
            torch.testing.assert_close(out, torch.einsum("kh,khd->hd", weights, value))


def test_nans_are_counted():
    assert sampling.count_nans(torch.tensor([[math.nan, 1, math.nan], [0, 1, 2]])).tolist() == [
        2,
        0,
    ]


def test_it_is_never_chosen_unasked(monkeypatch):
    monkeypatch.delenv("LOGITS_DEVICE", raising=False)
    assert cpu.select_platform() is None
    monkeypatch.setenv("LOGITS_DEVICE", "gpu")
    with pytest.raises(ValueError, match="LOGITS_DEVICE is 'gpu'"):
        cpu.select_platform()


def test_it_stands_aside_for_a_cpu_build_of_vllm(monkeypatch, tmp_path):
    import vllm.platforms

    monkeypatch.setenv("LOGITS_DEVICE", "cpu")
    (tmp_path / "_C_AVX2.py").touch()
    monkeypatch.setattr(vllm, "__path__", [*vllm.__path__, str(tmp_path)])
    monkeypatch.setattr(vllm.platforms, "vllm_version_matches_substr", lambda part: part == "cpu")
    assert cpu.select_platform() is None


def test_a_containers_limit_counts_but_its_page_cache_does_not(tmp_path):
    (tmp_path / "memory.current").write_text("900\n")
    (tmp_path / "memory.stat").write_text("anon 400\nactive_file 200\ninactive_file 300\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert available_bytes(tmp_path) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert available_bytes(tmp_path) > 1000
