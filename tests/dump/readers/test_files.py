"""Files as people save them read the same as clean ones, or name the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.compression import zstd
from support.chats import HELLO

from vllm_logits.dump.readers import formats, items
from vllm_logits.dump.readers.items import InputError

ROWS = [["a", 'café, "quoted"; 日本'], ["007", "two\nlines"], ["c", " padded\u2028\x0c "]]
RECORDS = [{"id": id_, "text": text} for id_, text in ROWS]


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
def test_every_way_of_saving(reader, tmp_path, name, how):
    file = tmp_path / (f"{name}.gz" if how == "gzip" else name)
    file.write_bytes(SAVED_AS[how](CLEAN[name]))
    # A line break inside a quoted cell is the cell's own.
    ending = {"crlf": "\r\n", "cr": "\r"}.get(how, "\n") if name.endswith("sv") else "\n"
    assert reader.read(file) == [[id_, text.replace("\n", ending)] for id_, text in ROWS]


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
        ("twice.jsonl", "".join(f"{json.dumps(json.dumps(record))}\n" for record in RECORDS)),
        ("twice.json", json.dumps([json.dumps(record) for record in RECORDS])),
        ("gunzipped.jsonl.gz", JSONL),
        ("python.json", json.dumps([record | {"score": float("nan")} for record in RECORDS])),
    ],
)
def test_untidy_files(reader, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert reader.read(tmp_path / name) == ROWS


def test_parquet_and_plain_text(reader, tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "c.parquet", row_group_size=2)
    assert reader.read(tmp_path / "c.parquet") == ROWS
    (tmp_path / "c.txt").write_bytes(b'\xef\xbb\xbfone\r\n\r\n{"two": 2} \r\n')
    assert reader.read(tmp_path / "c.txt") == [[0, "one"], [1, '{"two": 2} ']]


def test_folders_and_globs_are_read_in_order_and_once(reader, tmp_path):
    for name in ("b/2.txt", "a.txt", "b/1.txt", ".hidden/x.txt", "notes.md", "out/rejects.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert reader.read(tmp_path) == [[0, "a.txt"], [1, "b/1.txt"], [2, "b/2.txt"]]
    assert reader.read(tmp_path / "b/*.txt", tmp_path / "b/1.txt") == [
        [0, "b/1.txt"],
        [1, "b/2.txt"],
    ]
    assert reader.read(tmp_path / "notes.md", kind="txt") == [[0, "notes.md"]]
    with pytest.raises(InputError, match="matches no input file"):
        reader.read(tmp_path / "*.csv")
    with pytest.raises(InputError, match="Give --format"):
        reader.read(tmp_path / "notes.md")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "open', "it is not JSON"),
        (b'{"text": ""}', "its text is empty"),
        (b'{"text": 5}', "5 is not a text"),
        (b'{"body": "x"}', "it needs text or messages"),
        (b'{"text": "x", "input_ids": [1]}', "it has more than one content"),
        (b'{"text": "caf\xe9"}', "it is not UTF-8"),
        (b'{"text": "\\ud800"}', "it holds half of a surrogate pair"),
        (b'{"input_ids": [1, 264]}', "264 is not a token id"),
        (b'{"messages": [{"content": "x"}]}', "The message"),
        (b'{"id": 1.5, "text": "x"}', "its id"),
        (b'{"text": "%s"}' % (b"a" * 41), "it has 41 tokens, and the model takes 40"),
        (b'{"text": "%s"}' % (b"a" * 500), "the record has more than"),
        (b"[1, 2]", "[1, 2] is not an object"),
    ],
)
def test_a_bad_record_is_named_or_set_aside(reader, tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(items, "MAX_RECORD_CHARS", 200)
    (file := tmp_path / "c.jsonl").write_bytes(b'{"text": "a"}\n\n%s\n{"text": "b"}\n' % line)
    with pytest.raises(InputError) as caught:
        reader.read(file)
    assert str(caught.value).startswith(f"{file}, line 3: {cause}")
    assert reader.read(file, skip=True) == [[0, "a"], [2, "b"]]
    [[reject]] = (block.rejects for block in reader.blocks(file, skip=True))
    assert (reject["line"], reject["cause"][: len(cause)]) == (3, cause)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", b"id,body\n1,x\n", "line 1: no header names a column text"),
        ("c.csv", b"id,type,body\n1,text,Hello\n2,text,Hi\n", "could be the header.*--column"),
        ("c.csv", b"id,type,body\r\r\na,text,Hello\r\r\n", "could be the header.*--column"),
        ("c.csv", b"type\ntext\nimage\n", "could be the header.*--column"),
        ("c.csv", b"id,text,source\n1,Hello, world,\n", "line 2: it has 4 cells"),
        ("c.csv", b"id,text\n1,a\ntext,id\nb,2\n", "line 3: it is a header with the columns in"),
        ("c.csv", b"text\na\ntext\nb\n", "line 3: it repeats the header"),
        ("c.csv", b'prompt,completion\n"[5, 6]","[8]"\n', "line 2: its lists could be token ids"),
        ("c.tsv", b'id\ttext\n1\t"Stop"\n', "line 2: a cell's quotes may be.*tsv-unquoted"),
        ("c.jsonl", b'"[5, 6]"\n', "line 1: it is a string that holds a JSON list"),
        ("c.txt.xz", lzma.compress(b"a\n") + b"?" + lzma.compress(b"b\n"), "cannot be read"),
        ("c.txt.xz", lzma.compress(b"a\n") + lzma.compress(b"b\n")[:-9], "cannot be read"),
        ("c.txt.bz2", bz2.compress(b"a\n") + b"?" + bz2.compress(b"b\n"), "cannot be read"),
        ("c.txt.zst", zstd.compress(b"a\n") + b"?" + zstd.compress(b"b\n"), "cannot be read"),
        ("c.csv", b"id,text\n1,a,b\n", "line 2: it has 3 cells, but the header has 2"),
        ("c.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: its quotes are wrong"),
        ("c.tsv", b'id\ttext\n1\t"a\n\tno id\n3\tc"\n', "line 2: quotes join 3 lines"),
        ("c.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: the JSON array is cut short"),
        ("c.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2: a comma is missing"),
        ("c.jsonl.zst", zstd.compress(JSONL.encode())[:-9], "cannot be read"),
        ("c.jsonl.xz", JSONL.encode(), "cannot be read"),
        ("c.parquet", b"not parquet at all", "cannot be read"),
        ("c.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "cannot be read"),
    ],
)
def test_a_broken_file_is_named(reader, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}, .*{message}"):
        reader.read(tmp_path / name)


def test_a_json_array_is_never_held_whole(tmp_path):
    (file := tmp_path / "c.json").write_text(json.dumps([{"text": "a" * 1000}] * 8000))
    reading = items.Reading(["text"], [], "utf-8")
    tracemalloc.start()
    try:
        count = sum(1 for _ in formats.read(file, reading, 0))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 8000
    assert peak < file.stat().st_size / 8


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def line(text):
    return json.dumps({"text": text}).encode() + b"\n"


def test_each_file_of_a_folder_is_read_or_named(reader, tmp_path):
    data = {
        "a.jsonl": line("a"),
        "b.jsonl.zst": zstd.compress(line("b")) + zstd.compress(line("b2")),
        "c.jsonl.xz": lzma.compress(line("c")),
        "d.jsonl.bz2": bz2.compress(line("d")),
        "e.jsonl": gzip.compress(line("e")),
    }
    others = ["LICENSE.txt", "README.md", "f.py", "g/readme.txt", ".h.jsonl"]
    write(folder := tmp_path / "data", data | dict.fromkeys(others, "not data"))
    write(tmp_path / "elsewhere", {"i.jsonl": line("i")})
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "g/up").symlink_to(folder)
    assert [text for _, text in reader.read(folder)] == ["a", "b", "b2", "c", "d", "e", "i"]
    assert reader.corpus(folder).left_out.keys() == {str(folder / name) for name in others}
    assert reader.read(folder / "LICENSE.txt") == [[0, "not data"]]
    as_a_shell_expands = reader.corpus(*sorted(folder.glob("[aLR]*")))
    assert [file.name[0] for file in as_a_shell_expands.files] == ["a"]
    assert list(as_a_shell_expands.left_out) == [str(folder / name) for name in others[:2]]
    with pytest.raises(InputError, match=r"matches no input file.*LICENSE.txt: it describes"):
        reader.read(folder / "*.txt")
    (folder / "j.jsonl").symlink_to(tmp_path / "gone")
    for pattern in (folder, folder / "*.jsonl", folder / "j.jsonl"):
        with pytest.raises(InputError, match=r"j.jsonl is a link to nothing"):
            reader.read(pattern)


def test_names_that_resemble_a_licence_and_links_to_one_file(reader, tmp_path):
    data = ["citation_contexts.txt", "license_0001.txt", "notice_0001.txt"]
    write(tmp_path, dict.fromkeys([*data, "DATA_LICENSE.txt", "LICENSES/MIT.txt"], "x"))
    (tmp_path / "a.txt").symlink_to(data[0])
    corpus = reader.corpus(tmp_path)
    assert [file.name for file in corpus.files] == data
    others = ["DATA_LICENSE.txt", "LICENSES", "a.txt"]
    assert list(corpus.left_out) == [str(tmp_path / name) for name in others]


def test_a_title_that_names_a_column_and_a_stray_nul(reader, tmp_path):
    write(tmp_path, {"c.csv": "Conversations\n\nid,text\n1,a\0b\n"})
    assert reader.read(tmp_path) == [["1", "a\0b"]]


def test_a_folder_that_datasets_saved(reader, tmp_path):
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS))
    splits.save_to_disk(tmp_path, num_shards={"train": 2})
    datasets.load_from_disk(tmp_path).map(lambda _: {"text": "cached"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert reader.read(tmp_path) == ROWS
    next(tmp_path.glob("train/data-*")).unlink()
    with pytest.raises(InputError, match="is missing from the saved dataset"):
        reader.read(tmp_path)


@pytest.mark.parametrize("suffix", ["csv", "txt"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [("café – déjà", "cp1252"), ("Привет, мир", "cp1251"), ("Привет мир", "utf-16-le")],  # noqa: RUF001
)
def test_another_encoding_is_read_or_the_flag_is_named(reader, tmp_path, suffix, text, encoding):
    content = f'text\r\n"{text}"\r\n' if suffix == "csv" else f"{text}\r\n"
    (file := tmp_path / f"c.{suffix}").write_bytes(content.encode(encoding))
    assert reader.read(file, encoding=encoding) == [[0, text]]
    if encoding.startswith("utf") and suffix == "csv":  # which begins with a Latin letter
        assert reader.read(file) == [[0, text]]
    else:
        with pytest.raises(InputError, match="--encoding"):
            reader.read(file)


def test_no_encoding_is_guessed_wrongly(tmp_path):
    """Long files too, whose sample ends inside a character, and texts that look like noise."""
    rng, reading = random.Random(0), items.Reading(["text"], [])
    alphabets = ["abc de", "aé ñ", "мир да", "一日本 ", "😀a ", "{}[]$%#@!^&*", "“x” "]
    for _ in range(150):
        alphabet, count = rng.choice(alphabets), rng.choice([1, 3, 400])
        lines = ["".join(rng.choices(alphabet, k=rng.randint(1, 30))) + "." for _ in range(count)]
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"])
        (file := tmp_path / "c.txt").write_bytes("".join(f"{x}\n" for x in lines).encode(encoding))
        try:
            got = [item.value for item in formats.read(file, reading, 0)]
        except InputError as error:
            got = str(error)
        is_unmarked = encoding.endswith("e") and not lines[0][:2].isascii()
        assert got == lines or (is_unmarked and "--encoding" in got), (encoding, lines[:2])


@pytest.mark.parametrize("ids", [True, False])
def test_quotes_in_an_unquoted_tsv_join_no_records(reader, tmp_path, ids):
    texts = ["one", '"Two, he said', "three", 'a nail of 10"', "five"]
    lines = [f"{i}\t{text}" for i, text in enumerate(texts)] if ids else texts
    (file := tmp_path / "c.tsv").write_text("id\t" * ids + "\n".join(["text", *lines]))
    with pytest.raises(InputError, match=r"line 3: quotes join 3 lines.*--format tsv-unquoted"):
        reader.read(file)
    assert [text for _, text in reader.read(file, kind="tsv-unquoted")] == texts
    assert len(reader.read(file, kind="tsv-quoted")) == 3


def test_cells_keep_their_text(reader, tmp_path):
    (file := tmp_path / "c.csv").write_bytes(b'"source, year",text\r\nx,    return x\r\ny,"a\r\nb"')
    assert reader.read(file) == [[0, "    return x"], [1, "a\r\nb"]]
    file.write_text('id, text\n7, "a, b"')
    assert reader.read(file) == [["7", "a, b"]]
    file.write_text("A title\ntext\na\nText\nb")
    assert reader.read(file) == [[0, "a"], [1, "Text"], [2, "b"]]
    assert list(reader.warnings(file).values()) == [1]


def test_messages_in_a_csv_are_read_as_in_json_lines(reader, tmp_path):
    def write_row(*cells):
        with (file := tmp_path / "c.csv").open("w", newline="") as text:
            csv.writer(text).writerows([["prompt", "completion"], cells])
        return file

    [example] = reader.examples(write_row(json.dumps(HELLO[:1]), json.dumps(HELLO[1:])))
    assert reader.shown(example) == ("<user>Hi<assistant>Hello", "Hello")
    assert reader.read(write_row("[1, 2]", '[{"a": 1}]')) == [[0, '[1, 2][{"a": 1}]']]
    with pytest.raises(InputError, match=r"its prompt is not JSON.*json.dumps"):
        reader.read(write_row(str(HELLO[:1]), str(HELLO[1:])))


@pytest.mark.parametrize("order", ["id,text,source", "id,source,text", "text,id,source"])
@pytest.mark.parametrize("broken", ["b\nc", "b, and\nc", "b\nc, too"])
def test_an_unquoted_line_break_neither_cuts_a_record_nor_makes_one(
    reader, tmp_path, order, broken
):
    rows = [{"id": str(i), "text": x, "source": "s"} for i, x in enumerate(["a", broken, "d", "e"])]
    lines = [",".join(row[name] for name in order.split(",")) for row in rows]
    (file := tmp_path / "c.csv").write_text("\n".join([order, *lines]))
    with pytest.raises(InputError, match=r"line [23]: .*line break"):
        reader.read(file)
    kept, whole = reader.read(file, skip=True), [["0", "a"], ["2", "d"], ["3", "e"]]
    # Where the short line could belong to either neighbour, both are set aside.
    assert kept == whole or ("," in broken and kept in (whole[1:], whole[::2]))


def test_any_table_that_a_program_writes_is_read_as_it_was_or_refused(tmp_path):
    """Half of the tables are written by joining cells with no quotes, as many scripts do."""
    rng, pieces = random.Random(0), ["a", "b c", ",", '"', "\n", "\t", ";", " ", "text", "1"]
    outcomes = []
    for _ in range(600):
        delimiter, is_quoted = rng.choice(",\t;"), rng.random() < 0.5
        names = rng.choice([["id", "text"], ["id", "text", "source"], ["text"]])
        texts = ["x" + "".join(rng.choices(pieces, k=rng.randint(0, 3))) + "y" for _ in range(3)]
        # With no quotes, these are the very bytes of another table, which nothing can tell.
        is_hopeless = any("\n" in x and (delimiter in x or len(names) == 1) for x in texts)
        if is_hopeless and not is_quoted:
            continue
        rows = [names, *([text if name == "text" else "7" for name in names] for text in texts)]
        file = tmp_path / ("c.tsv" if delimiter == "\t" else "c.csv")
        with file.open("w", newline="") as lines:
            if is_quoted:
                csv.writer(lines, delimiter=delimiter).writerows(rows)
            else:
                lines.writelines(delimiter.join(row) + "\n" for row in rows)
        try:
            read = list(formats.read(file, items.Reading(["text"], []), 0))
        except InputError:
            continue
        kept = [item.value["text"] for item in read if not item.problem]
        assert set(kept) <= set(texts), file.read_text()
        assert kept == texts or len(kept) < len(read), file.read_text()
        outcomes.append(kept == texts)
    assert sum(outcomes) > 350


def test_padding_between_xz_streams_and_arrows_file_format(reader, tmp_path):
    padded = lzma.compress(line("a")) + b"\0" * 40_000 + lzma.compress(line("b")) + b"\0" * 4
    write(tmp_path, {"c.jsonl.xz": padded})
    assert reader.read(tmp_path / "c.jsonl.xz") == [[0, "a"], [1, "b"]]
    records = pa.Table.from_pylist(RECORDS)
    with pa.ipc.new_file(tmp_path / "c.arrow", records.schema) as file:
        file.write_table(records, max_chunksize=2)
    assert reader.read(tmp_path / "c.arrow") == ROWS


@pytest.mark.parametrize("name", ["part-00001", "b.jsonl.lz4", "more/c.dat"])
def test_a_file_that_may_hold_records_is_never_left_out_unasked(reader, tmp_path, name):
    write(tmp_path, {"a.jsonl": line("a"), name: line("b"), "_SUCCESS": ""})
    with pytest.raises(InputError, match=rf"{name}.*--format.*--exclude"):
        reader.read(tmp_path)
    for glob in (f"{name[:3]}*", f"**/{name}", name.partition("/")[0]):
        assert reader.read(tmp_path, exclude=[glob]) == [[0, "a"]]


@pytest.mark.parametrize("layout", ["saved", "by name"])
def test_splits_are_not_mixed_unasked(reader, tmp_path, layout):
    texts = {"train": "a", "test": "b"} | ({"hard": "c"} if layout == "saved" else {})
    if layout == "saved":
        splits = {name: datasets.Dataset.from_dict({"text": [x]}) for name, x in texts.items()}
        datasets.DatasetDict(splits).save_to_disk(tmp_path)
    else:
        write(tmp_path, {f"code_eval/{name}ing.jsonl": line(x) for name, x in texts.items()})
    with pytest.raises(InputError, match=r"has the splits .*test, train.*--split train"):
        reader.read(tmp_path)
    for name, text in texts.items():
        assert reader.read(tmp_path, split=[name]) == [[0, text]]
    assert reader.read(tmp_path, split=["train", "test"]) == [[0, "b"], [1, "a"]]
    assert len(reader.read(tmp_path, split=["all"])) == len(texts)
    with pytest.raises(InputError, match="has the splits"):
        reader.read(tmp_path / "*")
    with pytest.raises(InputError, match="has no split 'dev'"):
        reader.read(tmp_path, split=["dev"])


def test_a_shard_from_the_hub_names_its_whole_split(reader, tmp_path):
    write(tmp_path, {f"train_{x}-00000-of-00001.jsonl": line(x) for x in ("sft", "gen")})
    with pytest.raises(InputError, match="train_gen, train_sft"):
        reader.read(tmp_path)
    assert reader.read(tmp_path, split=["train_sft"]) == [[0, "sft"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_stream_that_cannot_peek_is_decoded_by_the_same_rule(encoding):
    raw = "café\r\n".encode(encoding)
    assert formats.open_text(io.BytesIO(raw)).read() == "café\n"
    assert formats.open_text(io.BytesIO(raw), encoding, newline="").read() == "café\r\n"
