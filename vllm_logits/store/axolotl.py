"""The columns that Axolotl's distillation plugin reads, and a configuration to go with them."""

from pathlib import Path

import torch
import yaml

from vllm_logits import kernels
from vllm_logits.logits import NO_TARGET
from vllm_logits.store.dataset import Store
from vllm_logits.store.record import Record, StoreError

_NO_PROBABILITY = -1e9  # Axolotl pads with this value, since -inf would make its loss NaN.


def row_of(store: Store, record: Record, top_k: int | None) -> dict[str, torch.Tensor]:
    """Returns a record for Axolotl, which shifts `labels` itself but not the `target_` columns."""
    rows = record.logits
    stored_k = 0 if rows.top_ids is None else rows.top_ids.shape[1]
    if top_k and top_k > stored_k and rows.dense is not None:
        rows = kernels.reduce(rows.dense, rows.target_ids, top_k, rows.temperature)
    elif top_k and top_k > stored_k and rows.hidden is not None and store.head is not None:
        rows = store.head.view(rows, top_k=top_k)
    elif not stored_k or (top_k or 0) > stored_k:
        raise StoreError(
            f"The axolotl layout needs top-k logits, and this store has {stored_k} a row. Give "
            "--top-k: at most that many, or any number if the store has dense or hidden rows."
        )
    arrays, length = rows.arrays(), len(record.token_ids)
    ids, values = arrays["top_ids"][:, :top_k], arrays["top_logits"][:, :top_k].float()
    # The last position predicts no token of the text, so it gets no target.
    positions = record.logits.positions[record.logits.positions < length - 1]
    count, shape = len(positions), (length, ids.shape[1])
    row = {
        "input_ids": record.token_ids.int(),
        "attention_mask": torch.ones(length, dtype=torch.int8),
        "labels": torch.full((length,), NO_TARGET),
        "target_token_ids": torch.zeros(shape, dtype=torch.int32),
        "target_logprobs": torch.full(shape, _NO_PROBABILITY),
        "target_mask": torch.zeros(shape, dtype=torch.int8),
    }
    row["labels"][positions + 1] = arrays["target_ids"][:count]
    row["target_token_ids"][positions] = ids[:count].int()
    logprobs = (values[:count] / rows.temperature).log_softmax(1)
    row["target_logprobs"][positions] = logprobs.clamp(min=_NO_PROBABILITY)
    row["target_mask"][positions] = logprobs.isfinite().to(torch.int8)
    return row


def temperature_of(store: Store) -> float:
    return float(store.manifest["settings"]["view"].get("temperature", 1))


def configuration(store: Store, file: Path) -> str:
    """Returns YAML for `axolotl train`, for the store's export in `file`."""
    dataset = {"path": str(file.absolute()), "ds_type": "parquet", "type": None}
    sections = {
        "Name your student here. It must have the teacher's tokenizer.": {
            "base_model": store.manifest["settings"]["model"]
        },
        "Change these as you like.": {
            "output_dir": "distilled",
            "learning_rate": 2e-5,
            "gradient_accumulation_steps": 8,
            "kd_alpha": 0.9,
            "kd_ce_alpha": 0.1,
        },
        "The teacher's rows are at this temperature, and are normalised over their top k.": {
            "plugins": ["axolotl.integrations.kd.KDPlugin"],
            "datasets": [dataset],
            "kd_trainer": True,
            "kd_temperature": temperature_of(store),
            "kd_normalize_topk": True,
        },
        "This is the longest record's length. Axolotl would drop any longer record.": {
            "sequence_len": max(len(outline.token_ids) for outline in store.outlines()),
            "excess_length_strategy": "raise",
        },
        "These rule out padding. If a tokenizer pads on the left, Axolotl misplaces the rows.": {
            "micro_batch_size": 1,
            "pad_to_sequence_len": False,
            "sample_packing": False,
        },
    }
    return "\n".join(
        f"# {comment}\n{yaml.safe_dump(values, sort_keys=False)}"
        for comment, values in sections.items()
    )
