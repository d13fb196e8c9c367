"""Strings are read as paths or as texts only where that is clear."""

import glob
import os
from pathlib import Path

import pytest

from vllm_logits.dump.readers import open_corpus
from vllm_logits.dump.readers.items import InputError, Reading


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "docs/b.txt", "my data/c d.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"in {Path(name).stem}")


def values(data, **options):
    return [item.value for item in open_corpus(data, Reading(["text"], []), Path("out"), **options)]


@pytest.mark.parametrize(
    ("data", "want"),
    [
        ("docs", ["b"]),
        ("my*/c *", ["c d"]),
        (Path("a.txt"), ["a"]),
        ([Path("docs"), Path("*.txt")], ["b", "a"]),
        (["docs/"], ["b"]),
        (("a.txt", "docs"), ["a", "b"]),
        (["docs/b*", Path("a.txt")], ["b", "a"]),
        (["**/c *.txt", "my data/../a*"], ["c d", "a"]),
    ],
)
def test_paths(data, want):
    assert values(data) == [f"in {name}" for name in want]


def test_absolute_paths_and_the_options_for_files(tmp_path):
    assert values([str(tmp_path)], excluded=["docs", "my*"]) == ["in a"]
    with pytest.raises(InputError, match="no header"):
        values([str(tmp_path / "a.*")], kind="csv")


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello", "world"],
        ["Open a.txt", "absent.txt"],
        ["", "a" * 300, "a" * 5000, "docs/" + "a" * 300, "a\0", "docs/\0/*", "docs/\ud800"],
        ["What is this?", "* a", "[INST] Hi", "docs\n", "/*"],
    ],
)
def test_texts(texts):
    assert values(texts) == texts


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((["Some text", name], "mixes paths.*entry 0") for name in (".", "*", "docs", "a.txt")),
        (["a.txt", "absent.txt"], "entry 1, 'absent.txt', matches no file"),
        ([{"text": "a"}, Path("a.txt")], "mixes paths"),
        *(([name], "could be a text") for name in (".", "*", "docs", "./")),
        (["absent.jsonl.gz", "*.CSV"], "looks like file names.*absent.jsonl.gz"),
        (["./absent"], "looks like file names"),
    ],
)
def test_an_unclear_list_is_refused_with_the_way_out(data, message):
    with pytest.raises(InputError, match=rf'{message}.*pathlib.Path.*{{"text": ...}}'):
        values(data)


@pytest.mark.parametrize("data", ["", "Some text", "a" * 5000, "absent.txt", [Path("absent")]])
def test_a_path_that_names_nothing_is_never_a_text(data):
    with pytest.raises(InputError, match="matches no input file"):
        values(data)


@pytest.mark.parametrize(
    ("template", "most"), [("Is it {}?", 0), ("[{}]", 1000), ("[INST] {}", 0), ("/**/{} x", 0)]
)
def test_many_texts_cost_few_searches_of_the_disk(monkeypatch, template, most):
    searched, checked = [], []
    monkeypatch.setattr(glob, "iglob", lambda pattern, recursive: searched.append(pattern) or ())
    monkeypatch.setattr(os.path, "lexists", checked.append)
    open_corpus(list(map(template.format, range(20_000))), Reading(["text"], []), Path("out"))
    assert len(searched) <= most
    assert len(checked) <= 1000
