"""Reads a record that is already tokenized: its ids, and the masks and labels beside them."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_logits.dump.readers.items import BadRecord, ignore_hint, parse_field
from vllm_logits.logits import NO_TARGET
from vllm_logits.tokens import Tokens, Warnings
from vllm_logits.tokens.messages import is_filled

TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
FIELDS = ("attention_mask", "labels", *TARGET_MASKS, "position_ids", "seq_lengths")


def read(prompt: Any, completion: Any, fields: dict[str, Any]) -> Tokens:
    """Returns the tokens without padding. A target must be in every mask and in the completion."""
    ids, masks, warnings = _token_ids(prompt), [], Warnings()
    if completion is not None:
        ids = np.append(ids, _token_ids(completion))
        masks.append(np.arange(len(ids)) >= len(prompt))

    def per_token(name: str) -> NDArray[Any] | None:
        if not is_filled(values := fields.get(name)):
            return None
        if name == "labels" and not str(values).startswith("["):  # It is a classifier's label.
            warnings["labels that are not a list of token ids were not used"] = ""
            return None
        values = parse_field(name, values)
        is_numbers = isinstance(values, list) and all(isinstance(x, int | float) for x in values)
        if not is_numbers or len(values) != len(ids):
            raise BadRecord(f"its {name} must have a number for each of its {len(ids):,} tokens")
        return np.array(values)

    def mask(name: str) -> NDArray[np.bool_] | None:
        if (values := per_token(name)) is not None and not np.isin(values, (0, 1)).all():
            raise BadRecord(f"its {name} must hold only 0 and 1. Give each sequence its own record")
        return None if values is None else values == 1

    kept = mask("attention_mask")
    kept = np.ones(len(ids), bool) if kept is None else kept
    if not kept.any():
        raise BadRecord("it has no tokens")
    positions = per_token("position_ids")
    lengths = parse_field("seq_lengths", fields.get("seq_lengths"))
    restarts = positions is not None and (np.diff(positions[kept]) != 1).any()
    if restarts or (isinstance(lengths, list) and len(lengths) > 1):
        raise BadRecord("it packs several sequences. Give each its own record")
    masks += [own for name in TARGET_MASKS if (own := mask(name)) is not None]
    if (labels := per_token("labels")) is not None:
        masks.append(labels != NO_TARGET)
        if (labels != ids)[masks[-1] & kept].any():
            raise BadRecord(
                f"each of its labels must be the token in its place, or {NO_TARGET}. "
                + ignore_hint("labels")
            )
    return Tokens(ids[kept], np.logical_and.reduce(masks)[kept] if masks else None, warnings)


def _token_ids(given: Any) -> NDArray[np.int32]:
    if not isinstance(given, list) or not given:
        raise BadRecord(f"{reprlib.repr(given)} is not a text, messages or token ids")
    for token_id in given:
        if type(token_id) is not int or not 0 <= token_id < 2**31:
            raise BadRecord(f"{reprlib.repr(token_id)} is not a token id")
    return np.array(given, np.int32)
