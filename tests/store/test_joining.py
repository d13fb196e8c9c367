"""Several stores as one dataset, and records by their ids."""

import pickle
import shutil

import pytest
from support.commands import forked, succeeds
from support.corpora import ENGINE, FLAGS, RECORDS, write_jsonl
from support.docs import ROOT
from support.oracle import assert_same

from vllm_logits import open_store
from vllm_logits.store import manifest


@pytest.fixture(scope="module")
def other(models, tmp_path_factory):
    """A store like `store`, from a copy of its model. Its last id is one that `store` has too."""
    folder = tmp_path_factory.mktemp("other")
    records = [{"id": 7, "text": "seven"}, {"id": "é 8", "text": "eight"}, RECORDS[5]]
    model = shutil.copytree(models["llama"], folder / "moved")
    succeeds(
        forked(
            "dump", model, write_jsonl(folder / "c.jsonl", records), folder / "s", *FLAGS, *ENGINE
        )
    )
    return folder / "s"


def test_stores_follow_one_another(store, other):
    both = pickle.loads(pickle.dumps(open_store([other, str(store)])))
    both.verify()
    assert [record.id for record in both] == [7, "é 8", "r5", *(f"r{i}" for i in range(48))]
    assert_same(both[-1].logits, open_store(store)[47].logits)
    assert both.head(both.collate([both[0], both[20]])["logits"]).shape[1] == 264
    assert manifest.total(both.manifest, "records") == 51


def test_a_record_by_its_id(store, other):
    both = open_store([store, other])
    assert [both.get(name).id for name in ("r47", 7, "7", "é 8")] == ["r47", 7, 7, "é 8"]
    assert_same(both.get("r20").logits, both[20].logits)
    assert open_store(ROOT / "tests/data/store-v1").get(2).logits.start == 1
    with pytest.raises(KeyError, match="has the id 'r48'"):
        both.get("r48")
    with pytest.raises(ValueError, match="Records 5 and 50 both have the id 'r5'"):
        both.get("r5")


def observed(**changes):
    facts = {"vocab_size": 264, "dtype": "float32", "head_id": "a", "logits": [1.0, 2.0]}
    return facts | {"weights_id": "a", "weights_layout": "a"} | changes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["settings"].update(revision="files-0"), "its model's revision is 'files-0'"),
        (lambda m: m["settings"].update(revision=None), "its model is '.*moved'"),
        (lambda m: m["settings"].update(tokenizer="0"), "its tokenizer is '0'"),
        (lambda m: m["settings"]["view"].update(temperature=2), "its view is"),
        (lambda m: m["settings"]["engine"].update(quantization="fp8"), "its engine is"),
        (lambda m: m["settings"]["engine"].update(dtype="bfloat16"), "its dtype is"),
        (lambda m: m["shards"][0]["dtypes"].update(hidden="float16"), "its list of arrays is"),
        (lambda m: m.update(observed=observed(weights_id="b")), "it is from another model"),
    ],
)
def test_stores_that_differ_are_not_joined(store, other, tmp_path, change, message):
    first, second = (
        shutil.copytree(x, tmp_path / name) for x, name in ((store, "a"), (other, "b"))
    )
    manifest.write(first, manifest.read(first) | {"observed": observed()})
    change(stored := manifest.read(second))
    manifest.write(second, stored)
    with pytest.raises(ValueError, match=f"{second} cannot be joined with {first}: {message}"):
        open_store([first, second])


def test_an_older_store_from_a_server_joins_only_an_engine_with_default_settings(store, tmp_path):
    here, there = (shutil.copytree(store, tmp_path / name) for name in "ab")
    stored = manifest.read(there)
    stored["settings"]["engine"] = {"server": True}
    facts = {name: x for name, x in observed().items() if not name.startswith("weights")}
    manifest.write(there, stored | {"observed": facts})
    assert len(open_store([here, there, there])) == 3 * 48
    (stored := manifest.read(here))["settings"]["engine"]["quantization"] = "fp8"
    manifest.write(here, stored)
    with pytest.raises(ValueError, match=r"its engine is \{\}, not .*fp8"):
        open_store([here, there])


def test_no_stores_and_an_unfinished_one(store):
    with pytest.raises(ValueError, match="list of stores is empty"):
        open_store([])
    with pytest.raises(ValueError, match="store-v2-chats has not finished"):
        open_store([store, ROOT / "tests/data/store-v2-chats"])
