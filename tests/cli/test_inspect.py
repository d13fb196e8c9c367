"""`vllm-logits inspect`, mostly on the released stores of tests/data."""

import re
import shutil

import pytest
from support.docs import ROOT
from support.models import tokenizer
from typer.testing import CliRunner

from vllm_logits import open_store, write_store
from vllm_logits.cli import app

DATA = ROOT / "tests/data"


def inspect(*arguments, **options):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], **options)


@pytest.mark.parametrize("folder", sorted(DATA.glob("store-*")), ids=lambda path: path.name)
def test_every_released_store_and_its_first_record(folder):
    store, printed = open_store(folder, partial=True), inspect(folder).stdout
    tokens, rows = (sum(len(getattr(x, name)) for x in store) for name in ("token_ids", "logits"))
    assert re.match(
        rf".*: {len(store)} records?, " + f"{tokens} tokens, {rows} rows kept" * (rows > 0), printed
    )
    assert ("has not finished" in printed) != store.manifest["complete"]
    assert f"model: {store.manifest['settings']['model']}\n" in printed
    shown = inspect(folder, store[0].id)
    assert (shown.exit_code, shown.stdout.split(":")[0]) == (0, f"Record {store[0].id!r}")


@pytest.mark.parametrize("view", [{"top_k": 2}, {"hidden": True}])
def test_only_targets_are_coloured_and_text_stays_text(llm, tmp_path, view):
    record = {"id": "\x1b[2J", "prompt": "猫 [red]\x07:", "completion": "é!", "note": "\x1b]0;x"}
    write_store(llm, [record, record, {"text": ""}], tmp_path, keep="note", on_error="skip", **view)
    printed = inspect(tmp_path).stdout
    assert "Skipped 1 bad record" in printed
    assert "Warning, for 1 record: An earlier record has the same id" in printed
    assert "\x1b" not in printed
    assert "both have the id" in inspect(tmp_path, record["id"]).stderr

    write_store(llm, [record], tmp_path / "one", keep="note", **view)
    shown = inspect(
        tmp_path / "one", record["id"], env={"FORCE_COLOR": "1", "NO_COLOR": None}
    ).stdout
    heading, text, _ = shown.split("\n\n")
    count = len(tokenizer().encode(record["prompt"]))
    assert heading == f"Record '\\x1b[2J': {count + 3} tokens, 3 rows\n  note: \\x1b]0;x"
    pieces = re.findall(r"\x1b\[([\d;]+)m([^\x1b]+)", text)
    assert "".join(piece for style, piece in pieces if style == "2") == r"猫 [red]\x07:"
    assert [piece for style, piece in pieces if style != "2"] == ["é", "!"]


def test_mistakes_are_named(tmp_path):
    folder = shutil.copytree(DATA / "store-v1", tmp_path / "s")
    (folder / "tokenizer.json").write_text("{")
    for arguments, cause in [
        ([tmp_path], "is not a store"),
        ([folder, "r9"], "has the id 'r9'. The first ids are 'r0', 2."),
        ([folder, "2"], "tokenizer.json is damaged"),
    ]:
        done = inspect(*arguments)
        assert (done.exit_code, cause in done.stderr) == (1, True)
