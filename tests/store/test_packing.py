"""Compressed records: the exact round trip, and frames and headers that lie."""

import hashlib
import json
import math
import tracemalloc
import zlib

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stored import read_shard

from vllm_logits import Logits, kernels
from vllm_logits.store import Record, StoreError, shard
from vllm_logits.store.packing import zstd

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SPECIALS = [-math.inf, -0.0, 0.0, math.inf, math.nan, -math.nan, 1e-40, -6e-8]


def bits(arrays):
    return {name: (x.dtype, x.shape, x.view(torch.uint8).tolist()) for name, x in arrays.items()}


def draw_results(draw):
    """Yields the rows of a few records: as the kernel gives them, rounded, or as random bits."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    vocab, dtype = draw(st.integers(1, 300)), draw(st.sampled_from(DTYPES))
    top_k, samples = draw(st.integers(0, vocab)), draw(st.integers(0, 5))
    kind = draw(st.sampled_from(["exact", "exact", "rounded", "noise"]))
    for count in draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)):
        logits = torch.randn(count, vocab, generator=generator) * draw(st.sampled_from([0.1, 9]))
        logits = logits.round() if draw(st.booleans()) else logits + draw(st.sampled_from([0, -90]))
        for value in draw(st.lists(st.sampled_from(SPECIALS), max_size=3)):
            logits[torch.rand(logits.shape, generator=generator) < 0.3] = value
        targets = torch.randint(-1, vocab, [count], generator=generator)
        source = logits if kind == "rounded" else logits.to(dtype)
        rows = kernels.reduce(source, targets.where(targets >= 0, -100), top_k).to(dtype)
        if top_k:
            rows.top_ids *= draw(st.sampled_from([1, 2**31 // 300]))
        if samples or not top_k:
            rows.sample_ids = torch.randint(
                -100, 2**31, [count, samples + 1], generator=generator
            ).int()
        for array in rows.arrays().values() if kind == "noise" else ():
            array.view(torch.uint8).random_(generator=generator)
        yield rows


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_the_round_trip_is_exact(tmp_path_factory, data):
    folder, written = tmp_path_factory.getbasetemp(), list(draw_results(data.draw))
    records = [Record(i, torch.arange(len(rows)), rows) for i, rows in enumerate(written)]
    entry = shard.write(folder, 0, records)
    by_the_docs = list(read_shard(file := folder / entry["file"]))
    for i, rows in enumerate(written):
        assert bits(shard.Shard(folder, entry).record(i).logits.arrays()) == bits(rows.arrays())
        del by_the_docs[i][1]["token_ids"]
        assert bits(by_the_docs[i][1]) == bits(rows.arrays())
    file.unlink()


@pytest.fixture
def records():
    logits = torch.randn(2, 200, 9000, generator=torch.Generator().manual_seed(0)) + 12
    rows = (kernels.reduce(each.bfloat16(), None, 128) for each in logits)
    return [Record(i, torch.arange(200), each) for i, each in enumerate(rows)]


def test_it_takes_under_a_third_of_the_plain_size(records, tmp_path):
    packed, plain = (shard.write(tmp_path, 0, records, compress) for compress in (True, False))
    assert packed["bytes"] < plain["bytes"] / 3
    tensors = safetensors.torch.load_file(tmp_path / plain["file"])
    assert torch.equal(tensors["top_ids"][200:], records[1].logits.top_ids)
    assert bits(shard.Shard(tmp_path, plain).record(1).logits.arrays()) == bits(
        records[1].logits.arrays()
    )


def test_dense_rows_alone_keep_their_version(tmp_path):
    rows = kernels.reduce(logits := torch.randn(3, 9), None)
    rows = Logits(vocab_size=9, dense=logits, **rows.arrays())
    entry = shard.write(tmp_path, 0, [Record(0, torch.arange(3), rows)])
    with safetensors.safe_open(tmp_path / entry["file"], "pt") as file:
        assert (file.metadata()["format_version"], "entropy" in file.offset_keys()) == ("2", True)


def test_a_flipped_bit_harms_only_its_own_record(records, tmp_path):
    file = tmp_path / (entry := shard.write(tmp_path, 0, records))["file"]
    content = bytearray(file.read_bytes())
    content[-1000] ^= 1
    file.write_bytes(content)
    assert shard.Shard(tmp_path, entry).record(0).id == 0
    with pytest.raises(StoreError, match=f"{file.name} is damaged: record 1 does not match"):
        shard.Shard(tmp_path, entry).record(1)


def forged(folder, record, frame=None, rows=None, header=lambda text: text):
    """Returns a shard of one record that has been changed, with all its checksums made right."""
    file = folder / (entry := shard.write(folder, 0, [record]))["file"]
    with safetensors.safe_open(file, "pt") as opened:
        tensors, metadata = safetensors.torch.load(file.read_bytes()), opened.metadata()
    if frame:
        changed = bytearray(frame(tensors["packed"].numpy().tobytes()))
        tensors["packed"] = torch.frombuffer(changed, dtype=torch.uint8)
    index, crc = tensors.pop("record_index"), 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].numpy(), crc)
    index[0, 4], index[1, 5], index[1, 1] = crc, len(tensors["packed"]), rows or index[1, 1]
    content = safetensors.torch.save(tensors | {"record_index": index}, metadata)
    end = 8 + int.from_bytes(content[:8], "little")
    text = header(json.dumps(json.loads(content[8:end]))).encode()
    file.write_bytes((start := len(text).to_bytes(8, "little") + text) + content[end:])
    return entry | {
        "bytes": file.stat().st_size,
        "header_sha256": hashlib.sha256(start).hexdigest(),
    }


# This is a frame's header that claims 2**40 bytes in one segment, and an empty last block.
HUGE_FRAME = bytes.fromhex("28b52ffde0") + (2**40).to_bytes(8, "little") + b"\x01\0\0"
BOMB = zstd.compress(bytes(200 << 20))


@pytest.mark.parametrize(
    "lie",
    [
        {"frame": lambda frame: frame[:-9]},
        {"frame": lambda frame: b"not zstd" + frame},
        {"frame": lambda _: HUGE_FRAME},
        {"frame": lambda _: BOMB},
        {"rows": 2**40},
        {"rows": 2**62},
        {"rows": 199},
        {"rows": -5},
        {"header": lambda text: text.replace("128]", f"{2**40}]")},
        {"header": lambda text: text.replace("[200]", f"[200, {2**40}]")},
    ],
)
def test_a_false_size_names_the_file_and_allocates_nothing(records, tmp_path, lie):
    assert len(shard.Shard(tmp_path, forged(tmp_path, records[0])).record(0).logits) == 200
    entry = forged(tmp_path, records[0], **lie)
    tracemalloc.start()
    try:
        with pytest.raises(StoreError, match=f"{entry['file']} is damaged"):
            shard.Shard(tmp_path, entry).record(0)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
