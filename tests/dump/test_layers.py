"""`dump --layers`, its mask of the tokens to learn from, and the export for speculators."""

import json

import datasets
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
from support.chats import turn
from support.commands import at_commit, fails, forked, kill, succeeds
from support.corpora import ENGINE, RECORDS, assert_same_records, write_jsonl
from support.engines import engine, offering
from support.models import tokenizer
from support.oracle import Oracle

from vllm_logits import Head, open_store, write_store

CHAT = [turn("user", "Hi"), turn("assistant", "Yes"), turn("user", "So?"), turn("assistant", "No")]
# Each record has the text of the tokens that its mask must mark.
MARKED = [
    ({"messages": CHAT}, "Yes<user>No"),  # In this template, <user> ends the assistant's turn.
    ({"text": "All of it"}, "All of it"),
    ({"prompt": "One, ", "completion": "two"}, " two"),
    ({"input_ids": [32, 33, 34, 35], "loss_mask": [0, 1, 0, 1]}, "BD"),
]


@pytest.fixture(scope="module")
def layered(models):
    with engine(models["deep_qwen3"], **offering()) as llm:
        yield llm


@pytest.fixture(scope="module")
def deep(models):
    return Oracle(models["deep_qwen3"])


def export(store, folder):
    return forked("export", store.path, folder, "--layout", "speculators")


def test_the_command_sets_the_engines_layers_and_resumes(models, deep, tmp_path):
    corpus, model = write_jsonl(tmp_path / "in.jsonl", RECORDS[:12]), models["deep_qwen3"]
    flags = ["--layers", "-1,4", "--lens", "7", "--top-k", "2", "--shard-mib", "0.1", *ENGINE]
    succeeds(forked("dump", model, corpus, tmp_path / "whole", *flags))
    forked("dump", model, corpus, tmp_path / "cut", *flags, before=at_commit(2, kill, after=True))
    assert 0 < len(open_store(tmp_path / "cut", partial=True)) < 12
    succeeds(forked("dump", model, corpus, tmp_path / "cut", *flags))
    assert_same_records(tmp_path / "whole", tmp_path / "cut")

    store = open_store(tmp_path / "cut")
    assert store.manifest["format_version"] == 4  # It has top-k rows too.
    for record in store:
        ids, view = record.token_ids.tolist(), {"lens": 4, "dense": True}
        deep.check_prompt(record.logits, ids, {"layers": [-1, 4], "lens": 7, "top_k": 2})
        deep.check_prompt(store.head.view(record.logits, **view), ids, view)
    batch = store.collate([store[0], store[5]])
    assert batch["logits"].residuals.shape == (batch["row_mask"].sum(), 2, 128)

    succeeds(forked("export", store.path, file := tmp_path / "out.parquet"))
    first = pyarrow.parquet.read_table(file).to_pylist()[0]
    assert (first["layers"], first["residuals"]) == ([12, 4], store[0].logits.residuals.tolist())
    succeeds(forked("head", model, file := tmp_path / "head", "--lens", *ENGINE[:2]))
    assert Head.load(file).norm.id == store[0].logits.norm_id


def test_the_export_has_every_position_and_the_mask(layered, deep, tmp_path):
    records = [{"messages": CHAT[:1]}, *(record for record, _ in MARKED)]
    store = write_store(layered, records, tmp_path / "in", layers=[9, -1, 2], all_positions=True)
    done = export(store, out := tmp_path / "out")
    assert "--target-layer-ids 2 9" in done.stderr
    assert "Left out 1 records that have no token to learn from" in done.stderr
    batch = store.collate([store[1], store[4]])
    assert tokenizer().decode(batch["input_ids"][batch["loss_mask"]]) == MARKED[0][1] + MARKED[3][1]
    rows = datasets.load_from_disk(out)
    for number, (row, (_, marked)) in enumerate(zip(rows, MARKED, strict=True)):
        file = safetensors.torch.load_file(out / f"hidden_states/hs_{number}.safetensors")
        assert tokenizer().decode(row["input_ids"][row["loss_mask"] == 1]) == marked
        assert torch.equal(file["token_ids"], row["input_ids"])
        assert row["seq_len"] == len(row["input_ids"])
        want = deep.layers(row["input_ids"].tolist())[:, [2, 9, 12]]
        torch.testing.assert_close(file["hidden_states"], want, rtol=0, atol=1e-4)
    assert json.loads((out / "export.json").read_text())["format_version"] == 1
    fails(export(store, out), "already exists")


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"messages": CHAT}, {"layers": None, "hidden": True}, "has no layers. Dump with --layers"),
        ({"messages": CHAT}, {"layers": [2, 9]}, "has [2, 9]. Dump with --layers, and end"),
        ({"messages": CHAT}, {"assistant_only": True}, "at 6 of 14. Dump with --all-positions"),
        ({"prompt": "A", "completion": "B"}, {}, "at 1 of 2. Dump with --all-positions"),
        ({"text": "A"}, {"generate": 3}, "without --start or --generate"),
        ({"messages": CHAT[:1]}, {}, "has a token to learn from. Dump with --assistant-only"),
    ],
)
def test_a_store_that_cannot_train_a_drafter(layered, tmp_path, record, options, message):
    store = write_store(layered, [record], tmp_path / "in", **{"layers": [2, -1]} | options)
    fails(export(store, tmp_path / "out"), message)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_changed_mask_is_not_resumed(layered, tmp_path):
    good, options = {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}, {"shard_mib": 0.001}
    options |= {"layers": [2], "all_positions": True}
    with pytest.raises(ValueError, match="not a token id"):
        write_store(layered, [good, {"input_ids": [-5]}], tmp_path, **options)
    with pytest.raises(ValueError, match="would now have other tokens or rows"):
        write_store(layered, [good | {"loss_mask": [0, 0, 1]}, good], tmp_path, **options)
    assert len(write_store(layered, [good, good], tmp_path, **options)) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layers", "2,x"], "--layers must be a list of 1 to 1,024 layer numbers"),
        (["--layers", "2,40"], "names layer 40, but this model has 12 blocks"),
        (["--all-positions"], "--all-positions goes only with --layers"),
        (["--layers=2", "--all-positions", "--start=2"], "--all-positions cannot go with --start"),
    ],
)
def test_bad_flags(models, tmp_path, flags, message):
    corpus = write_jsonl(tmp_path / "in.jsonl", RECORDS[:1])
    fails(forked("dump", models["deep_qwen3"], corpus, tmp_path / "out", *flags, *ENGINE), message)
