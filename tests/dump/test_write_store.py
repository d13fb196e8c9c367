"""`write_store`, on an engine and through a server, beside the command."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.chats import HELLO
from support.commands import fails, forked, succeeds
from support.corpora import ENGINE, FLAGS, RECORDS, TEXTS, VIEW, assert_same_records, write_jsonl
from support.docs import code_blocks
from support.engines import engine
from support.models import tokenizer

from vllm_logits import Client, open_store, score, write_store
from vllm_logits.dump.runners import scorer
from vllm_logits.dump.writer import Writer
from vllm_logits.store import manifest

OPTIONS = VIEW | {"shard_mib": 0.12}
# These leave little to compare: a last row has no target, and an answer is sampled.
SCANT = {
    "sparse": {"sparse": 8},
    "last": {"top_k": 2, "start": -1},
    "answers": {"generate": 300, "sampling": {"ignore_eos": True}},
}


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


def stop_at_commit(monkeypatch, nth):
    commit, count = manifest.commit, iter(range(1, 100))

    def interrupted(*arguments):
        if next(count) == nth:
            raise KeyboardInterrupt
        commit(*arguments)

    monkeypatch.setattr(manifest, "commit", interrupted)


@pytest.mark.parametrize(
    ("model", "kind"), [("llm", "path"), ("llm", "dataset"), ("client", "records")]
)
def test_it_writes_the_store_that_the_command_does(
    llm, client, corpus, store, tmp_path, model, kind, capsys
):
    import datasets

    data = {"path": corpus, "records": RECORDS, "dataset": datasets.Dataset.from_list(RECORDS)}
    options = OPTIONS | ({"head": open_store(store).head} if model == "client" else {})
    written = write_store({"llm": llm, "client": client}[model], data[kind], tmp_path, **options)
    assert "48 records" in capsys.readouterr().err
    assert written.manifest == open_store(tmp_path).manifest
    assert_same_records(tmp_path, store)
    assert written.head.id == open_store(store).head.id


@pytest.mark.parametrize("model", ["llm", "client"])
def test_texts_chats_answers_and_spans(llm, client, oracle, tmp_path, model):
    model = {"llm": llm, "client": client}[model]
    view = {"top_k": 2, "spans": [[1, 3], [5, 9]]}
    for record in write_store(model, TEXTS[:3], tmp_path / "spans", **view):
        oracle.check_prompt(record.logits, tokenizer().encode(TEXTS[record.id]), view)

    chats = [{"messages": HELLO}]
    [record] = write_store(model, chats, tmp_path / "chats", assistant_only=True, dtype="float16")
    assert tokenizer().decode(record.logits.target_ids) == "Hello"

    options = {"generate": 4, "sampling": {"temperature": 0, "ignore_eos": True}, "dense": True}
    [record] = write_store(model, [{"prompt": "Hi"}], tmp_path / "answers", **options)
    ids = record.token_ids.tolist()
    assert ids[2:] == oracle.logits(ids)[1:-1].argmax(1).tolist()
    oracle.check_prompt(record.logits, ids, {"dense": True, "spans": [[1, 5]]})


def test_the_example_of_the_docs(llm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vllm.LLM", lambda name: llm)
    exec("".join(code_blocks("docs/dump.md", "python")), {})
    assert capsys.readouterr().out.endswith("b torch.Size([6, 64])\n")


def test_it_resumes_and_leaves_the_engine_usable(llm, oracle, store, tmp_path, monkeypatch):
    stop_at_commit(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        write_store(llm, RECORDS, tmp_path, **OPTIONS)
    assert not llm.llm_engine.has_unfinished_requests()
    oracle.check_prompt(*score(llm, [1, 2, 3]), [1, 2, 3], {})
    begun = open_store(tmp_path, partial=True).manifest["shards"]
    with pytest.raises(ValueError, match="The input has changed"):
        write_store(llm, RECORDS[::-1], tmp_path, **OPTIONS)
    assert write_store(llm, RECORDS, tmp_path, **OPTIONS).manifest["shards"][:2] == begun
    assert_same_records(tmp_path, store)


def test_a_kept_traceback_keeps_no_answer_in_the_engine(llm, tmp_path, monkeypatch):
    """A notebook keeps the last traceback, as `caught` does here."""
    record = scorer.Record

    def interrupted(record_id, *others):
        if record_id == RECORDS[0]["id"]:
            raise KeyboardInterrupt
        return record(record_id, *others)

    monkeypatch.setattr(scorer, "Record", interrupted)
    records = [RECORDS[0] | {"text": "a" * (llm.model_config.max_model_len - 2)}, *RECORDS[1:4]]
    with pytest.raises(KeyboardInterrupt) as caught:
        write_store(llm, records, tmp_path, generate=20, sampling={"ignore_eos": True})
    assert caught.traceback
    assert not llm.llm_engine.has_unfinished_requests()


def test_a_folder_that_could_not_be_locked_can_be_tried_again(tmp_path):
    (tmp_path / ".lock").mkdir()
    with pytest.raises(IsADirectoryError) as caught:
        Writer(tmp_path)
    (tmp_path / ".lock").rmdir()
    with Writer(tmp_path):
        assert caught.traceback


def test_weights_that_were_changed_in_memory_are_never_mixed_with_others(
    models, corpus, store, tmp_path, monkeypatch
):
    """The files stay the same, so only a check of the running engine can tell."""

    def unfinished(folder):
        stored = manifest.read(folder) | {"complete": False, "read": {"items": 0}}
        stored["shards"] = stored["shards"][:1]
        stored["read"]["items"] = stored["shards"][0]["records"]
        manifest.write(folder, stored)
        return folder

    by_command = unfinished(shutil.copytree(store, tmp_path / "by_command"))
    with engine(models["llama"]) as llm:
        for name, options in SCANT.items():
            write_store(llm, TEXTS[:2], folder := tmp_path / name, **options)
            # The command's own engine leaves no observations in the manifest.
            manifest.write(folder, manifest.read(folder) | {"observed": None})
            write_store(llm, TEXTS[:2], folder, **options)
        write_store(llm, corpus, tmp_path / "before", **OPTIONS)
        write_store(llm, corpus, shutil.copytree(by_command, tmp_path / "resumed"), **OPTIONS)
        llm.collective_rpc("scale_layer", args=(2, False))
        write_store(llm, corpus, tmp_path / "after", **OPTIONS)
        for folder, cause in (
            (unfinished(tmp_path / "before"), "weights_id"),
            (by_command, "logits"),
        ):
            with pytest.raises(ValueError, match=f"was begun with: its {cause}"):
                write_store(llm, corpus, folder, **OPTIONS)
        for name, options in SCANT.items():
            with pytest.raises(ValueError, match="was begun with: its logits"):
                write_store(llm, TEXTS[:2], tmp_path / name, **options)
    assert_same_records(tmp_path / "resumed", store)
    command = "dump", models["llama"], corpus
    fails(forked(*command, unfinished(tmp_path / "after"), *FLAGS, *ENGINE), "its weights_id")
    assert "48 records" in succeeds(forked(*command, tmp_path / "before", *FLAGS, *ENGINE))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 2}, "Did you mean top_k"),
        ({"server": "http://localhost"}, "options.server is not an option"),
        ({"next_ids": [1]}, "next_ids is not an option"),
        ({"gather": [[1], [2]]}, "gather must be one list"),
        ({"truncate": "no"}, "truncate must be true or false"),
        ({"generate": 0}, "generate must be an integer of 1 or more"),
        ({"generate": 2, "spans": [[0, 1]]}, "cannot go with --spans"),
        ({"on_error": "ignore"}, "on_error must be one of stop, skip"),
        ({"column": [1]}, "column must be a text"),
        ({"shard_mib": 0}, "shard_mib must be a number above 0"),
        ({"template_kwargs": {"a": torch.ones(1)}}, "template_kwargs is not JSON"),
        ({"dtype": "float16", "store_dtype": "float32"}, "Give only one"),
        ({"tokenizer": "name"}, "only for a Client"),
        ({"encoding": "cp1252"}, "only for files"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(llm, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        write_store(llm, TEXTS, tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def test_a_bad_record_names_its_index_and_the_keyword_that_skips_it(llm, tmp_path):
    records = [{"text": "a"}, {"text": "b" * 300}]
    with pytest.raises(ValueError, match=r'(?s)record 1: it has 300 tokens.*on_error="skip"'):
        write_store(llm, records, tmp_path)
    assert len(write_store(llm, records, tmp_path, on_error="skip")) == 1
    with pytest.raises(ValueError, match=r"a vllm\.LLM or a vllm_logits\.Client"):
        write_store("a model's name", records, tmp_path)


def test_a_tokenizer_that_only_the_server_has_can_be_named(client, models, tmp_path, monkeypatch):
    from vllm_logits.client.backend import ServerBackend

    elsewhere = {"models": [{"id": "served", "root": str(tmp_path / "on/another/host")}]}
    describe = ServerBackend.describe
    monkeypatch.setattr(ServerBackend, "describe", lambda self: describe(self) | elsewhere)
    with pytest.raises(ValueError, match="Give its name or its folder as tokenizer"):
        write_store(client, TEXTS[:2], tmp_path / "s")
    [record] = write_store(client, TEXTS[:1], tmp_path / "s", tokenizer=models["llama"])
    assert record.token_ids.tolist() == tokenizer().encode(TEXTS[0])


def test_threads_may_write_stores_but_not_the_same_one(client, tmp_path):
    corpus = write_jsonl(tmp_path / "c.jsonl", RECORDS[:3])
    with ThreadPoolExecutor(1) as pool:
        with Writer(tmp_path / "s"), pytest.raises(ValueError, match="Another dump is writing"):
            pool.submit(write_store, client, corpus, tmp_path / "s").result()
        assert len(pool.submit(write_store, client, corpus, tmp_path / "s").result()) == 3
