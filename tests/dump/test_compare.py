import json
import shutil

import pytest
import torch
from support.commands import forked, succeeds
from support.corpora import ENGINE, TEXTS
from support.models import tokenizer
from support.oracle import Oracle
from typer.testing import CliRunner

from vllm_logits.cli import app
from vllm_logits.store import manifest


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)])


@pytest.fixture(scope="module")
def truth(models, oracle):
    """The two models' log-probabilities at every position, and the targets."""
    ids = [tokenizer().encode(text) for text in TEXTS]
    both = (oracle, Oracle(models["tied"]))
    p, q = (torch.cat(list(map(model.logits, ids))).log_softmax(1) for model in both)
    return p, q, torch.tensor([target for own in ids for target in (*own[1:], -100)])


@pytest.mark.parametrize("view", ["--dense", "--top-k=100"])
def test_against_transformers(models, corpus, store, truth, tmp_path, view):
    succeeds(forked("dump", models["tied"], corpus, other := tmp_path / "b", view, *ENGINE))
    report = json.loads(compare(store, other, "--json").stdout)
    p, q, targets = truth
    kl = (p.exp() * (p - q)).sum(1)
    assert report["kl_is_exact"] == (view == "--dense")
    if report["kl_is_exact"]:
        want = {name: getattr(kl, name)().item() for name in ("mean", "median", "max")}
        assert {name: report["kl"][name] for name in want} == pytest.approx(want, rel=1e-3)
        assert [w["kl"] for w in report["worst"]] == pytest.approx(
            kl.topk(10).values.tolist(), rel=1e-3
        )
    else:
        assert kl.mean() / 4 < report["kl"]["mean"] < kl.mean()
    agreed = (p.argmax(1) == q.argmax(1)).sum().item()
    assert report["top1_agreement"] * len(kl) == pytest.approx(agreed)
    first, second = (torch.nn.functional.nll_loss(rows, targets).exp() for rows in (p, q))
    assert report["perplexity"]["ratio"] == pytest.approx(float(second / first), rel=1e-3)

    table = compare(store, other, "--plot", tmp_path / "kl.png").stdout
    assert ("exact" if report["kl_is_exact"] else "a lower bound") in table
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")


def test_a_store_is_no_distance_from_itself(store):
    report = json.loads(compare(store, store, "--json").stdout)
    assert (report["kl"]["max"], report["top1_agreement"]) == (0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["settings"].update(tokenizer="other"), "different tokenizers"),
        (lambda m: m["shards"].pop(), "Dump the same input"),
        (lambda m: m["shards"].reverse(), "Record 0 has other tokens"),
        (lambda m: m["settings"].update(view={}), "no dense, hidden or top-k rows"),
    ],
)
def test_stores_that_cannot_be_compared(store, tmp_path, change, message):
    other = shutil.copytree(store, tmp_path / "b")
    change(changed := manifest.read(other))
    manifest.write(other, changed)
    result = compare(store, other)
    assert result.exit_code == 1
    assert message in result.stderr
