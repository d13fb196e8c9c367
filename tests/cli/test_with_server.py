"""`dump --server` and `doctor --server`."""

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


def test_the_doctor_checks_a_server(server, stock, models):
    report = succeeds(forked("doctor", models["llama"], "--server", server.url))
    assert report.count("ok      parity") == 2
    for arguments, trouble in (
        ([models["tied"], "--server", server.url], "TROUBLE parity"),
        (["--server", stock.url], "Install vllm-logits where the server runs"),
    ):
        done = forked("doctor", *arguments)
        assert done.returncode == 1
        assert trouble in done.stdout
