"""Carries on a dump that was begun in format version 1."""

import contextlib
from collections.abc import Iterator

import torch

from vllm_logits.dump.blocks import Cutter, Encode
from vllm_logits.dump.examples import Example
from vllm_logits.dump.items import BadRecord
from vllm_logits.store import Record, Store, StoreError


def pass_stored(store: Store, cutter: Cutter, encode: Encode) -> Example | None:
    """Checks that the input still gives the stored records their tokens and rows.

    Returns the first record's example.
    """
    records: Iterator[Record] = iter(store)
    expected, first, unmatched = next(records, None), None, 0
    for number, item in enumerate(cutter.take(store.manifest["read"]["items"])):
        with contextlib.suppress(BadRecord):
            if expected is not None and _is_same(example := encode(item, number, {}), expected):
                expected, first = next(records, None), first or example
                continue
        if (unmatched := unmatched + 1) > store.manifest["rejected"]:
            break
    if expected is not None:
        raise StoreError(
            f"{store.path} was begun by an earlier release, and its record {expected.id!r} would "
            "now have other tokens or rows: the input has changed, or this release reads it "
            "differently. Dump into a new folder. open_store(path, partial=True) reads this one."
        )
    return first


def _is_same(example: Example, record: Record) -> bool:
    return (
        example.id == record.id
        and torch.equal(torch.from_numpy(example.token_ids).long(), record.token_ids)
        and torch.equal(torch.from_numpy(example.positions).long(), record.logits.positions)
    )
