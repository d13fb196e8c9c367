"""Checks that several stores hold the same kind of rows, so that they can be one dataset."""

from pathlib import Path
from typing import Any

from vllm_logits.scoring import identity
from vllm_logits.store.manifest import Manifest
from vllm_logits.store.record import StoreError
from vllm_logits.store.shard import Shard, value_dtypes


def joined(folders: list[Path], manifests: list[Manifest]) -> Manifest:
    """Returns the first store's manifest, but with the inputs, shards and rejects of them all."""
    if len(manifests) == 1:
        return manifests[0]
    known: dict[str, tuple[Path, Any]] = {}
    observed: tuple[Path, identity.Observed] | None = None
    for folder, own in zip(folders, manifests, strict=True):
        for name, value in _facts(folder, own, manifests).items():
            first, before = known.setdefault(name, (folder, value))
            if value != before:
                raise _refusal(first, folder, f"its {name} is {value!r}, not {before!r}")
        if own.get("observed"):
            observed = observed or (folder, own["observed"])
            if how := identity.difference(observed[1], own["observed"]):
                raise _refusal(observed[0], folder, f"it is from another model ({how})")
    lists = {x: [each for own in manifests for each in own[x]] for x in ("inputs", "shards")}
    totals = {"rejected": sum(own["rejected"] for own in manifests)}
    return manifests[0] | lists | totals | {"complete": all(own["complete"] for own in manifests)}


def _facts(folder: Path, own: Manifest, manifests: list[Manifest]) -> dict[str, Any]:
    """Returns what must be equal, under the names that a message gives. Unknowns are left out."""
    settings = own["settings"]
    # The revision identifies the weights, wherever their folder was. Without it, the name must do.
    has_revisions = all(each["settings"]["revision"] for each in manifests)
    model = "model's revision" if has_revisions else "model"
    facts = {model: settings["revision" if has_revisions else "model"]}
    facts |= {name: settings.get(name) for name in ("tokenizer", "vocab_size", "view", "sparse")}
    # A server does not tell its settings, so it counts as having the defaults.
    engine = settings["engine"] | {"server": None, "dtype": None}
    facts["engine"] = {name: x for name, x in engine.items() if x not in (None, "auto")}
    if dtype := settings["engine"].get("dtype") or (own.get("observed") or {}).get("dtype"):
        facts["dtype"] = dtype
    for entry in own["shards"][:1]:
        metadata = Shard(folder, entry).metadata
        facts |= {name: metadata.get(name) for name in ("head_id", "norm_id")}
        facts["list of arrays"] = value_dtypes(entry)
    return facts


def _refusal(first: Path, other: Path, difference: str) -> StoreError:
    return StoreError(
        f"{other} cannot be joined with {first}: {difference}. Join only stores of one model, "
        "tokenizer and view."
    )
