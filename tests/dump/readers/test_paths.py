"""Strings are read as paths or as texts only where that is clear."""

import glob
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
    return [item.value for item in open_corpus(data, Reading(["text"], [], **options), Path("out"))]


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
        ["Open a.txt", "absent.txt", "now"],
        ["Some text", ".", "*", "docs"],
        ["", "a" * 300, "a" * 5000, "docs/" + "a" * 300, "a\0", "docs/\0/*", "docs/\ud800"],
        ["What is this?", "* a", "[INST] Hi", "docs\n", "/*"],
    ],
)
def test_texts(texts):
    assert values(texts) == texts


@pytest.mark.parametrize(
    "data",
    [
        ["Some text", "a.txt"],
        ["docs/b.txt", "Some text"],
        [{"text": "a"}, Path("a.txt")],
        ["docs"],
        ["."],
        ["absent.jsonl.gz"],
        ["./absent"],
        ["https://localhost/page"],
    ],
)
def test_an_unclear_list_is_refused_with_the_way_out(data):
    with pytest.raises(InputError, match=r'unclear.*pathlib.Path.*{"text": ...}'):
        values(data)


@pytest.mark.parametrize(
    "data", ["Some text", "absent.txt", [Path("absent")], ["a.txt", "absent.txt"]]
)
def test_a_path_that_names_nothing_is_never_a_text(data):
    with pytest.raises(InputError, match="matches no input file"):
        values(data)


def test_texts_never_start_a_search_of_the_disk(monkeypatch):
    monkeypatch.setattr(glob, "iglob", lambda *_, **__: pytest.fail("It searched."))
    assert len(values(["/**/a", "[INST] b", "Is it c?"])) == 3
