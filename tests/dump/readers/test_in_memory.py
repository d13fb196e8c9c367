"""A dataset or a sequence of records reads as its file would, or is refused with the fix."""

import copy
import dataclasses
import datetime
import tracemalloc
from collections import UserDict
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support.chats import HELLO, call, turn
from support.corpora import write_jsonl

from vllm_logits import View
from vllm_logits.dump.readers import open_corpus
from vllm_logits.dump.readers.items import InputError
from vllm_logits.dump.records import layouts
from vllm_logits.dump.task import Task

RECORDS = [{"id": i, "text": f"text {i}"} for i in range(150)]


def opened(data, task=None, **options):
    reading = layouts.reading(Task(view=View(), **task or {}))
    return open_corpus(data, dataclasses.replace(reading, **options), Path("out"))


def values(data, **options):
    return [item.value for item in opened(data, **options)]


def dataset(records=RECORDS):
    return datasets.Dataset.from_list(records)


SEQUENCES = {
    "list": lambda: RECORDS,
    "tuple": lambda: tuple(RECORDS),
    "array": lambda: np.array(RECORDS),
    "dataset": dataset,
}


@pytest.mark.parametrize("kind", SEQUENCES)
def test_records_keep_their_order_and_can_be_read_again(kind, tmp_path):
    corpus = opened(SEQUENCES[kind]())
    for _ in range(2):
        assert [item.value for item in corpus] == RECORDS
    assert [item.offset for item in corpus] == list(range(1, corpus.size + 1))
    item = list(corpus)[12]
    assert (item.place, item.file, item.line) == ("record 12", "<data>", 12)
    [of_file] = opened(write_jsonl(tmp_path / "c.jsonl", RECORDS)).describe()
    assert (corpus.describe(), corpus.left_out) == ([of_file | {"name": "<data>"}], {})


@pytest.mark.parametrize(
    ("given", "want"),
    [
        ('{"text": "stays a text"}', '{"text": "stays a text"}'),
        (np.str_("some words"), "some words"),
        (tuple(HELLO), {"messages": HELLO}),
        (np.array(HELLO), {"messages": HELLO}),
        ([np.int64(1), 2], {"input_ids": [1, 2]}),
        (torch.tensor([1, 2]), {"input_ids": [1, 2]}),
        (range(2), {"input_ids": [0, 1]}),
        (UserDict(Input_IDs=np.array([1]), id=np.int32(7)), {"Input_IDs": [1], "id": 7}),
        ({"prompt": (1,), "completion": [torch.tensor(2)]}, {"prompt": [1], "completion": [2]}),
        ({"text": "a", 5: np.float32(1)}, {"text": "a", "5": 1.0}),
        ({"text": "a", "seen": datetime.date.today()}, {"text": "a", "seen": "<not read>"}),
    ],
)
def test_a_record_counts_as_its_plain_values(given, want):
    [item] = opened([given])
    assert (repr(item.value), item.problem) == (repr(want), None)


def test_the_rows_of_a_tensor_and_a_datasets_column_are_records():
    assert values(torch.tensor([[1, 2], [3, 4]])) == [{"input_ids": [1, 2]}, {"input_ids": [3, 4]}]
    assert values(dataset()["text"]) == [record["text"] for record in RECORDS]


def circular():
    (messages := []).append({"role": "user", "content": messages})
    return {"messages": messages}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (None, "None is not a text, a dict, or a list of messages or token ids"),
        (5, "5 is not a text"),
        ([], "[] is not a text"),
        (("a prompt", "an answer"), "['a prompt', 'an answer'] is not a text"),
        (b"bytes", "it cannot be written as JSON (JSON has no bytes)"),
        ({"text": "a", "image": object()}, "its image cannot be written as JSON"),
        ({"messages": [{(1, 2): "a"}]}, "its messages cannot be written as JSON"),
        (circular(), "its messages cannot be written as JSON"),
    ],
)
def test_what_cannot_be_a_record_is_a_bad_one_with_its_place(given, cause):
    first, bad, last = opened([RECORDS[0], given, RECORDS[1]])
    assert (bad.place, bad.problem[: len(cause)]) == ("record 1", cause)
    assert (first.problem, last.value) == (None, RECORDS[1])


def test_the_callers_data_shares_nothing_with_the_items():
    data = [{"messages": copy.deepcopy(HELLO)}, copy.deepcopy(HELLO)]
    for value in values(data):
        value["messages"][0].clear()
    assert data == [{"messages": HELLO}, HELLO]


@pytest.mark.parametrize("wrap", [list, dataset])
def test_the_checksum_follows_the_content(wrap):
    def checksum(records):
        [described] = opened(wrap(records)).describe()
        return described["sha256"]

    changed = [*RECORDS[:-1], {"id": 149, "text": "other"}]
    assert len({*map(checksum, (RECORDS, changed, RECORDS[::-1], RECORDS[:-1]))}) == 4
    assert checksum(copy.deepcopy(RECORDS)) == checksum(RECORDS)


def test_the_checksum_ignores_addresses_and_a_datasets_history():
    pair = [[{"text": "a", "extra": object()}, object()] for _ in range(2)]
    assert opened(pair[0]).describe() == opened(pair[1]).describe()
    backwards = range(149, -1, -1)
    twice = dataset().select(backwards).flatten_indices().select(backwards)
    assert opened(twice).describe() == opened(dataset()).describe()


@pytest.mark.parametrize("task", [{}, {"allow_dropped": True}])
def test_a_dataset_gives_what_its_files_give(tmp_path, task):
    calls = [turn("assistant", None, tool_calls=[call({name: 1})]) for name in ("level", "hue")]
    chats = [HELLO, *([HELLO[0], each] for each in calls)]
    data = dataset([{"messages": chat, "unused": b"\0"} for chat in chats])
    data.to_parquet(tmp_path / "c.parquet")
    data.save_to_disk(tmp_path / "saved")
    ours, *theirs = (
        [(item.value, item.problem, item.warnings) for item in opened(source, task=task)]
        for source in (data, tmp_path / "c.parquet", tmp_path / "saved")
    )
    assert theirs == [ours, ours]
    assert ours[0] == ({"messages": HELLO}, None, {})
    assert [bool(x) for x in ours[1][1:]] == [not task, bool(task)]


@pytest.mark.parametrize("form", [None, "numpy", "torch", "pandas"])
def test_a_datasets_indices_count_and_its_format_does_not(form):
    data = dataset().shuffle(seed=0).filter(lambda row: row["id"] % 3).select(range(5, 90))
    want = list(data)
    data.set_format(form, columns=["id"])
    assert values(data) == want
    assert (data.format["type"], data.format["columns"]) == (form, ["id"])


def test_a_dataset_is_never_held_whole():
    data = datasets.Dataset(pa.table({"text": ["a" * 2000] * 4000}), fingerprint="unhashed")
    corpus = opened(data)
    tracemalloc.start()
    try:
        corpus.describe()
        count = sum(1 for _ in corpus)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 4000
    assert peak < data.data.nbytes / 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (record for record in RECORDS), r"generator.*resuming.*list\(data\)"),
        (lambda: iter(RECORDS), "resuming"),
        (lambda: {"one text", "another"}, "set.*same order"),
        (lambda: dataset().to_iterable_dataset(), "IterableDataset.*resuming"),
        (lambda: datasets.DatasetDict(train=dataset()), r'DatasetDict.*data\["train"\]'),
        (lambda: torch.utils.data.Subset(RECORDS, [0]), r"Subset.*list\(data\)"),
        (lambda: pd.Series(RECORDS), r"Series.*list\(data\)"),
        (lambda: dataset().with_transform(dict), "has a transform.*map"),
        (lambda: dataset([{"body": "a"}]), r"the columns \['body'\], but no text.*--column"),
        (lambda: pd.DataFrame(RECORDS), "DataFrame.*to_dict"),
        (lambda: RECORDS[0], r"one dict.*\[data\]"),
        (lambda: None, "NoneType.*not paths"),
        (lambda: b"c.jsonl", "bytes.*not paths"),
        (list, "is empty"),
        (lambda: dataset().select([]), "is empty"),
    ],
)
def test_other_data_is_refused_with_the_fix(make, message):
    with pytest.raises(InputError, match=message):
        opened(make())


@pytest.mark.parametrize("wrap", [list, dataset])
@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"kind": "txt"}, "--format"),
        ({"encoding": "cp1252"}, "--encoding"),
        ({"excluded": ["*.txt"]}, "--exclude"),
        ({"splits": ["train"]}, "--split"),
    ],
)
def test_options_for_files_are_refused_by_name(wrap, options, flag):
    with pytest.raises(InputError, match=f"^{flag} is only for"):
        opened(wrap(RECORDS), **options)
