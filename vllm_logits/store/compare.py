"""How far the logits of one store are from those of another, over the same texts."""

import array
import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vllm_logits import transforms
from vllm_logits.logits import NO_TARGET, Logits
from vllm_logits.store.dataset import Store
from vllm_logits.store.shard import Record, StoreError

_CHUNK_LOGITS = 4 << 20
_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}


@dataclass
class Comparison:
    report: dict[str, Any]
    kl: "np.ndarray[Any, Any]"


def compare(a: Store, b: Store, num_worst: int = 10) -> Comparison:
    """KL(a || b) at every position that both have."""
    temperature = _check_comparable(a, b)
    kl, agreed, targets, losses = array.array("f"), 0, 0, [0.0, 0.0]
    worst: list[tuple[float, int, dict[str, Any]]] = []
    for number, (ours, theirs) in enumerate(zip(a, b, strict=True)):
        if not torch.equal(ours.token_ids, theirs.token_ids):
            raise StoreError(
                f"Record {number} has other tokens in the two stores (ids {ours.id!r} and "
                f"{theirs.id!r}). Dump the same input, with the same --truncate and --column."
            )
        for p, q in _chunks(a, ours, b, theirs):
            divergence = transforms.kl_lower_bound(p, q, temperature).clamp(min=0)
            divergence = divergence.nan_to_num(math.inf, math.inf)  # NaN logits are the worst
            best = [_best(rows) for rows in (p, q)]
            agreed += int((best[0] == best[1]).sum())
            if count := int((p.arrays()["target_ids"] != NO_TARGET).sum()):
                targets += count
                for i, rows in enumerate((p, q)):
                    losses[i] += count * math.log(transforms.perplexity(rows, None, temperature))
            for r in divergence.topk(min(num_worst, len(p))).indices.tolist():
                position = p.start + r
                place = {"id": ours.id, "position": position, "kl": float(divergence[r])}
                place["context_ids"] = ours.token_ids[max(0, position - 7) : position + 1].tolist()
                place |= {"best_a": int(best[0][r]), "best_b": int(best[1][r])}
                heapq.heappush(worst, (float(divergence[r]), -(len(kl) + r), place))
            worst = heapq.nlargest(num_worst, worst)[::-1]
            kl.frombytes(divergence.numpy().tobytes())
    if not kl:
        raise StoreError("The stores have no position in common.")

    values = np.frombuffer(kl, np.float32)
    marks = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf")
    first, second = (math.exp(loss / targets) if targets else math.nan for loss in losses)
    report = {
        "records": len(a),
        "positions": len(values),
        "temperature": temperature,
        "kl_is_exact": _is_whole(a) and _is_whole(b),
        "kl": {"mean": float(values.mean(dtype=np.float64))}
        | dict(zip(_PERCENTILES, marks.tolist(), strict=True)),
        "top1_agreement": agreed / len(values),
        "perplexity": {"a": first, "b": second, "ratio": second / first},
        "worst": [place for *_, place in reversed(worst)],
    }
    return Comparison(report, values)


def _check_comparable(a: Store, b: Store) -> float:
    """Returns the temperature to compare at: top-k rows are exact only at their own."""
    ours, theirs = (store.manifest["settings"] for store in (a, b))
    if ours["tokenizer"] != theirs["tokenizer"] or ours["vocab_size"] != theirs["vocab_size"]:
        raise StoreError(
            "The stores were made with different tokenizers or vocabulary sizes, so their token "
            "ids do not mean the same. Compare models that share a tokenizer."
        )
    if len(a) != len(b):
        raise StoreError(f"The stores have {len(a):,} and {len(b):,} records. Dump the same input.")
    temperatures = set()
    for store in (a, b):
        view = store.manifest["settings"]["view"]
        if not _is_whole(store):
            if not view.get("top_k"):
                raise StoreError(f"{store.path} has no dense, hidden or top-k rows to compare.")
            temperatures.add(view.get("temperature", 1.0))
    if len(temperatures) > 1:
        raise StoreError("The stores' top-k rows are for different temperatures. Dump with one.")
    return temperatures.pop() if temperatures else 1.0


def _is_whole(store: Store) -> bool:
    view = store.manifest["settings"]["view"]
    return bool(view.get("dense") or view.get("hidden"))


def _chunks(a: Store, ours: Record, b: Store, theirs: Record) -> Iterator[tuple[Logits, Logits]]:
    first = max(ours.logits.start, theirs.logits.start)
    stop = min(record.logits.start + len(record.logits) for record in (ours, theirs))
    size = max(1, _CHUNK_LOGITS // ours.logits.vocab_size)

    def piece(store: Store, rows: Logits, begin: int) -> Logits:
        rows = rows[begin - rows.start : min(begin + size, stop) - rows.start]
        return store.head.view(rows, dense=True) if rows.dense is None and store.head else rows

    for begin in range(first, stop, size):
        yield piece(a, ours.logits, begin), piece(b, theirs.logits, begin)


def _best(rows: Logits) -> torch.Tensor:
    return rows.arrays()["top_ids"][:, 0] if rows.dense is None else rows.dense.argmax(1)
