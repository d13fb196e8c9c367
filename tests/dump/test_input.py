"""Files as people save them read the same as clean ones, or name the cause."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.corpora import write_jsonl
from support.models import VOCAB, tokenizer

from vllm_logits import View
from vllm_logits.dump import formats
from vllm_logits.dump.blocks import Cutter
from vllm_logits.dump.corpus import Corpus
from vllm_logits.dump.examples import Encoder, columns_of
from vllm_logits.dump.formats import InputError
from vllm_logits.request.columns import Column

WORDS = tokenizer()
ROWS = [["a", 'café, "quoted"; 日本'], ["007", "two\nlines"], ["c", " padded\u2028\x0c "]]
RECORDS = [{"id": id_, "text": text} for id_, text in ROWS]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


def blocks(*patterns, column=(), kind=None, truncate=False, skip=False, **view):
    column = list(column)
    corpus = Corpus(list(map(str, patterns)), kind, columns_of(column), patterns[0] / "out")
    encoder = Encoder(WORDS, View(**view), column, VOCAB, 40, truncate)
    row = Column(torch.float32, (VOCAB,))
    return Cutter(corpus, {}).blocks(0, encoder, row, row, 1 << 16, skip)


def examples(*patterns, **options):
    return [each for block in blocks(*patterns, **options) for each in block.examples]


def read(*patterns, **options):
    return [[each.id, WORDS.decode(each.token_ids)] for each in examples(*patterns, **options)]


def table(header=("id", "text"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *ROWS])
    return text.getvalue()


JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CLEAN = {
    "c.jsonl": JSONL,
    "c.json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "c.csv": table(),
    "c.tsv": table(delimiter="\t"),
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("how", SAVED_AS)
def test_every_way_of_saving(tmp_path, name, how):
    file = tmp_path / (f"{name}.gz" if how == "gzip" else name)
    file.write_bytes(SAVED_AS[how](CLEAN[name]))
    assert read(file) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", table(delimiter=";")),
        ("tabs.csv", table(delimiter="\t")),
        ("HEADER.CSV", table((" ID", "Text "))),
        ("title.csv", f"My corpus, 2026\n\n{table()}"),
        ("excel.csv", f"sep=;\n{table(delimiter=';', quoting=csv.QUOTE_ALL)};\n;\n"),
        ("joined.csv", table().replace("007", "id,text\n007")),
        ("keys.jsonl", JSONL.replace('"text"', '"Text"')),
        ("joined.jsonl", JSONL.replace("\n{", "\n\ufeff{")),
        ("lines.json", JSONL),
    ],
)
def test_untidy_files(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == ROWS


def test_parquet_and_plain_text(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "c.parquet", row_group_size=2)
    assert read(tmp_path / "c.parquet") == ROWS
    (tmp_path / "c.txt").write_bytes(b'\xef\xbb\xbfone\r\n\r\n{"two": 2} \r\n')
    assert read(tmp_path / "c.txt") == [[0, "one"], [1, '{"two": 2} ']]


def test_folders_and_globs_are_read_in_order_and_once(tmp_path):
    for name in ("b/2.txt", "a.txt", "b/1.txt", ".hidden/x.txt", "notes.md", "out/rejects.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == [[0, "a.txt"], [1, "b/1.txt"], [2, "b/2.txt"]]
    assert read(tmp_path / "b/*.txt", tmp_path / "b/1.txt") == [[0, "b/1.txt"], [1, "b/2.txt"]]
    assert read(tmp_path / "notes.md", kind="txt") == [[0, "notes.md"]]
    with pytest.raises(InputError, match="matches no input file"):
        read(tmp_path / "*.csv")
    with pytest.raises(InputError, match="Give --format"):
        read(tmp_path / "notes.md")


@pytest.mark.parametrize(
    ("record", "options", "text", "rows"),
    [
        ({"input_ids": [64, 65, 66]}, {}, "abc", (0, 3)),
        ({"messages": CHAT}, {}, "<user>Hi<assistant>Yo", (0, 6)),
        ({"prompt": "abc", "completion": "de"}, {}, "abcde", (2, 4)),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, "<user>Hi<assistant>Yo", (3, 5)),
        ({"prompt": "a<thi", "completion": "nk>b"}, {}, "a<think>b", (0, 2)),
        ({"text": "no", "body": "yes"}, {"column": ["body"]}, "yes", (0, 3)),
        ({"q": "ab", "a": "c"}, {"column": ["q", "a"]}, "abc", (1, 2)),
        ({"text": "abcd"}, {"start": -1}, "abcd", (3, 4)),
        ({"text": "a" * 50}, {"truncate": True}, "a" * 40, (0, 40)),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_kinds_of_record(tmp_path, record, options, text, rows, suffix):
    write_jsonl(tmp_path / "c.jsonl", [record])
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "c.parquet")
    [example] = examples(tmp_path / f"c.{suffix}", **options)
    assert (WORDS.decode(example.token_ids), (example.start, example.stop)) == (text, rows)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "open', "it is not JSON"),
        (b'{"text": ""}', "its text is empty"),
        (b'{"text": 5}', "5 is not a text"),
        (b'{"body": "x"}', "it needs text or messages"),
        (b'{"text": "x", "input_ids": [1]}', "it needs just one of"),
        (b'{"text": "caf\xe9"}', "it is not UTF-8"),
        (b'{"text": "\\ud800"}', "it is not UTF-8"),
        (b'{"input_ids": [1, 264]}', "264 is not a token id"),
        (b'{"messages": [{"content": "x"}]}', "the message"),
        (b'{"id": 1.5, "text": "x"}', "its id"),
        (b'{"text": "%s"}' % (b"a" * 41), "it has 41 tokens, and the model takes 40"),
        (b'{"text": "%s"}' % (b"a" * 500), "the record has more than"),
        (b"[1, 2]", "[1, 2] is not an object"),
    ],
)
def test_a_bad_record_is_named_or_set_aside(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARS", 200)
    (file := tmp_path / "c.jsonl").write_bytes(b'{"text": "a"}\n\n%s\n{"text": "b"}\n' % line)
    with pytest.raises(InputError) as caught:
        read(file)
    assert str(caught.value).startswith(f"{file}, line 3: {cause}")
    assert read(file, skip=True) == [[0, "a"], [2, "b"]]
    [[reject]] = (block.rejects for block in blocks(file, skip=True))
    assert (reject["line"], reject["cause"][: len(cause)]) == (3, cause)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", b"id,body\n1,x\n", "line 1: no header names a column text"),
        ("c.csv", b"id,text\n1,a,b\n", "line 2: it has 3 cells, but the header has 2"),
        ("c.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: its quotes are wrong"),
        ("c.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: the JSON array is cut short"),
        ("c.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2: a comma is missing"),
        ("c.parquet", b"not parquet at all", "cannot be read"),
        ("c.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "cannot be read"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}, .*{message}"):
        read(tmp_path / name)


def test_a_json_array_is_never_held_whole(tmp_path):
    (file := tmp_path / "c.json").write_text(json.dumps([{"text": "a" * 1000}] * 8000))
    tracemalloc.start()
    try:
        count = sum(1 for _ in formats.read(file, "json", ["text"]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 8000
    assert peak < file.stat().st_size / 8
