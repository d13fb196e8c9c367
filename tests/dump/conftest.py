import pytest
from support.commands import forked, succeeds
from support.corpora import ENGINE, FLAGS, RECORDS, write_jsonl


@pytest.fixture(scope="package")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", RECORDS)


@pytest.fixture(scope="package")
def store(models, corpus, tmp_path_factory):
    """From one uninterrupted run, with nearly every view. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("store")
    summary = succeeds(forked("dump", models["llama"], corpus, folder, *FLAGS, *ENGINE))
    assert "48 records" in summary
    assert "bytes a token" in summary
    return folder
