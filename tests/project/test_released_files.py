"""Whatever users stored with any release still opens, whole.

tests/data has a small file of each format version, which the release itself wrote. Today's code
must read each one, or write it again if only other tools read it. The expected values come from
safetensors, pyarrow and json, by following the docs, so they share no code with vllm_logits.

When a format gets a new version, add a file and a line in `FILES`. Never rewrite an existing file.
"""

import base64
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
import tokenizers
import torch
from support.docs import ROOT
from support.replies import decode_binary
from support.stored import read_safetensors, read_shard
from typer.testing import CliRunner

from vllm_logits import Head, Logits, from_openai, open_store
from vllm_logits.cli import app, report

DATA = ROOT / "tests/data"
# docs/api.md lists these arrays of a `Logits`. It also has `positions`, which is never None.
ARRAYS = (
    *("dense", "top_ids", "top_logits", "gathered", "sample_ids", "pooled", "hidden"),
    *("residuals", "target_ids", "target_logits", "target_ranks", "logsumexp", "entropy"),
    "tail_logprobs",
)
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_manifest(folder):
    """Returns a store's manifest with its journal applied, as docs/store.md specifies."""
    manifest, journal = json.loads((folder / "manifest.json").read_text()), folder / "journal.jsonl"
    del manifest["sha256"]
    for commit in read_json_lines(journal) if journal.exists() else ():
        manifest |= commit["set"] | {"shards": [*manifest["shards"], commit["shard"]]}
    return manifest


def run(*arguments):
    result = CliRunner().invoke(app, [str(each) for each in arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_rows(rows, arrays, metadata):
    """Fails unless the `Logits` has exactly these arrays, bit for bit, and this metadata."""
    arrays, start = dict(arrays), int(metadata["start"])
    consecutive = torch.arange(start, start + len(arrays.get("target_ids", ())))
    assert_identical(rows.positions, arrays.pop("positions", consecutive).long())
    loaded = {name: array for name in ARRAYS if (array := getattr(rows, name)) is not None}
    assert_identical(loaded, arrays)
    assert (rows.start, rows.vocab_size) == (start, int(metadata["vocab_size"]))
    assert rows.temperature == float(metadata["temperature"])
    assert (rows.head_id, rows.norm_id) == (metadata.get("head_id"), metadata.get("norm_id"))
    for name in ("layers", "lens"):
        assert str(getattr(rows, name)) == str(metadata.get(name))


def assert_same_json(now, stored, may_add_keys=False):
    """Computed floats may differ in their last bits between machines. All else must be equal."""
    assert type(now) is type(stored)
    if isinstance(stored, dict):
        assert now.keys() >= stored.keys() if may_add_keys else now.keys() == stored.keys()
        for key in stored:
            assert_same_json(now[key], stored[key], may_add_keys)
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_same_json(*pair, may_add_keys)
    elif isinstance(stored, float):
        assert now == pytest.approx(stored, rel=1e-5, abs=1e-5, nan_ok=True)
    else:
        assert now == stored


def assert_head(head, path):
    tensors, metadata = read_safetensors(path)
    assert (head.norm is not None) == ("norm" in metadata)
    if head.norm is not None:
        weight, bias = tensors.pop("norm_weight"), tensors.pop("norm_bias")
        states, norm = torch.randn(3, len(weight)), json.loads(metadata["norm"])
        centered = states - states.mean(1, keepdim=True) * norm["is_centered"]
        want = torch.nn.functional.rms_norm(centered, weight.shape, weight, norm["eps"]) + bias
        torch.testing.assert_close(head.norm(states), want)
        assert (head.norm.id, head.norm.num_blocks) == (metadata["norm_id"], norm["num_blocks"])
    assert_identical({"weight": head.weight, "bias": head.bias}, {"bias": None} | tensors)
    assert head.id == metadata["head_id"]
    hidden = torch.eye(tensors["weight"].shape[1])
    logits = tensors["weight"].T + tensors.get("bias", 0)
    if soft_cap := json.loads(metadata["soft_cap"]):
        logits = soft_cap * (logits / soft_cap).tanh()
    torch.testing.assert_close(head(hidden), logits * float(metadata["scale"]))


def check_logits(path):
    assert_rows(Logits.load(path), *read_safetensors(path))


def check_head(path):
    assert_head(Head.load(path), path)


def check_binary_reply(path):
    tensors, metadata = read_safetensors(path)
    reply, stored = decode_binary(path.read_bytes()), json.loads(metadata["response"])
    arrays = {name.removeprefix("choices.0.logits."): tensor for name, tensor in tensors.items()}
    assert_rows(reply["choices"][0].pop("logits"), arrays, stored["choices"][0].pop("logits"))
    assert reply == stored


def check_dynamo_reply(path):
    def decode(array):
        content = bytearray(base64.b64decode(array["data"]))
        return torch.frombuffer(content, dtype=getattr(torch, array["dtype"])).view(array["shape"])

    stored = json.loads(path.read_text())["nvext"]["engine_data"]["logits"]
    [choice] = stored["choices"]
    for part, fields in (("prompt", stored["prompt_logits"]), ("output", choice["logits"])):
        arrays = {name: decode(each) for name, each in fields.items() if isinstance(each, dict)}
        assert_rows(from_openai(json.loads(path.read_text()), part), arrays, fields)


def check_store(folder):
    manifest = read_manifest(folder)
    store, shards = open_store(folder, partial=not manifest["complete"]), manifest["shards"]
    store.verify()
    assert {key: store.manifest[key] for key in manifest} == manifest
    stored = [record for shard in shards for record in read_shard(folder / shard["file"])]
    for record, (record_id, arrays, metadata) in zip(store, stored, strict=True):
        assert (record.id, record.fields) == (record_id, metadata["fields"])
        assert_identical(record.token_ids, arrays.pop("token_ids").long())
        mask = arrays.pop("loss_mask", None)
        assert_identical(record.loss_mask, None if mask is None else mask.bool())
        if "sparse_ids" in arrays:
            used = arrays["sparse_ids"] != -1
            assert record.sparse.ids.tolist() == arrays["sparse_ids"][used].tolist()
            assert record.sparse.weights.tolist() == arrays["sparse_weights"][used].tolist()
        else:
            assert_rows(record.logits, arrays, metadata)
    compared = {"manifest.json", "journal.jsonl", *(shard["file"] for shard in shards)}
    for path in folder.iterdir():
        if path.name not in compared:
            check_other_store_file(store, path)


def check_other_store_file(store, path):
    if path.name == "head.safetensors":
        assert_head(store.head, path)
    elif path.name == "background.safetensors":
        assert_identical({"pooled": store.background}, read_safetensors(path)[0])
    elif path.name == "rejects.jsonl":
        # `open_store` gives only their number. The tests of `dump` check the lines that it writes.
        assert store.manifest["rejected"] == len(read_json_lines(path))
    elif path.name == "tokenizer.json":
        # Only `compare` reads it, to show tokens as text.
        table = run("compare", path.parent, path.parent)
        [worst, *_] = json.loads(run("compare", path.parent, path.parent, "--json"))["worst"]
        assert (
            f'"{tokenizers.Tokenizer.from_file(str(path)).decode(worst["context_ids"])}"' in table
        )
    else:
        pytest.fail(f"Nothing checks {path}.")


def export(store, layout, name):
    """Exports a store of tests/data to the working directory, and returns the new file's path."""
    folder = shutil.copytree(DATA / store, Path("store"))
    if not (manifest := read_manifest(folder))["complete"]:  # `export` refuses an unfinished store.
        manifest["complete"] = True
        canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
        manifest["sha256"] = hashlib.sha256(canonical.encode()).hexdigest()
        (folder / "manifest.json").write_text(json.dumps(manifest))
    run("export", folder, name, "--layout", layout)
    return Path(name)


def check_parquet(store, layout, path):
    now, stored = map(pyarrow.parquet.read_table, (export(store, layout, path.name), path))
    assert now.schema.equals(stored.schema)
    added = {b"temperature": b"1.0"} if layout == "axolotl" else {}  # The first files lacked it.
    assert now.schema.metadata == added | stored.schema.metadata
    assert_same_json(now.to_pylist(), stored.to_pylist())


def check_anserini(layout, path):
    assert export("store-v2-sparse", layout, path.name).read_text() == path.read_text()


def check_speculators(folder):
    now = export("store-v3-layers", "speculators", folder.name)
    assert (now / "export.json").read_text() == (folder / "export.json").read_text()
    tables = (datasets.load_from_disk(each).to_dict() for each in (now, folder))
    assert next(tables) == next(tables)
    for file in (folder / "hidden_states").iterdir():
        (tensors, metadata), stored = (
            read_safetensors(now / "hidden_states" / file.name),
            read_safetensors(file),
        )
        assert_identical(tensors, stored[0])
        assert metadata == stored[1]


def compare(*flags):
    """The output names the stores as they were given, so they get the paths that they had then."""
    names = "store-v1", "store-v1-dense"
    for name in names:
        Path(name).symlink_to(DATA / name)
    return run("compare", *names, *flags)


def check_compare_json(path):
    assert_same_json(json.loads(compare("--json")), json.loads(path.read_text()), may_add_keys=True)


def check_per_token_json(path):
    compare("--per-token", path.name)
    assert_same_json(read_json_lines(Path(path.name)), read_json_lines(path), may_add_keys=True)


def check_score_json(path):
    """The stored output describes the first record of store-v1, so this needs no engine.

    The command adds `format_version` and `model`, which test_releases.py checks on an engine.
    """
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(DATA / "store-v1/tokenizer.json"))
    record, stored = open_store(DATA / "store-v1")[0], json.loads(path.read_text())
    del stored["format_version"], stored["model"]
    now = report.describe(record.logits, record.token_ids.tolist(), tokenizer)
    assert_same_json(json.loads(json.dumps(now)), stored, may_add_keys=True)


# Each file or store has its check, and the start of its SHA-256. A file that today's code had
# rewritten would pass its check and prove nothing, so the checksum must never change.
FILES = {
    # These were written by release c0b13fd.
    "logits-v1.safetensors": (check_logits, "329a2e1740074890"),
    "head-v1.safetensors": (check_head, "b7aa331fcc72e48b"),
    "reply-v1.safetensors": (check_binary_reply, "adab9e369f9ab114"),
    "store-v1": (check_store, "0feec8ab4c11f42f"),
    "store-v1-dense": (check_store, "37c6973f98f93fd3"),
    "store-v1-unfinished": (check_store, "8df7f74a47c347fd"),
    "records-v1.parquet": (partial(check_parquet, "store-v1", "records"), "34a2a28de0049959"),
    "axolotl-v1.parquet": (partial(check_parquet, "store-v1", "axolotl"), "98a03d0a9029492a"),
    "json-output/score-v1.json": (check_score_json, "6ffd906c2fff65fe"),
    "json-output/compare-v1-c0b13fd.json": (check_compare_json, "831bb4c18129637a"),
    # These were written by release 140d85c.
    "logits-v2.safetensors": (check_logits, "08d98ac3e39ccadc"),
    "reply-v2.safetensors": (check_binary_reply, "175f2f151e537c14"),
    "dynamo-reply-v1.json": (check_dynamo_reply, "d4c649ce16680d23"),
    "store-v2-chats": (check_store, "bc5dd96dc7ca48bf"),
    "store-v2-sparse": (check_store, "ce2ee1195a5d5fe4"),
    "records-v2.parquet": (partial(check_parquet, "store-v2-chats", "records"), "e390757b51735e8a"),
    "sparse-v2.parquet": (partial(check_parquet, "store-v2-sparse", "records"), "42f336ae859f3951"),
    "anserini-v1.jsonl": (partial(check_anserini, "anserini"), "acbfdd3141500b58"),
    "json-output/compare-v1-140d85c.json": (check_compare_json, "be3771a6770d7646"),
    "json-output/per-token-v1.jsonl": (check_per_token_json, "79b7e0c95607d929"),
    # These were written when layers were added. The store has a head of version 2.
    "logits-v3.safetensors": (check_logits, "c47dbf45cf3b9523"),
    "reply-v3.safetensors": (check_binary_reply, "dfb1afe33f96d4e2"),
    "store-v3-layers": (check_store, "e2064b97a49445d1"),
    "records-v3.parquet": (
        partial(check_parquet, "store-v3-layers", "records"),
        "106cc7c8f8efa66d",
    ),
    "speculators-v1": (check_speculators, "0b2619db3a8503aa"),
    # These were written when compression was added.
    "logits-v4.safetensors": (check_logits, "90653cda97bc5667"),
    "store-v4": (check_store, "0328767027cd23ba"),
    "records-v4.parquet": (partial(check_parquet, "store-v4", "records"), "1c2c1bbfcd20bff5"),
    "anserini-queries-v1.tsv": (partial(check_anserini, "anserini-queries"), "6e946f0ad64655d7"),
}
# These are inputs of other tests, and are in no format of ours.
NOT_USER_FILES = ("questions.tsv", "releases")


def files_under(path):
    return sorted(each for each in (path, *path.rglob("*")) if each.is_file())


def checksum(path):
    content = b"".join(file.read_bytes() for file in files_under(path))
    return hashlib.sha256(content).hexdigest()[:16]


@pytest.mark.parametrize("name", FILES)
def test_a_released_file_is_read_or_reproduced_whole(name, tmp_path, monkeypatch):
    check, released_checksum = FILES[name]
    assert checksum(DATA / name) == released_checksum, "Restore the file as it was released."
    monkeypatch.chdir(tmp_path)
    check(DATA / name)


def test_every_stored_file_has_a_check():
    covered = {file for name in (*FILES, *NOT_USER_FILES) for file in files_under(DATA / name)}
    assert set(files_under(DATA)) - covered == set()
