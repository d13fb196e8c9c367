"""Counts warnings, by kind."""

from typing import Any

from vllm_logits.dump.readers.items import Item
from vllm_logits.tokens import Warnings

# For each kind, the `count` of records, and where the `first` is.
Tally = dict[str, dict[str, Any]]


def add(tally: Tally, item: Item, warnings: Warnings) -> None:
    for kind, detail in warnings.items():
        first = f"{item.place}: {detail}" if detail else item.place
        tally.setdefault(kind, {"count": 0, "first": first})["count"] += 1


def joined(earlier: Tally, later: Tally) -> Tally:
    both = earlier | {kind: each for kind, each in later.items() if kind not in earlier}
    for kind in earlier.keys() & later.keys():
        both[kind] = earlier[kind] | {"count": earlier[kind]["count"] + later[kind]["count"]}
    return both
