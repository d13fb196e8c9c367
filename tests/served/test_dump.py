"""`dump --server`."""

from support.commands import fails, forked, succeeds
from support.corpora import ENGINE, FLAGS, RECORDS, assert_same_records, write_jsonl


def test_a_server_gives_the_same_store_as_an_engine(server, models, tmp_path):
    corpus = write_jsonl(tmp_path / "c.jsonl", RECORDS)
    succeeds(forked("dump", models["llama"], corpus, tmp_path / "here", *FLAGS, *ENGINE))
    flags = [*FLAGS, "--server", server.url, "--head", tmp_path / "here/head.safetensors"]
    succeeds(forked("dump", models["llama"], corpus, tmp_path / "there", *flags))
    assert_same_records(tmp_path / "here", tmp_path / "there")


def test_another_model_and_a_missing_key_are_named(server, guarded, models, tmp_path):
    command = ["dump", models["wide"], write_jsonl(tmp_path / "c.jsonl", RECORDS), tmp_path / "s"]
    fails(forked(*command, "--server", server.url), f"The server runs {models['llama']}")
    fails(forked(*command, "--server", guarded.url), "401")
    flags = ["--server", guarded.url, "--api-key", guarded.key]
    fails(forked(*command, *flags, "--sample", "2"), "is not allowed on this engine")
    assert "48 records" in succeeds(forked(*command, *flags, "--top-k", "2"))
