import copy
import json
import re
import shutil

import pytest
import safetensors.torch
import torch
from support.commands import fails, forked, installed, succeeds
from support.corpora import ENGINE, RECORDS, TEXTS, write_jsonl
from support.engines import engine
from support.models import SMOLLM, tokenizer
from support.oracle import Oracle
from support.servers import FORK, serve
from typer.testing import CliRunner

from vllm_logits import open_store, write_store
from vllm_logits.cli import app, compare_output, terminal
from vllm_logits.dump.runners import pipeline
from vllm_logits.store import compare as comparing
from vllm_logits.store import manifest

OPTIONS = {"enforce_eager": True, "max_num_batched_tokens": 256}
VIEWS = {"dense": {"dense": True}, "top_k": {"top_k": 100}}


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)])


@pytest.fixture(scope="module")
def truth(models, oracle):
    """The two models' log-probabilities at every position, and the targets."""
    ids = [tokenizer().encode(text) for text in TEXTS]
    both = (oracle, Oracle(models["tied"]))
    p, q = (torch.cat(list(map(model.logits, ids))).log_softmax(1) for model in both)
    return p, q, torch.tensor([target for own in ids for target in (*own[1:], -100)])


@pytest.fixture(scope="module")
def tied_stores(models, tmp_path_factory):
    """A folder with the second model's store for each view, all from one engine."""
    folder = tmp_path_factory.mktemp("tied")
    with engine(models["tied"], **OPTIONS) as llm:
        for name, view in VIEWS.items():
            write_store(llm, RECORDS, folder / name, **view)
    return folder


@pytest.mark.parametrize("view", VIEWS)
def test_against_transformers(store, tied_stores, truth, tmp_path, view):
    report = json.loads(compare(store, other := tied_stores / view, "--json").stdout)
    p, q, targets = truth
    kl = (p.exp() * (p - q)).sum(1)
    assert report["kl_is_exact"] == (view == "dense")
    if report["kl_is_exact"]:
        want = {name: getattr(kl, name)().item() for name in ("mean", "median", "max")}
        assert {name: report["kl"][name] for name in want} == pytest.approx(want, rel=1e-3)
        contexts = [x[max(0, i - 7) : i + 1] for x in map(str.encode, TEXTS) for i in range(len(x))]
        highest = dict(sorted(zip(contexts, kl.tolist(), strict=True), key=lambda pair: pair[1]))
        want = sorted(highest.values(), reverse=True)[:10]
        assert [w["kl"] for w in report["worst"]] == pytest.approx(want, rel=1e-3)
    else:
        assert kl.mean() / 4 < report["kl"]["mean"] < kl.mean()
    if report["kl_is_exact"]:
        lengths = [len(text.encode()) for text in TEXTS]
        sums = torch.stack([own.sum() for own in kl.split(lengths)])
        error = (sums - torch.tensor(lengths) * kl.mean()).std() * len(sums) ** 0.5 / len(kl)
        assert report["standard_errors"]["kl_mean"] == pytest.approx(float(error), rel=1e-2)
    agreed = (p.argmax(1) == q.argmax(1)).sum().item()
    assert report["top1_agreement"] * len(kl) == pytest.approx(agreed)
    first, second = (torch.nn.functional.nll_loss(rows, targets).exp() for rows in (p, q))
    assert report["perplexity"]["ratio"] == pytest.approx(float(second / first), rel=1e-3)

    table = compare(store, other, "--plot", tmp_path / "kl.png").stdout
    assert ("exact" if report["kl_is_exact"] else "a lower bound") in table
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")


def test_a_first_token_that_all_records_share_takes_one_line_of_the_worst(llm, tmp_path):
    first = write_store(llm, [f"A{text}" for text in TEXTS[:12]], tmp_path, dense=True)
    second = copy.copy(first)
    records = list(second)
    for record in records:
        record.logits.dense[0] *= -9
    second.__class__ = type("Changed", (type(first),), {"__iter__": lambda _: iter(records)})
    worst = comparing.compare(first, second).report["worst"]
    assert [place["position"] == 0 for place in worst] == [True] + [False] * 9


@pytest.mark.wide
def test_two_dtypes_of_one_model_and_a_server_that_gives_only_the_top_k(models, tmp_path):
    corpus, model = write_jsonl(tmp_path / "c.jsonl", RECORDS[:3]), models["llama"]
    command = "--corpus", corpus, "--json", "--b", " ".join([*ENGINE, "--dtype", "bfloat16"][2:])
    report = json.loads(
        succeeds(installed("compare", model, model, *command, "--a", " ".join(ENGINE)))
    )
    assert (report["a_precision"], report["b_precision"]) == ("float32", "bfloat16")
    assert 1e-6 < report["kl"]["mean"] < 0.01
    settings = {"logits": {"allowed_views": ["top_k"]}}
    with serve(model, FORK, additional_config=settings) as server:
        bound = json.loads(succeeds(installed("compare", server.url, model, *command)))
    assert not bound["kl_is_exact"]
    assert report["kl"]["mean"] / 2 < bound["kl"]["mean"] <= report["kl"]["mean"]


def test_a_store_is_no_distance_from_itself(store, tmp_path):
    file = tmp_path / "t.jsonl"
    report = json.loads(compare(store, store, "--json", "--per-token", file).stdout)
    assert (report["kl"]["max"], report["top1_agreement"]) == (0, 1)
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert [line["kl"] for line in lines] == [0] * report["positions"]
    assert lines[-1]["logprob_a"] == "nan"  # The last position has no target.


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


@pytest.mark.wide
def test_two_models_in_one_command(models, tmp_path):
    """The second has a head that cannot be rebuilt, and the records have gaps."""
    ids = tokenizer().encode(TEXTS[3])
    labels = [token_id if i % 4 else -100 for i, token_id in enumerate(ids)]
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"id": "=x", "input_ids": ids, "labels": labels}])
    first = changed(models["mimo"], tmp_path / "m", lambda x: x["lm_head.weight"].mul_(0.5))
    (config := first / "config.json").write_text(config.read_text().replace("MiMo", "Qwen2"))
    pair, flags = (str(first), models["mimo"]), ["--per-token", tmp_path / "t.jsonl", "--json"]
    report = json.loads(succeeds(installed("compare", *pair, "--corpus", corpus, *flags, *ENGINE)))
    positions = [i - 1 for i, label in enumerate(labels) if label != -100]
    p, q = (Oracle(model).logits(ids)[positions].log_softmax(1) for model in pair)
    lines = [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()]
    assert [(x["id"], x["position"], x["token_id"]) for x in lines] == [
        ("=x", position, ids[position + 1]) for position in positions
    ]
    assert [x["kl"] for x in lines] == pytest.approx((p.exp() * (p - q)).sum(1).tolist(), rel=1e-3)
    want = [float(row[ids[position + 1]]) for row, position in zip(q, positions, strict=True)]
    assert [x["logprob_b"] for x in lines] == pytest.approx(want, abs=1e-3)
    assert (report["kl_is_exact"], report["a"], report["b"]) == (True, *pair)
    fails(forked("compare", models["llama"], SMOLLM, "--corpus", corpus), "different tokenizers")


def changed(model, folder, change):
    weights = shutil.copytree(model, folder) / "model.safetensors"
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(weights).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, weights)
    return folder


@pytest.fixture(scope="module")
def overflowed(models, tmp_path_factory):
    """For each view, a store in float32 (a), and one in float16 (b) where one record overflowed."""

    def overflow(tensors):
        tensors["model.embed_tokens.weight"][tokenizer().encode("!")] = 1e6

    folder, views = tmp_path_factory.mktemp("overflow"), VIEWS | {"top_k": {"top_k": 2}}
    corpus = write_jsonl(folder / "c.jsonl", [{"text": "all is well"}, {"text": "!broken"}])
    model = str(changed(models["llama"], folder / "m", overflow))
    with engine(model, **OPTIONS) as llm:
        for name, view in views.items():
            write_store(llm, corpus, folder / name / "a", **view)
    with engine(model, dtype="float16", **OPTIONS) as llm:
        for name, view in views.items():
            with pytest.raises(ValueError, match="line 2: its rows hold NaN or infinity"):
                write_store(llm, corpus, folder / name / "b", **view)
            with pytest.MonkeyPatch.context() as patch:  # Earlier releases stored such rows.
                patch.setattr(pipeline, "is_finite", lambda _: True)
                write_store(llm, corpus, folder / name / "b", **view)
    return folder


@pytest.mark.parametrize("view", VIEWS)
def test_rows_that_overflowed_are_never_a_small_number(overflowed, tmp_path, view):
    a, b = overflowed / view / "a", overflowed / view / "b"
    for pair, side in (((a, b), "b"), ((b, a), "a")):
        report = json.loads(compare(*pair, "--json").stdout)
        assert (report["nan_rows"][side], report["kl"]["mean"]) == (7, "inf")
        assert report["top1_agreement"] <= 11 / 18
    shown = compare(a, b, "--plot", tmp_path / "kl.svg")
    assert shown.stdout.startswith("7 of 18 rows of B are NaN")
    assert shown.exit_code == 0
    assert re.search(r"\nA: .*, float32\nB: .*, float16\n", shown.stdout)


@pytest.mark.parametrize(
    ("other", "flags", "cause"),
    [
        ("llama", [], "A and B are the same model"),
        ("tied", ["--dtype", "float32", "--dtype=bfloat16"], "--dtype is given twice"),
        ("llama", ["--a", "--dtype float16", "--b=--dtype 'float16'"], "with the same flags"),
        ("llama", ["--a", "float16"], "--a takes flags in one quoted text"),
        ("llama", ["--b", "--dtype 'float16"], "--b cannot be split into flags"),
        ("llama", ["--b", "--server http://localhost"], "Give its URL as A or B"),
    ],
)
def test_sides_that_cannot_differ_as_meant_are_refused(models, corpus, other, flags, cause):
    done = compare(models["llama"], models[other], "--corpus", corpus, *flags)
    assert (done.exit_code, cause in done.stderr) == (1, True)


def test_secrets_are_hidden_from_the_report():
    flags = ["--api-key=a$b c", "--hf-token", "d e", "--x", "http://f@host/", "--api-key", "g"]
    assert terminal.flags_without_secrets(flags) == [
        *("--api-key=***", "--hf-token", "***", "--x", "http://***@host/", "--api-key", "***")
    ]
    assert "SECRET" not in compare("http://SECRET@localhost", "http://a:SECRET@localhost").stderr


def test_heads_that_are_padded_differently(models, store, tmp_path):
    def pad(tensors):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, 1))

    model = changed(models["llama"], tmp_path / "m", pad)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"vocab_size": 265}))
    corpus = write_jsonl(tmp_path / "c.jsonl", RECORDS)
    succeeds(forked("dump", model, corpus, tmp_path / "b", "--dense", *ENGINE))
    assert json.loads(compare(store, tmp_path / "b", "--json").stdout)["kl"]["max"] < 1e-5


def test_the_plot_names_both_and_fits_its_data(store):
    result = comparing.compare(open_store(store), open_store(store))
    result.kl = torch.linspace(0.01, 0.2, len(result.kl)).numpy()
    result.report |= {"a": "first $^$", "b": "second"}
    (figure := compare_output.figure_of(result)).draw_without_rendering()
    [axes], title = figure.axes, figure.get_suptitle()
    assert ("B is from A" in title, axes.get_title("left")) == (True, "A: first $^$\nB: second")
    assert 0.005 < axes.get_xlim()[0] < 0.01 < 0.2 < axes.get_xlim()[1] < 0.4
