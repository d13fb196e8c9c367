"""However a dump ends, the same command finishes it, with every record once and in order."""

import itertools
import json
import os
import resource
import shutil
import signal
from itertools import islice
from pathlib import Path

import pytest
from support.chats import HELLO, TOOL, turn, with_template
from support.commands import at_commit, fails, forked, kill, succeeds
from support.corpora import ENGINE, FLAGS, RECORDS, assert_same_records, write_jsonl
from support.docs import ROOT
from support.models import tokenizer

from vllm_logits import View, open_store
from vllm_logits.dump import resume
from vllm_logits.dump.blocks import Block, encode_here
from vllm_logits.dump.encoder import ItemEncoder
from vllm_logits.dump.model_info import revision_of
from vllm_logits.dump.task import Task
from vllm_logits.dump.writer import Writer
from vllm_logits.store import manifest

without_engine = pytest.mark.usefixtures("fake_engine")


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


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


@without_engine
def test_kills_and_a_full_disk(models, corpus, store, tmp_path):
    def dump(before=None):
        return forked("dump", models["llama"], corpus, tmp_path, *FLAGS, *ENGINE, before=before)

    counts = []
    for stop in (
        at_rename("head.safetensors", 1, kill),  # before any record
        at_rename("0*.safetensors", 2, kill),  # a shard without its name
        at_rename("0*.safetensors", 2, kill, after=True),  # a shard that the manifest lacks
        at_commit(2, kill, after=True),
    ):
        assert dump(stop).returncode == -signal.SIGKILL
        counts.append(len(open_store(tmp_path, partial=True).manifest["shards"]))
    assert counts == [0, 1, 2, 4]
    with (tmp_path / "journal.jsonl").open("ab") as journal:
        journal.write(b'{"format_version": 2, "aft')  # as when the power fails
    with pytest.raises(ValueError, match="has not finished"):
        open_store(tmp_path)
    fails(dump(at_rename("0*.safetensors", 1, fill_the_disk)), "the same command resumes")
    assert len(open_store(tmp_path, partial=True).manifest["shards"]) == 5

    succeeds(dump())
    assert_same_records(tmp_path, store)
    assert len(os.listdir(tmp_path)) == len(os.listdir(store))
    assert "already complete" in succeeds(dump())


@without_engine
def test_a_mended_record_lets_the_dump_go_on(models, store, tmp_path):
    def dump(changes):
        corpus = write_jsonl(tmp_path / "c.jsonl", (dict(enumerate(RECORDS)) | changes).values())
        return forked("dump", models["llama"], corpus, tmp_path / "s", *FLAGS, *ENGINE)

    fails(dump({30: {"text": "a" * 300}}), "c.jsonl, line 31: it has 300 tokens")
    assert 20 < len(open_store(tmp_path / "s", partial=True)) <= 30
    fails(dump({2: {"text": "other"}}), "its record 'r2' would now have other tokens")
    succeeds(dump({}))
    assert_same_records(tmp_path / "s", store)


@without_engine
def test_rejects_are_listed_once_after_a_kill(models, tmp_path):
    records = [record if i % 4 else {} for i, record in enumerate(RECORDS)]
    corpus = write_jsonl(tmp_path / "c.jsonl", records)
    command = ["dump", models["llama"], corpus, tmp_path / "s", *FLAGS, "--on-error=skip", *ENGINE]
    assert forked(*command, before=at_commit(2, kill)).returncode < 0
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


@without_engine
def test_the_flag_that_a_stop_asks_for_lets_the_dump_go_on(models, tmp_path):
    lines = [json.dumps(record) for record in RECORDS[:20]] + ['{"text": "%s"}' % ("é" * 200)]
    (corpus := tmp_path / "c.jsonl").write_bytes("\n".join(lines).encode("cp1252"))
    command = ["dump", models["llama"], corpus, tmp_path / "s", *FLAGS]
    fails(forked(*command, *ENGINE), "--encoding cp1252")
    assert len(open_store(tmp_path / "s", partial=True))
    summary = succeeds(forked(*command, "--encoding=cp1252", "--truncate", *ENGINE))
    assert "21 records" in summary
    assert "Warning, for 1 record: --truncate cut a record short (first at" in summary


def test_generated_answers_are_the_same_after_a_kill(models, oracle, corpus, tmp_path):
    def dump(folder, before=None):
        flags = ["--generate=9", "--sampling", '{"stop": ["e"]}', "--dense", "--shard-mib=0.1"]
        return forked("dump", models["llama"], corpus, folder, *flags, *ENGINE, before=before)

    assert "An answer was cut off" in succeeds(dump(tmp_path / "whole"))
    assert dump(tmp_path / "s", at_commit(2, kill)).returncode == -signal.SIGKILL
    succeeds(dump(tmp_path / "s"))
    assert_same_records(tmp_path / "s", tmp_path / "whole")
    answers = set()
    for record, given in zip(open_store(tmp_path / "s"), RECORDS, strict=True):
        ids, length = record.token_ids.tolist(), len(given["text"].encode())
        oracle.check_prompt(
            record.logits, ids, {"dense": True, "spans": [[length - 1, len(ids) - 1]]}
        )
        answers.add(tuple(ids[length:]))
    assert len(answers) > 40
    assert min(map(len, answers)) < max(map(len, answers)) == 9


def as_if_begun_here(name, model, tmp_path, flags):
    """A copy of a released store, which names this test's copy of the tiny model."""
    folder = shutil.copytree(ROOT / "tests/data" / name, tmp_path / "s")
    stored = manifest.read(folder) | {"complete": False, "stopped_at_bad_input": True}
    stored["settings"] |= {"model": model, "revision": revision_of(model, None)}
    manifest.write(folder, stored)
    return stored, lambda corpus: forked("dump", model, corpus, folder, *ENGINE, *flags)


def test_a_dump_begun_in_format_version_1(models, oracle, tmp_path):
    """Its second record's prompt ends with a space, which that release gave no row."""
    flags = ["--top-k=32", "--max-model-len=512", "--allow-dropped"]
    stored, dump = as_if_begun_here("store-v1-unfinished", models["llama"], tmp_path, flags)
    records = [{"text": "Once"}, {"prompt": "Two, ", "completion": "three"}]
    records += [{"messages": HELLO, "tools": [TOOL]}, {"text": "mended"}]
    fails(dump(write_jsonl(tmp_path / "c.jsonl", records)), "its record 1 would now have other")
    assert manifest.read(tmp_path / "s") == stored

    ids = {name: tokenizer().encode(text) for name, text in records[1].items()}
    assert "4 records" in succeeds(
        dump(write_jsonl(tmp_path / "c.jsonl", [records[0], ids, *records[2:]]))
    )
    (store := open_store(tmp_path / "s")).verify()
    assert store.manifest["shards"][:3] == stored["shards"]
    assert not store.manifest["shards"][3]["is_compressed"]
    assert [record.logits.tail_logprobs is None for record in store] == [True, True, True, False]
    for record in (store[0], store[2], store[3]):
        oracle.check_prompt(record.logits, record.token_ids.tolist(), {"top_k": 32}, is_old=True)
    assert len(store.collate(list(store))["logits"]) == manifest.total(store.manifest, "rows")
    succeeds(forked("export", tmp_path / "s", tmp_path / "s.parquet"))


def test_sparse_vectors_whose_tokens_are_unknown_are_not_continued(models, tmp_path):
    released = open_store(ROOT / "tests/data/store-v2-sparse")
    flags = [f"--sparse={released.manifest['settings']['sparse']}"]
    _, dump = as_if_begun_here("store-v2-sparse", models["llama"], tmp_path, flags)
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"id": x.id, "text": "a"} for x in released])
    fails(dump(corpus), f"its records from {released[0].id!r} on would now have other tokens")


@pytest.mark.parametrize("view", ["--assistant-only", "--sparse=4", "--generate=2"])
@without_engine
def test_a_chat_template_that_has_changed_is_noticed(models, tmp_path, view):
    """The first records stay the same, and the template's date must not count as a change."""
    template = "{{ strftime_now('%Y-%m-%d') }}" + tokenizer().chat_template
    model = with_template(models["llama"], tmp_path / "m", template)
    records = [{"messages": [turn("system", "S")] * (i == 2) + HELLO} for i in range(9)]
    flags = [view, "--shard-mib=0.001", "--top-k=99"][: 2 if "sparse" in view else 3]
    command = [
        "dump",
        model,
        write_jsonl(tmp_path / "c.jsonl", records),
        tmp_path / "s",
        *flags,
        *ENGINE,
    ]

    def begin_years_ago():
        at_commit(3 if "sparse" not in view else 1, kill, after=True)()
        begin = Writer.begin
        Writer.begin = lambda self, *x: begin(self, *x) or self.manifest.update(date="2020-02-03")

    assert forked(*command, before=begin_years_ago).returncode == -signal.SIGKILL
    (file := Path(model, "chat_template.jinja")).write_text(
        template.replace("m.role", "m.role | replace('sys', 'x')")
    )
    fails(forked(*command), "would now have other tokens or rows")
    file.write_text(template)
    assert "9 records" in succeeds(forked(*command))
    if "sparse" not in view:
        assert tokenizer().decode(open_store(tmp_path / "s")[8].token_ids).startswith("2020-02-03")


@without_engine
def test_a_dump_that_has_rejected_every_record_starts_again(models, tmp_path):
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"text": "a" * 300}] * 2)
    command = ["dump", models["llama"], corpus, tmp_path / "s", "--on-error=skip", *ENGINE]
    fails(forked(*command), "no usable record, and 2 bad ones")
    summary = succeeds(forked(*command, "--truncate"))
    assert ("2 records" in summary, "Skipped" in summary) == (True, False)
    assert not (tmp_path / "s/rejects.jsonl").read_text()


def test_an_unfinished_dump_may_lose_only_files_that_are_left_out(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/store-v1-unfinished", tmp_path / "s")
    inputs = [{"name": name, "bytes": 1, "sha256": ""} for name in ("a.txt", "b.txt")]
    stored = manifest.read(folder) | {"inputs": inputs, "stopped_at_bad_input": False}
    manifest.write(folder, stored)
    with Writer(folder) as writer:
        writer.begin(stored["settings"], inputs[:1], ["data/b.txt"])
        with pytest.raises(ValueError, match=r"The input has changed .*b.txt"):
            writer.begin(stored["settings"], inputs[:1], [])


@pytest.mark.parametrize(("rejected", "now"), [("new", "new"), (1, ""), ("", "mended")])
def test_only_its_own_rejects_may_be_missing_from_a_dump(reader, tmp_path, rejected, now):
    folder = shutil.copytree(ROOT / "tests/data/store-v1-unfinished", tmp_path / "s")
    stored = manifest.read(folder)
    stored |= {"rejected": 1, "shards": stored["shards"][:1], "read": {"items": 2}}
    manifest.write(folder, stored)
    write_jsonl(
        folder / "rejects.jsonl", [{"file": "old/c.jsonl", "line": 2, "record": {"text": rejected}}]
    )
    corpus = reader.corpus(write_jsonl(tmp_path / "c.jsonl", [{"text": "Once"}, {"text": now}]))
    passed = islice(
        encode_here(ItemEncoder(reader.teacher, Task(view=View())), enumerate(corpus)), 2
    )
    given = open_store(folder, partial=True), passed, ""
    if now != "mended":
        assert resume.check_records(*given)[0].id == 0
    else:
        with pytest.raises(ValueError, match=r"it lacks .*c.jsonl, line 2"):
            resume.check_records(*given)


def test_a_commit_writes_as_much_however_many_came_before(store, tmp_path):
    def written():
        return int(Path("/proc/thread-self/io").read_text().split()[3])

    shard, sizes = open_store(store).manifest["shards"][0], []
    with Writer(tmp_path) as writer:
        writer.begin({}, [], [])
        writer.resume({}, None)
        for number in range(100, 400):
            before = written()
            writer.commit(Block(number, checkpoint={"items": number}), shard)
            sizes.append(written() - before)
    assert 0 < sizes[-1] == sizes[1]
    assert len(manifest.read(tmp_path)["shards"]) == 300
    (journal := tmp_path / "journal.jsonl").write_text(
        journal.read_text().replace(": 102}", ": 120}")
    )
    with pytest.raises(ValueError, match=r"journal.jsonl is damaged at line 3"):
        manifest.read(tmp_path)
