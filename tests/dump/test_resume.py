"""However a dump ends, the same command finishes it, with every record once and in order."""

import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from support.commands import fails, forked, succeeds
from support.corpora import ENGINE, FLAGS, RECORDS, assert_same_records, write_jsonl

from vllm_logits import open_store
from vllm_logits.dump.writer import Writer


def at_rename(pattern, nth, action, after=False):
    """Runs `action` around the nth time that a finished file takes a name like `pattern`."""

    def install():
        replace, count = Path.replace, itertools.count(1)

        def watched(source, target):
            now = Path(target).match(pattern) and next(count) == nth
            if now and not after:
                action()
            replace(source, target)
            if now:
                action()

        Path.replace = watched

    return install


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


def test_kills_and_a_full_disk(models, corpus, store, tmp_path):
    def dump(before=None):
        return forked("dump", models["llama"], corpus, tmp_path, *FLAGS, *ENGINE, before=before)

    counts = []
    for stop in (
        at_rename("head.safetensors", 1, kill),  # before any record
        at_rename("0*.safetensors", 2, kill),  # a shard without its name
        at_rename("0*.safetensors", 2, kill, after=True),  # a shard that the manifest lacks
        at_rename("manifest.json", 3, kill, after=True),  # just after a commit
    ):
        assert dump(stop).returncode == -signal.SIGKILL
        counts.append(len(open_store(tmp_path, partial=True).manifest["shards"]))
    assert counts == [0, 1, 2, 4]
    with pytest.raises(ValueError, match="has not finished"):
        open_store(tmp_path)
    fails(dump(at_rename("0*.safetensors", 1, fill_the_disk)), "the same command resumes")
    assert len(open_store(tmp_path, partial=True).manifest["shards"]) == 5

    succeeds(dump())
    assert_same_records(tmp_path, store)
    assert len(os.listdir(tmp_path)) == len(os.listdir(store))
    assert "already complete" in succeeds(dump())


def test_a_mended_record_lets_the_dump_go_on(models, store, tmp_path):
    def dump(changes):
        corpus = write_jsonl(tmp_path / "c.jsonl", (dict(enumerate(RECORDS)) | changes).values())
        return forked("dump", models["llama"], corpus, tmp_path / "s", *FLAGS, *ENGINE)

    fails(dump({30: {"text": "a" * 300}}), "c.jsonl, line 31: it has 300 tokens")
    assert 20 < len(open_store(tmp_path / "s", partial=True)) <= 30
    fails(dump({2: {"text": "other"}}), "which the store already holds, have changed")
    succeeds(dump({}))
    assert_same_records(tmp_path / "s", store)


def test_rejects_are_listed_once_after_a_kill(models, tmp_path):
    records = [record if i % 4 else {} for i, record in enumerate(RECORDS)]
    corpus = write_jsonl(tmp_path / "c.jsonl", records)
    command = ["dump", models["llama"], corpus, tmp_path / "s", *FLAGS, "--on-error=skip", *ENGINE]
    assert forked(*command, before=at_rename("manifest.json", 3, kill)).returncode < 0
    assert "Skipped 12 bad records" in succeeds(forked(*command))
    assert len((tmp_path / "s/rejects.jsonl").read_text().splitlines()) == 12
    assert [r.id for r in open_store(tmp_path / "s")] == [r["id"] for r in records if r]


def test_other_settings_other_input_and_a_second_writer_are_refused(
    models, corpus, store, tmp_path
):
    folder = shutil.copytree(store, tmp_path / "s")
    changed = write_jsonl(tmp_path / corpus.name, RECORDS[::-1])
    for model, source, flags, message in (
        ("llama", corpus, ["--temperature", "2"], "was begun with view"),
        ("llama", corpus, ["--dtype", "bfloat16"], "was begun with engine"),
        ("tied", corpus, [], "was begun with model"),
        ("llama", changed, [], "The input has changed"),
    ):
        fails(forked("dump", models[model], source, folder, *FLAGS, *ENGINE, *flags), message)
    with Writer(folder):
        fails(forked("dump", models["llama"], corpus, folder, *FLAGS), "Another dump is writing")
    assert open_store(folder).manifest == open_store(store).manifest
