"""What `dump` stores, and what it says."""

import json

import pytest
import torch
from support.chats import HELLO, TOOL
from support.commands import fails, forked, succeeds
from support.corpora import ENGINE, RECORDS, TEXTS, VIEW, write_jsonl
from support.engines import asking, generate
from support.models import tokenizer
from support.oracle import assert_same, check_rows

from vllm_logits import open_store


def test_stored_values_are_those_of_generate_and_of_transformers(store, llm, oracle):
    records = open_store(store)
    assert len(records.manifest["shards"]) > 5
    assert [record.id for record in records] == [record["id"] for record in RECORDS]
    asks = [asking({"prompt": VIEW | {"seed": i}}, max_tokens=1) for i in range(len(TEXTS))]
    outputs = generate(llm, TEXTS, asks)
    for record, output in zip(records, outputs, strict=True):
        assert record.token_ids.tolist() == output.prompt_token_ids
        assert_same(record.logits, output.prompt_logits, atol=1e-4)
        oracle.check_prompt(record.logits, output.prompt_token_ids, VIEW)
    assert torch.equal(records.head.weight, oracle.model.lm_head.weight)


def test_completions_rejects_and_truncation(models, oracle, tmp_path):
    records = [
        {"prompt": "Question? ", "completion": "Yes."},
        {"text": ["\x1b[2J"]},
        {"id": 7, "text": "ab" * 200},
    ]
    corpus, flags = write_jsonl(tmp_path / "c.jsonl", records), ["--on-error", "skip", "--truncate"]
    done = forked("dump", models["llama"], corpus, tmp_path / "s", "--dense", *flags, *ENGINE)
    assert "Skipped 1 bad record:" in succeeds(done)

    answer, long = open_store(tmp_path / "s")
    ids = tokenizer().encode("Question? Yes.")
    assert (answer.id, answer.logits.start) == (0, 8)
    check_rows(answer.logits, oracle.logits(ids)[8:-1], ids[9:], {"dense": True})
    assert (long.id, len(long.logits)) == (7, 255)
    [reject] = map(json.loads, (tmp_path / "s/rejects.jsonl").read_text().splitlines())
    assert reject.keys() == {"format_version", "file", "line", "cause", "record"}
    assert reject["format_version"] == 1
    assert (reject["file"], reject["line"], reject["record"]) == (str(corpus), 2, records[1])


@pytest.mark.usefixtures("fake_engine")
def test_top_128_in_bfloat16_takes_at_most_820_bytes_a_token(models, corpus, tmp_path):
    flags = ["--top-k", "128", "--store-dtype", "bfloat16"]
    succeeds(forked("dump", models["llama"], corpus, tmp_path, *flags, *ENGINE))
    tokens = sum(len(record.token_ids) for record in open_store(tmp_path))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 820 * tokens


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-k", "0"], "--top-k must be"),
        (["--top-k", "265"], "the vocabulary has 264 tokens"),
        (["--gather", "1,x"], "--gather"),
        (["--store-dtype", "int8"], "--store-dtype must be"),
        (["--store-dtype", ""], "--store-dtype must be"),
        (["--replicas", "2"], "--replicas needs --ray"),
        (["--column", "body"], "line 1: it needs body"),
        (["--server", "http://127.0.0.1", "--head", "h"], "only with --hidden"),
        (["--stride", "2"], "Give window too"),
        (["--window", "512"], "the model takes 511"),
        (["--window", "9", "--truncate"], "Give one of them"),
        (["--sampling", "{}", "--template-kwargs", "{a: 1}"], "--template-kwargs is not JSON"),
        (["--sampling", '{"top_p": 0.5}'], "--sampling needs --generate"),
        (["--generate=2", "--sampling", '{"n": 2}'], "--sampling.n is not an option"),
        (["--generate=2", "--sampling", '{"top_p": 7}', "--on-error=skip", *ENGINE], "top_p"),
        (["--generate=2", "--window=9"], "cannot go with --window"),
        (["--sparse=2", "--top-k=2"], "cannot go with --top-k"),
        (["--generate=2", "--add-eos"], "cannot go with --add-eos"),
        (["--chat-template", "none.jinja"], "none.jinja cannot be read"),
        (["--split", "train"], "has no split 'train' in a folder"),
        (["--encoding", "rot13"], "--encoding rot13 is unknown"),
    ],
)
def test_bad_arguments(models, corpus, tmp_path, flags, message):
    fails(forked("dump", models["llama"], corpus, tmp_path / "s", *flags), message)


def test_a_folder_with_other_files_is_left_alone(models, corpus, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    fails(forked("dump", models["llama"], corpus, tmp_path), "holds other files")
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.usefixtures("fake_engine")
def test_the_summary_names_what_was_left_out_and_counts_each_warning(models, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "LICENSE.txt").write_text("Do as you like.")
    records = [
        {"id": id_, "messages": [HELLO[0] | {"\x1b[2J": "abc" * 9}]} for id_ in (7, "x", "7", 7)
    ]
    write_jsonl(folder / "a\nError: b.jsonl", records)
    done = forked("dump", models["llama"], folder, tmp_path / "s", "--shard-mib=0.001", *ENGINE)
    first, *rest = succeeds(done).splitlines()
    assert "4 records" in first
    assert rest == [
        f"Left out {folder}/LICENSE.txt: it describes the data.",
        "Warning, for 4 records: Messages have fields that no template is given (first at "
        f"{folder}/a\\nError: b.jsonl, line 1: '\\x1b[2J').",
        "Warning, for 2 records: An earlier record has the same id (first at id 7).",
    ]
    assert done.stderr.count("no template is given") == 1
    (folder / "c\nError: d.jsonl").write_text("{}")
    done = forked("dump", models["llama"], folder, tmp_path / "t", *ENGINE)
    fails(done, "c\\nError: d.jsonl, line 1")
    assert sum(line.startswith("Error") for line in done.stderr.splitlines()) == 1


@pytest.mark.usefixtures("fake_engine")
def test_the_flags_that_choose_files_fields_and_tokens(models, tmp_path):
    (folder := tmp_path / "data").mkdir()
    records = [{"Key": "a", "text": "Hi"}, {"Key": "b", "messages": HELLO, "tools": [TOOL]}]
    for name in ("train.jsonl", "test.jsonl", "train-notes.dat"):
        write_jsonl(folder / name, records)
    (template := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.content }};{% endfor %}"
    )
    flags = ["--id-column=key", "--split=train", "--exclude=*.dat", "--add-eos", "--allow-dropped"]
    command = ["dump", models["llama"], folder, tmp_path / "s", *flags, "--chat-template", template]
    assert "leaves out tools" in succeeds(forked(*command, *ENGINE))
    stored = [(x.id, tokenizer().decode(x.token_ids)) for x in open_store(tmp_path / "s")]
    assert stored == [("a", "Hi<eos>"), ("b", "Hi;Hello;")]


def test_an_empty_encoding_is_the_default(models, corpus, tmp_path, fake_engine):
    """A script may pass --encoding "$ENCODING" with that variable unset."""
    command = "dump", models["llama"], corpus, tmp_path, "--top-k", "1", "--encoding", ""
    assert "48 records" in succeeds(forked(*command))
