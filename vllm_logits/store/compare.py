"""Measures how far the logits of one store are from those of another, over the same texts."""

import array
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_logits import kernels, transforms
from vllm_logits.head import Head
from vllm_logits.logits import NO_TARGET, Logits
from vllm_logits.store.dataset import Store
from vllm_logits.store.record import Record, StoreError

_CHUNK_LOGITS = 4 << 20
_NUM_WORST, _CONTEXT = 10, 8  # Each of the worst positions is shown with this many tokens up to it.
_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
# Neighbouring positions are not independent, so standard errors are over runs of them.
_RUN_POSITIONS = 1024
_RUN_SUMS = 6  # A run counts its positions, KL, top-1 agreements, targets, and each store's loss.


class Differences(NamedTuple):
    """The comparison at some positions of one record. Each is `[R]`; `a` and `b` are the stores."""

    position: torch.Tensor
    token_id: torch.Tensor
    kl: torch.Tensor
    logprob_a: torch.Tensor
    logprob_b: torch.Tensor
    best_a: torch.Tensor
    best_b: torch.Tensor
    nan_a: torch.Tensor
    nan_b: torch.Tensor


@dataclass
class Comparison:
    report: dict[str, Any]
    kl: "np.ndarray[Any, Any]"


def compare(
    a: Store, b: Store, watch: Callable[[Record, Differences], None] | None = None
) -> Comparison:
    """Computes KL(a || b) at every shared position. `watch` is given each chunk, in order."""
    temperature, totals = _check_comparable(a, b), _Totals()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    heads = [_head_of(store, device) for store in (a, b)]
    for number, (ours, theirs) in enumerate(zip(a, b, strict=True)):
        if not torch.equal(ours.token_ids, theirs.token_ids):
            raise StoreError(
                f"Record {number} has other tokens in the two stores (ids {ours.id!r} and "
                f"{theirs.id!r}). Dump the same input, with the same flags. If the models differ "
                "in their chat template or BOS token, give the input as input_ids."
            )
        positions = ours.logits.positions
        for run in positions[torch.isin(positions, theirs.logits.positions)].split(_RUN_POSITIONS):
            totals.begin_run()
            for p, q in _chunks([ours.logits, theirs.logits], heads, run):
                totals.add(ours, found := _differences(p, q, temperature))
                if watch is not None:
                    watch(ours, found)
    if not totals.kl:
        raise StoreError("The stores have no position in common.")
    summary = {
        "records": len(a),
        "positions": len(totals.kl),
        "temperature": temperature,
        "kl_is_exact": _has_all_logits(a) and _has_all_logits(b),
    }
    report = {"nan_rows": totals.nan_rows} | summary | totals.report()
    return Comparison(report, np.frombuffer(totals.kl, np.float32))


class _Totals:
    """Sums the chunks. It keeps no tensors, since many small ones would fragment the heap."""

    def __init__(self) -> None:
        self.kl, self.nan_rows = array.array("f"), {"a": 0, "b": 0}
        self._worst: dict[tuple[int, ...], tuple[float, int, dict[str, Any]]] = {}
        self._runs = array.array("d")

    def begin_run(self) -> None:
        self._runs.extend([0] * _RUN_SUMS)

    def add(self, record: Record, found: Differences) -> None:
        self.nan_rows["a"] += int(found.nan_a.sum())
        self.nan_rows["b"] += int(found.nan_b.sum())
        agreed = (found.best_a == found.best_b) & ~(found.nan_a | found.nan_b)
        has_target = found.token_id != NO_TARGET
        losses = (-x.where(has_target, 0) for x in (found.logprob_a, found.logprob_b))
        columns = (torch.ones_like(found.kl), found.kl, agreed, has_target, *losses)
        for i, column in enumerate(columns, -_RUN_SUMS):
            self._runs[i] += float(column.sum(dtype=torch.float64))
        self._note_worst(record, found)
        self.kl.frombytes(found.kl.numpy().tobytes())

    def report(self) -> dict[str, Any]:
        positions, kl, agreed, targets, *losses = np.frombuffer(self._runs).reshape(-1, _RUN_SUMS).T
        values = np.frombuffer(self.kl, np.float32)
        marks = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf")
        with np.errstate(all="ignore"):
            first, second = (np.exp(loss.sum() / targets.sum()) for loss in losses)
            ratio = second / first
            errors = {
                "kl_mean": _standard_error(kl, positions),
                "top1_agreement": _standard_error(agreed, positions),
                "perplexity_ratio": ratio * _standard_error(losses[1] - losses[0], targets),
            }
            perplexity = {"a": first, "b": second, "ratio": ratio}
        return {
            "kl": {"mean": float(kl.sum() / len(values))}
            | dict(zip(_PERCENTILES, marks.tolist(), strict=True)),
            "top1_agreement": float(agreed.sum() / len(values)),
            "perplexity": {name: float(value) for name, value in perplexity.items()},
            "standard_errors": {name: float(value) for name, value in errors.items()},
            "worst": [place for *_, place in sorted(self._worst.values(), reverse=True)],
        }

    def _note_worst(self, record: Record, found: Differences) -> None:
        """Keeps one position for each context, since many records may begin alike."""
        values, order = found.kl.sort(descending=True, stable=True)
        for kl, r in zip(values.tolist(), order.tolist(), strict=True):
            rank = kl, -(len(self.kl) + r)
            if len(self._worst) == _NUM_WORST and rank < min(self._worst.values())[:2]:
                return
            position = int(found.position[r])
            context = record.token_ids[max(0, position + 1 - _CONTEXT) : position + 1].tolist()
            place = {"id": record.id, "position": position, "kl": kl, "context_ids": context}
            place |= {"best_a": int(found.best_a[r]), "best_b": int(found.best_b[r])}
            entry, key = (*rank, place), tuple(context)
            self._worst[key] = max(entry, self._worst.get(key, entry))
            if len(self._worst) > _NUM_WORST:
                del self._worst[min(self._worst, key=self._worst.__getitem__)]


def _standard_error(sums: np.ndarray, counts: np.ndarray) -> float:
    """Returns the standard error of sums.sum() / counts.sum(), with each run as one sample."""
    if (runs := np.count_nonzero(counts)) < 2:
        return math.nan
    residuals = sums - counts * sums.sum() / counts.sum()
    return float(np.sqrt((residuals**2).sum() * runs / (runs - 1)) / counts.sum())


def _differences(p: Logits, q: Logits, temperature: float) -> Differences:
    """Compares two sets of rows. A NaN row counts as infinite KL, so a broken model ranks worst."""
    kl = transforms.kl_lower_bound(p, q, temperature).clamp(min=0).nan_to_num(math.inf, math.inf)
    logprob_a, best_a, nan_a = _predict(p, temperature)
    logprob_b, best_b, nan_b = _predict(q, temperature)
    columns = (p.positions, p.target_ids, kl, logprob_a, logprob_b, best_a, best_b, nan_a, nan_b)
    return Differences(*(column.cpu() for column in columns))


def _predict(rows: Logits, temperature: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the targets' log-probabilities, the best ids, and which rows have no softmax."""
    if rows.dense is not None:
        rows = kernels.reduce(rows.dense, rows.target_ids, 1, temperature)
    is_nan = ~(rows.logsumexp.isfinite() & (rows.top_logits < math.inf).all(1))
    return rows.target_logprobs.masked_fill(is_nan, math.nan), rows.top_ids[:, 0], is_nan


def _check_comparable(a: Store, b: Store) -> float:
    """Returns the temperature to compare at. Top-k rows are exact only at the one they store."""
    check_same_tokenizer(*(store.manifest["settings"]["tokenizer"] for store in (a, b)))
    if len(a) != len(b):
        raise StoreError(f"The stores have {len(a):,} and {len(b):,} records. Dump the same input.")
    temperatures = set()
    for store in (a, b):
        view = store.manifest["settings"]["view"]
        if not _has_all_logits(store):
            if not view.get("top_k") or store.manifest["settings"].get("sparse"):
                raise StoreError(f"{store.path} has no dense, hidden or top-k rows to compare.")
            temperatures.add(view.get("temperature", 1.0))
    if len(temperatures) > 1:
        raise StoreError("The stores' top-k rows are for different temperatures. Dump with one.")
    return temperatures.pop() if temperatures else 1.0


def check_same_tokenizer(ours: str, theirs: str) -> None:
    if ours != theirs:
        raise StoreError(
            "The two models have different tokenizers, so their token ids do not mean the same. "
            "Compare models that share a tokenizer."
        )


def _head_of(store: Store, device: torch.device | str) -> Head | None:
    has_hidden = store.manifest["settings"]["view"].get("hidden")
    return store.head.to(device) if has_hidden and store.head is not None else None


def _has_all_logits(store: Store) -> bool:
    view = store.manifest["settings"]["view"]
    return bool(view.get("dense") or view.get("hidden"))


def _chunks(
    pair: list[Logits], heads: list[Head | None], run: torch.Tensor
) -> Iterator[list[Logits]]:
    """Yields both results' rows at the positions in `run`. Hidden states become logits."""
    positions = [rows.positions for rows in pair]
    size = max(1, _CHUNK_LOGITS // pair[0].vocab_size)
    device = next((head.weight.device for head in heads if head is not None), None)
    for first in range(0, len(run), size):
        wanted, pieces = run[first : first + size], []
        for rows, own, head in zip(pair, positions, heads, strict=True):
            piece = rows[torch.searchsorted(own, wanted)].to(device)
            if piece.dense is None and head is not None:
                piece.dense = head(piece)
            pieces.append(piece)
        yield pieces
