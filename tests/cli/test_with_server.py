"""The commands that take a server: `dump`, `score`, `compare` and `doctor`."""

import json
import shutil

import pytest
import torch
from support.commands import fails, forked, succeeds
from support.corpora import ENGINE, FLAGS, RECORDS, assert_same_records, write_jsonl
from support.models import tokenizer
from support.oracle import Oracle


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


def test_score_on_a_server(server, guarded, models, oracle):
    text, flags = "é, and more. " * 25, ["--server", server.url, "--json"]
    fails(forked("score", models["llama"], text, *flags), "can score 255 at a time")
    scored = json.loads(succeeds(forked("score", models["llama"], text, *flags, "--window=64")))
    ids = tokenizer().encode(text)
    want = oracle.windowed(ids, 64, 32)[range(len(ids) - 1), ids[1:]].tolist()
    assert [token["logit"] for token in scored["tokens"][1:]] == pytest.approx(want, abs=1e-3)
    fails(forked("score", models["llama"], "a", *flags, "--dtype=float16"), "none of the engine's")
    command = "score", models["wide"], "Hi", "--server", guarded.url
    fails(forked(*command), "401")
    assert "2 tokens, perplexity" in succeeds(forked(*command, "--api-key", guarded.key))


def test_compare_two_servers_of_which_one_offers_its_head(server, teacher, models, tmp_path):
    corpus = write_jsonl(tmp_path / "c.jsonl", RECORDS[:2])
    flags = ["--corpus", corpus, "--json", "--b", f"--api-key={teacher.key}"]
    flags += ["--a", f"--tokenizer {shutil.copytree(models['llama'], tmp_path / 'copy')}"]
    done = forked("compare", server.url, teacher.url, *flags)
    report, texts = json.loads(succeeds(done)), [tokenizer().encode(x["text"]) for x in RECORDS[:2]]
    p, q = (
        torch.cat(list(map(Oracle(models[name]).logits, texts))).log_softmax(1)
        for name in ("llama", "gemma2")
    )
    assert report["kl"]["mean"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-3)
    assert (report["kl_is_exact"], report["b_flags"]) == (True, ["--api-key=***"])
    assert report["a"] == f"{server.url} ({models['llama']})"
    assert done.stderr.count("Keeping every logit") == 1
    fails(forked("compare", server.url, teacher.url, "--corpus", corpus), "401")
    flags[-3] += f" --tokenizer {tmp_path / 'absent'}"
    fails(forked("compare", server.url, teacher.url, *flags), "as in --b '--tokenizer NAME'")
    flags[-3] = f"--api-key={teacher.key}"
    flags[-1] = f"--tokenizer {tmp_path / 'absent'}"
    fails(forked("compare", server.url, teacher.url, *flags), "as in --a '--tokenizer NAME'")
    flags[-1] = "--api-key -begins-with-a-dash"
    done = forked("compare", server.url, teacher.url, *flags)
    assert (done.returncode, "--api-key needs a value" in done.stderr) == (2, True)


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
