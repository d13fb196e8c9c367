"""The commands in the docs, and the examples that read their store, on the real model."""

import re
import shlex
import subprocess
import sys

import datasets
import pytest
from support.chats import turn
from support.commands import forked, succeeds
from support.corpora import RECORDS, write_jsonl
from support.docs import ROOT, code_blocks
from support.models import SMOLLM
from transformers import AutoTokenizer

pytestmark = pytest.mark.usefixtures("real_models")


def test_commands_and_the_store_that_they_write(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus.jsonl", RECORDS[:3])
    lines = "".join(code_blocks("docs/cli.md", "sh")).splitlines()
    printed = "".join(succeeds(forked(*shlex.split(line)[1:])) for line in lines)
    for shown in (
        '" capital"  15.70',
        "3 records",
        "The first ids are 'r0'",
        "Top-1 agreement",
        "No trouble found",
    ):
        assert shown in printed
    for written in ("head.safetensors", "teacher.parquet", "kl.png", "kl.jsonl"):
        assert (tmp_path / written).stat().st_size

    exec("".join(code_blocks("docs/store.md", "python")), {})
    assert "top_ids=int32[" in capsys.readouterr().out
    exec("".join(code_blocks("docs/distillation.md", "python")), {})
    assert abs(float(capsys.readouterr().out.split()[-1])) < 0.01


def test_the_lens_and_the_data_for_a_drafter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(
        tmp_path / "chats.jsonl", [{"messages": [turn("user", "Hi"), turn("assistant", "Yes")]}]
    )
    lines = "".join(code_blocks("docs/layers.md", "sh")).splitlines()
    table, *_ = (succeeds(forked(*shlex.split(line)[1:])) for line in lines)
    assert re.search(r'^ *30 .*% " Paris" *$', table, re.M)
    assert (tmp_path / "lens.png").read_bytes().startswith(b"\x89PNG")
    [row] = datasets.load_from_disk("drafter-data")
    marked = row["input_ids"][row["loss_mask"] == 1]
    assert AutoTokenizer.from_pretrained(SMOLLM).decode(marked) == "Yes<|im_end|>"


@pytest.mark.wide
def test_the_recipes_and_a_student_that_trainer_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    passages = (ROOT / "examples/passages.txt").read_text().splitlines()[:10]
    chats = [[turn("user", "Tell me a fact."), turn("assistant", text)] for text in passages]
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    write_jsonl(tmp_path / "corpus.jsonl", RECORDS[:3])
    for line in "".join(code_blocks("docs/dump.md", "sh")).replace("\\\n", "").splitlines():
        succeeds(forked(*shlex.split(line)[1:]))
    assert len((tmp_path / "vectors.jsonl").read_text().splitlines()) == 3

    command = [sys.executable, ROOT / "examples/trainer.py", "teacher"]
    printed = succeeds(subprocess.run(command, capture_output=True, text=True))
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", printed))
    assert after < before - 0.5
