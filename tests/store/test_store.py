"""Reading a store."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from support.corpora import TEXTS
from support.docs import ROOT
from support.models import tokenizer
from torch.utils.data import DataLoader

from vllm_logits import open_store
from vllm_logits.store import dataset, manifest


def test_random_access(store):
    records = open_store(store)
    assert [records[i].id for i in (47, 0, -2, torch.tensor(20))] == ["r47", "r0", "r46", "r20"]
    records[3].logits.top_logits.zero_()
    assert records[3].logits.top_logits.any()
    with pytest.raises(IndexError):
        records[48]


def test_a_shard_is_safetensors_with_plain_states(store):
    records = open_store(store)
    shard = safetensors.torch.load_file(store / records.manifest["shards"][0]["file"])
    assert torch.equal(shard["hidden"][: len(records[0].logits)], records[0].logits.hidden)
    assert shard.keys() & {"packed", "top_ids", "sample_ids"} == {"packed"}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_data_loader_with_workers(store, oracle, start):
    records, seen = open_store(store), []
    assert records[0].id == "r0"  # This reads a shard's header first.
    for batch in DataLoader(
        records, 5, True, num_workers=2, collate_fn=records.collate, multiprocessing_context=start
    ):
        seen += batch["id"]
        with torch.no_grad():
            want = oracle.model(batch["input_ids"], batch["attention_mask"]).logits
        rebuilt = records.head(batch["logits"].hidden)
        torch.testing.assert_close(rebuilt, want[batch["row_mask"]], rtol=0, atol=1e-3)
        assert batch["pooled"].shape == (len(batch["id"]), 264)
    assert sorted(seen) == sorted(f"r{i}" for i in range(48))


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is damaged: it has"),
        (lambda file: flip(file, 6), "is damaged: its header"),
        (lambda file: flip(file, 200), "is damaged: its header"),
        (lambda file: flip(file, -1), "is damaged: record"),
    ],
)
def test_a_damaged_shard_is_named(store, tmp_path, damage, message):
    [file] = shutil.copytree(store, tmp_path / "s").glob("000002-*")
    damage(file)
    with pytest.raises(ValueError, match=f"{file.name} {message}"):
        list(open_store(tmp_path / "s"))
    with pytest.raises(ValueError, match=file.name):
        open_store(tmp_path / "s").verify()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shards": []}, "does not match its checksum"),
        ({"format_version": 5}, "Upgrade vllm-logits"),
        ({"format": "other"}, "is not a store"),
    ],
)
def test_a_wrong_manifest(store, tmp_path, change, message):
    manifest = json.loads((store / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | change))
    with pytest.raises(ValueError, match=message):
        open_store(tmp_path)


def test_format_version_1_opens():
    records = open_store(ROOT / "tests/data/store-v1")
    records.verify()
    assert [(record.id, record.logits.start) for record in records] == [("r0", 0), (2, 1)]
    first = records[0]
    assert first.token_ids.tolist() == tokenizer().encode(TEXTS[0])
    assert first.logits.target_ids.tolist() == [*first.token_ids[1:].tolist(), -100]
    rebuilt = records.head.view(first.logits, top_k=2)
    assert torch.equal(rebuilt.top_ids, first.logits.top_ids)
    torch.testing.assert_close(rebuilt.logsumexp, first.logits.logsumexp)
    assert records.manifest["rejected"] == 1


def test_format_version_2_opens():
    chats, vectors = (
        open_store(ROOT / f"tests/data/store-v2-{n}", True) for n in ("chats", "sparse")
    )
    for store in (chats, vectors):
        store.verify()
    assert not chats.manifest["complete"]  # Only the journal lists its shards.
    assert [(r.id, r.logits.positions.tolist()) for r in chats] == [("a", [3, 4, 9]), (1, [2])]
    assert tokenizer().decode(chats[0].logits.target_ids) == "Yo!"
    [record] = vectors
    assert (record.id, len(record.sparse.ids), vectors.background.shape) == ("r0", 4, (264,))


def test_reads_over_many_shards_parse_each_header_once_and_hold_no_file(
    store, tmp_path, monkeypatch
):
    stored, opened = manifest.read(folder := shutil.copytree(store, tmp_path / "s")), []
    manifest.write(folder, stored | {"shards": stored["shards"][:1] * 1200})
    shard = dataset.Shard
    monkeypatch.setattr(dataset, "Shard", lambda *given: opened.append(1) or shard(*given))
    records, files = open_store(folder), len(os.listdir("/proc/self/fd"))
    step = len(records) // 1200
    assert {records[i].id for i in list(range(0, len(records), step)) * 2} == {"r0"}
    assert len(opened) == 1200
    assert len(os.listdir("/proc/self/fd")) <= files
