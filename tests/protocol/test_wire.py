"""Every encoding keeps every value."""

import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracle import assert_same
from support.replies import decode_binary

from vllm_logits import Logits
from vllm_logits.protocol import wire


def encode(reply, encoding):
    if encoding != "binary":
        return b"".join(wire.encode_json(reply, encoding))
    length, pieces = wire.encode_binary(reply)
    body = b"".join(pieces)
    assert len(body) == length
    return body


def decode(body, encoding):
    if encoding == "binary":
        return decode_binary(body)
    return wire.decode_json(json.loads(body, parse_constant=pytest.fail))


@pytest.mark.parametrize("encoding", ["base64", "json", "binary"])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    shape=st.sampled_from([(1, 1), (3, 5), (7, 33), (3, 70_001)]),
    seed=st.integers(0, 1000),
    text=st.text(),
)
def test_any_bits_and_any_text_come_back(encoding, dtype, shape, seed, text):
    generator = torch.Generator().manual_seed(seed)
    raw = torch.randint(256, (shape[0], shape[1] * dtype.itemsize), generator=generator)
    dense = raw.to(torch.uint8).view(dtype)
    dense[:, ::4] = torch.tensor([math.inf, -math.inf, math.nan])[seed % 3]
    ids = torch.randint(-100, 2**20, shape[:1], generator=generator)
    rows = Logits(start=seed, vocab_size=shape[1], temperature=0.1, dense=dense, target_ids=ids)
    body = encode(
        {"prompt_logits": rows[:1], "choices": [{"text": text, "logits": rows}]}, encoding
    )
    reply = decode(body, encoding)
    most = sum(wire.most_bytes(a.dtype, a.numel(), encoding) for a in rows.arrays().values())
    assert len(body) <= most * (1 + 1 / shape[0]) + 1000 + 8 * len(text.encode())
    if encoding == "json":
        rows.dense = dense.float()
    assert reply["choices"][0]["text"] == text
    assert_same(reply["choices"][0]["logits"], rows)
    assert_same(reply["prompt_logits"], rows[:1])


@pytest.mark.parametrize("piece", [1, 5, 8, 300, 10_000])
def test_binary_is_safetensors_and_decodes_from_any_pieces(piece):
    dense = torch.arange(6).half().view(2, 3)
    rows = Logits(vocab_size=3, dense=dense, target_ids=torch.tensor([2, 1]))
    body = encode({"choices": [{"logits": each} for each in (rows, rows[:0], rows[1:])]}, "binary")
    assert torch.equal(safetensors.torch.load(body)["choices.0.logits.dense"], rows.dense)
    got = [choice["logits"] for choice in decode_binary(body, piece)["choices"]]
    for each, want in zip(got, (rows, rows[:0], rows[1:]), strict=True):
        assert_same(each, want)
        assert each.dense.untyped_storage().nbytes() == want.dense.nbytes
    for length in (0, 7, 20, len(body) - 1):
        with pytest.raises(ValueError, match="cut short"):
            decode_binary(body[:length], piece)


def test_a_binary_reply_of_format_version_1_opens():
    data = Path(__file__).parents[1] / "data"
    reply = decode((data / "reply-v1.safetensors").read_bytes(), "binary")
    assert_same(reply["choices"][0]["logits"], Logits.load(data / "logits-v1.safetensors"))


@pytest.mark.parametrize("encoding", ["base64", "json", "binary"])
def test_positions_come_back(encoding):
    data = Path(__file__).parents[1] / "data"
    rows = Logits.load(data / "logits-v2.safetensors").to(torch.float32)
    reply = decode(encode({"choices": [{"logits": rows}]}, encoding), encoding)
    assert_same(reply["choices"][0]["logits"], rows)


def test_a_binary_reply_of_format_version_2_opens():
    data = Path(__file__).parents[1] / "data"
    reply = decode((data / "reply-v2.safetensors").read_bytes(), "binary")
    assert_same(reply["choices"][0]["logits"], Logits.load(data / "logits-v2.safetensors"))


def test_no_array_keeps_its_reply_alive():
    rows = Logits(vocab_size=300_000, dense=torch.ones(1, 300_000), entropy=torch.ones(1))
    body = bytearray(encode({"choices": [{"logits": rows}]}, "binary"))
    decoded = decode_binary(memoryview(body), len(body))["choices"][0]["logits"]
    body[:] = bytes(len(body))
    assert (decoded.dense.sum(), decoded.entropy.sum()) == (300_000, 1)
