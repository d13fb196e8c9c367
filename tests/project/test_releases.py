"""Programs and files from each release keep working. See also project/test_released_routes.py."""

import hashlib

import pytest
import safetensors.torch
import torch
from support import surface
from support.surface import DATA

from vllm_logits import Head, Logits, open_store

every_release = pytest.mark.parametrize("release", surface.RELEASES)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# Other tests open these. A released file is never written again.
FILES = {
    "anserini-v1.jsonl": "acbfdd3141500b58",
    "dynamo-reply-v1.json": "d4c649ce16680d23",
    "records-v2.parquet": "e390757b51735e8a",
    "store-v1-unfinished/manifest.json": "f33d61cf28db1e0b",
    "store-v2-chats/journal.jsonl": "449aeb9a25e34cd4",
    "store-v2-sparse/manifest.json": "d414d768270449da",
    "logits-v2.safetensors": "08d98ac3e39ccadc",
    "reply-v2.safetensors": "175f2f151e537c14",
    "axolotl-v1.parquet": "98a03d0a9029492a",
    "head-v1.safetensors": "b7aa331fcc72e48b",
    "logits-v1.safetensors": "329a2e1740074890",
    "records-v1.parquet": "34a2a28de0049959",
    "reply-v1.safetensors": "adab9e369f9ab114",
    "store-v1/manifest.json": "0379671bb47910b9",
}


def breaks(old, new):
    """Why a call that fits the parameters `old` might not fit `new`."""
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in (each[1] for each in new):
                yield f"no more {kind}"
        elif name not in by_name:
            yield f"{name} is gone"
        elif kind in POSITIONAL and by_name[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in (None, by_name[name][2]):
            yield f"{name} has another default"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR_") and name not in (p[0] for p in old):
            yield f"{name} is new and required"


@every_release
def test_names_and_arguments(release):
    old, new = surface.released(release)["python_api"], surface.python_api()
    assert old.keys() - new.keys() == set()
    assert [(name, why) for name in old if old[name] for why in breaks(old[name], new[name])] == []


@every_release
def test_commands_and_flags(release):
    old, new = surface.released(release)["command_line"], surface.command_line()
    assert old.keys() - new.keys() == set()
    assert [flag for flag in old if old[flag] not in ("required", new[flag])] == []
    commands = {flag.split()[0] for flag in old}
    required = {flag for flag in new if new[flag] == "required" and flag.split()[0] in commands}
    assert [flag for flag in required if old.get(flag) != "required"] == []


@every_release
def test_engine_settings_and_their_defaults(release):
    old, new = surface.released(release)["settings"], surface.settings()
    assert {name: new[name] for name in old} == old


@every_release
def test_extras_and_entry_points(release):
    assert set(surface.released(release)["packaging"]) <= set(surface.packaging())


@every_release
def test_a_seed_gives_the_same_draws(release):
    assert surface.draws() == surface.released(release)["draws"]


def test_the_json_that_commands_print(models):
    new = surface.printed_json(models["llama"])
    for release in surface.RELEASES:
        for command, paths in surface.released(release)["printed_json"].items():
            assert set(paths) - set(new[command]) == set()


@pytest.mark.parametrize("name", FILES)
def test_a_released_file_is_as_it_was(name):
    assert hashlib.sha256((DATA / name).read_bytes()).hexdigest()[:16] == FILES[name]


def test_released_files_open_whole():
    def stored(name):
        return safetensors.torch.load_file(DATA / name)

    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    rows, head = (
        Logits.load(DATA / "logits-v1.safetensors"),
        Head.load(DATA / "head-v1.safetensors"),
    )
    torch.testing.assert_close(rows.arrays(), stored("logits-v1.safetensors"), **exactly)
    weights = {"weight": head.weight, "bias": head.bias}
    torch.testing.assert_close(weights, stored("head-v1.safetensors"), **exactly)
    store = open_store(DATA / "store-v1")
    store.verify()
    shards = [stored(f"store-v1/{entry['file']}") for entry in store.manifest["shards"]]
    records = [record.logits.arrays() | {"token_ids": record.token_ids.int()} for record in store]
    assert records[0].keys() == shards[0].keys()
    for name in shards[0]:
        read, kept = (torch.cat([x[name].flatten() for x in each]) for each in (records, shards))
        torch.testing.assert_close(read, kept, **exactly)
