"""`--keep`, `--no-compress` and the summary's count of rows."""

import datetime
import decimal
import json

import numpy as np
import pandas
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
from support.commands import fails, forked, succeeds
from support.corpora import assert_same_records, write_jsonl

from vllm_logits import open_store, write_store

pytestmark = pytest.mark.usefixtures("fake_engine")
RECORDS = [
    {"text": "One", "Source": "a\nb é", "score": 0.5, "tags": ["x", "y"], "unused": 1},
    {"text": "Two", "score": 2.0, "tags": []},
]
KEPT = [
    {"Source": "a\nb é", "score": 0.5, "tags": ["x", "y"], "text": "One"},
    {"Source": None, "score": 2.0, "tags": [], "text": "Two"},
]


@pytest.fixture
def dump(models, tmp_path):
    return lambda file, *flags, out="s": forked(
        "dump", models["llama"], file, tmp_path / out, *flags
    )


@pytest.mark.parametrize("view", ["--top-k=2", "--dense", "--sparse=2"])
@pytest.mark.parametrize("name", ["c.jsonl", "c.parquet"])
def test_fields_are_carried_to_records_batches_and_parquet(dump, tmp_path, name, view):
    write_jsonl(tmp_path / "c.jsonl", RECORDS)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "c.parquet")
    succeeds(dump(tmp_path / name, view, "--keep", "Source, score,tags,text"))
    store = open_store(tmp_path / "s")
    assert [record.fields for record in store] == store.collate(list(store))["fields"] == KEPT
    assert store.manifest["format_version"] == 4
    succeeds(forked("export", tmp_path / "s", tmp_path / "out.parquet"))
    assert list(map(json.loads, pandas.read_parquet(tmp_path / "out.parquet")["fields"])) == KEPT


def test_other_types_are_the_same_from_parquet_and_from_memory(dump, llm, tmp_path):
    fields = {"title": "T", "call": {"name": "f", "arguments": {"a": 1, "b": None}}}
    others = {"day": datetime.date(2020, 2, 29), "price": decimal.Decimal("1.50")}
    others["time"] = pandas.Timestamp("2020-02-29 01:02:03.000000004")
    others["stamp"] = np.datetime64("2020-02-29T01:02:03.000000004")
    records = [{"text": "One"} | fields | others]
    pandas.DataFrame(records).to_parquet(tmp_path / "c.parquet")
    succeeds(dump(tmp_path / "c.parquet", "--keep", ",".join(fields | others), "--ignore=title"))
    write_store(llm, records, tmp_path / "m", keep=[*fields, *others], ignore="title")
    texts = {"day": "2020-02-29", "price": "1.50", "time": "2020-02-29T01:02:03.000000004"}
    texts["stamp"] = texts["time"]
    for name in "sm":
        assert open_store(tmp_path / name)[0].fields == fields | texts


def test_a_misspelt_name_and_a_changed_field_are_refused(dump, tmp_path):
    file, flags = (
        write_jsonl(tmp_path / "c.jsonl", [*RECORDS, {"text": ""}]),
        ["--shard-mib=0.001", "--dense"],
    )
    fails(dump(file, "--keep=score,sorce"), "--keep names 'sorce', which none of the first")
    fails(dump(file, "--keep=score", *flags), "line 3: its text is empty")
    fails(dump(file, "--keep=tags", *flags), "was begun with --keep ['score'], not ['tags']")
    write_jsonl(file, [RECORDS[0] | {"score": 9}, RECORDS[1]])
    fails(dump(file, "--keep=score", *flags), "other tokens or rows, or other fields, from")
    assert "2 records" in succeeds(dump(write_jsonl(file, RECORDS), "--keep=score", *flags))


def test_without_compression_the_arrays_are_plain_tensors(dump, tmp_path):
    file, flags = (
        write_jsonl(tmp_path / "c.jsonl", RECORDS),
        ["--top-k=4", "--sample=3", "--start=1"],
    )
    assert "2 records, 6 tokens, 4 rows kept, " in succeeds(dump(file, *flags))
    succeeds(dump(file, *flags, "--no-compress", out="plain"))
    assert_same_records(tmp_path / "s", tmp_path / "plain")
    tensors = safetensors.torch.load_file(next((tmp_path / "plain").glob("000000-*")))
    assert torch.equal(tensors["top_ids"][2:], open_store(tmp_path / "s")[1].logits.top_ids)
