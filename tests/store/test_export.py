import shutil

import datasets
import pyarrow.parquet
import pytest
import torch
import yaml
from support.docs import ROOT
from typer.testing import CliRunner

from vllm_logits import open_store, write_store
from vllm_logits.cli import app
from vllm_logits.store import manifest


def export(store, folder, *flags):
    result = CliRunner().invoke(app, ["export", str(store), str(folder / "x.parquet"), *flags])
    assert result.exit_code == 0, result.stderr
    rows = datasets.Dataset.from_parquet(str(folder / "x.parquet"), cache_dir=str(folder))
    return rows.with_format("torch")


def test_datasets_loads_every_array(store, tmp_path):
    for row, record in zip(export(store, tmp_path), open_store(store), strict=True):
        assert (row["id"], row["input_ids"].tolist()) == (record.id, record.token_ids.tolist())
        for name, array in record.logits.arrays().items():
            torch.testing.assert_close(
                row[name], array, rtol=0, atol=0, equal_nan=True, check_dtype=False
            )


# The cases are the stored k, a smaller one, and a larger one that needs the head.
@pytest.mark.parametrize("top_k", [None, 3, 20])
def test_the_axolotl_layout_pairs_each_position_with_its_own_logits(store, oracle, tmp_path, top_k):
    flags = ["--top-k", str(top_k)] if top_k else []
    row = export(store, tmp_path, "--layout", "axolotl", *flags)[4]
    ids = row["input_ids"].tolist()
    want = oracle.logits(ids)[:-1].topk(top_k or 8)
    assert row["labels"].tolist() == [-100, *ids[1:]]
    assert row["attention_mask"].all()
    assert torch.equal(row["target_token_ids"][:-1], want.indices)
    torch.testing.assert_close(
        row["target_logprobs"][:-1], want.values.log_softmax(1), rtol=0, atol=1e-4
    )
    assert row["target_mask"].all(1).tolist() == [True] * (len(ids) - 1) + [False]


@pytest.mark.parametrize("layout", ["records", "axolotl"])
def test_format_version_1_is_still_what_it_writes(tmp_path, layout):
    export(ROOT / "tests/data/store-v1", tmp_path, "--layout", layout)
    files = (tmp_path / "x.parquet", ROOT / f"tests/data/{layout}-v1.parquet")
    now, kept = map(pyarrow.parquet.read_table, files)
    assert now.schema.equals(kept.schema)
    added = {b"temperature": b"1.0"} if layout == "axolotl" else {}
    assert now.schema.metadata == kept.schema.metadata | added
    assert now.schema.metadata[b"format_version"] == b"1"
    assert now["input_ids"] == kept["input_ids"]


def test_axolotl_is_told_the_temperature_and_the_longest_record(llm, tmp_path):
    write_store(llm, ["abc", "abcdefg"], tmp_path / "s", top_k=2, temperature=2)
    file = tmp_path / "a: 'b' #.parquet"
    done = CliRunner().invoke(app, ["export", str(tmp_path / "s"), str(file), "--layout=axolotl"])
    config = yaml.safe_load(done.stdout)
    assert (config["kd_temperature"], config["sequence_len"]) == (2, 7)
    assert config["datasets"][0]["path"] == str(file)
    assert pyarrow.parquet.read_schema(file).metadata[b"temperature"] == b"2.0"


@pytest.mark.parametrize("layout", ["anserini", "anserini-queries"])
@pytest.mark.parametrize(
    ("ids", "cause"),
    [([7, "7"], "Two records have the id '7'"), (["a b"], "has a space"), (["a\0"], "a control")],
)
def test_ids_that_would_break_a_run_file_are_refused(llm, tmp_path, layout, ids, cause):
    write_store(llm, [{"id": each, "text": "abc"} for each in ids], tmp_path / "s", sparse=2)
    command = ["export", str(tmp_path / "s"), str(tmp_path / "out"), "--layout", layout]
    assert cause in CliRunner().invoke(app, command).stderr
    assert not (tmp_path / "out").exists()


def test_it_does_not_write_over_the_store(store):
    result = CliRunner().invoke(app, ["export", str(store), str(store / "manifest.json")])
    assert result.exit_code == 1
    assert len(open_store(store)) == 48


def test_rows_with_gaps_keep_their_positions(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/store-v2-chats", tmp_path / "s")
    manifest.write(folder, manifest.read(folder) | {"complete": True})
    record = open_store(folder)[0]
    assert export(folder, tmp_path)[0]["positions"].tolist() == [3, 4, 9]
    now, kept = (
        pyarrow.parquet.read_table(x)
        for x in (tmp_path / "x.parquet", ROOT / "tests/data/records-v2.parquet")
    )
    assert now.equals(kept, check_metadata=True)
    assert now.schema.metadata[b"format_version"] == b"2"
    (tmp_path / "axolotl").mkdir()
    row = export(folder, tmp_path / "axolotl", "--layout", "axolotl")[0]
    assert (row["labels"] != -100).nonzero()[:, 0].tolist() == [4, 5, 10]
    assert row["target_mask"].any(1).nonzero()[:, 0].tolist() == [3, 4, 9]
    assert torch.equal(row["target_token_ids"][[3, 4, 9]], record.logits.top_ids.long())


def test_sparse_vectors_in_each_layout(store, tmp_path):
    def run(folder, name, layout):
        return CliRunner().invoke(
            app, ["export", str(folder), str(tmp_path / name), "--layout", layout]
        )

    [record] = open_store(folder := ROOT / "tests/data/store-v2-sparse")
    assert torch.equal(export(folder, tmp_path)[0]["sparse_weights"], record.sparse.weights)
    assert run(folder, "x.jsonl", "anserini").exit_code == 0
    assert (tmp_path / "x.jsonl").read_text() == (ROOT / "tests/data/anserini-v1.jsonl").read_text()
    assert "needs top-k logits" in run(folder, "x.parquet", "axolotl").stderr
    assert "Dump with --sparse" in run(store, "x.jsonl", "anserini").stderr
