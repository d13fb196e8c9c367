import pytest
from support.chats import TEMPLATES, with_template
from support.commands import forked, succeeds
from support.corpora import ENGINE, FLAGS, RECORDS, write_jsonl
from support.reading import Reader, teacher_of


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


@pytest.fixture(scope="package")
def reader(models):
    """For a model that takes 40 tokens."""
    return Reader(teacher_of(models["llama"], 40))


@pytest.fixture(scope="package")
def chatty(models, tmp_path_factory):
    """For each template, the tiny Llama with it."""
    root = tmp_path_factory.mktemp("templates")
    return {name: with_template(models["llama"], root / name, t) for name, t in TEMPLATES.items()}


@pytest.fixture(scope="package")
def chat_readers(chatty):
    return {name: Reader(teacher_of(model)) for name, model in chatty.items()}
