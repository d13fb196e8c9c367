"""The examples of docs/cli.md and docs/store.md, as written, on the real model."""

import shlex

from support.commands import forked, succeeds
from support.corpora import RECORDS, write_jsonl
from support.docs import code_blocks


def test_commands_and_the_store_that_they_write(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus.jsonl", RECORDS[:3])
    lines = "".join(code_blocks("docs/cli.md", "sh")).splitlines()
    printed = "".join(succeeds(forked(*shlex.split(line)[1:])) for line in lines)
    for shown in ('" capital"  15.70', "3 records", "Top-1 agreement", "No trouble found"):
        assert shown in printed
    for written in ("head.safetensors", "teacher.parquet", "kl.png"):
        assert (tmp_path / written).stat().st_size

    exec("".join(code_blocks("docs/store.md", "python")), {})
    assert "top_ids=int32[" in capsys.readouterr().out
