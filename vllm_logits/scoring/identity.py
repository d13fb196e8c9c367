"""Tells whether a back end still runs the same model.

An engine reports a checksum of its weights, `weights_id`, which is compared exactly. It covers the
weights as they lie in the workers' memory, so it is compared only if `weights_layout` is the same.

The logits for a fixed prompt are compared too. They reveal only large changes, but they need no
checksum, and they also depend on settings that are not weights, such as those of RoPE.
"""

from collections.abc import Iterable
from typing import Any

import torch

from vllm_logits.logits import Logits, dtype_name
from vllm_logits.request.options import View
from vllm_logits.scoring.plan import Prefill

# The facts that `observed` has collected about a model. A store's manifest keeps them.
Observed = dict[str, Any]

_PROMPT = [(7 * i * i + i) % 97 for i in range(48)]
# Rounding in a different batch may change the logits by this share of their spread, on average.
_TOLERANCE = {"float32": 0.005, "float16": 0.02}
_COARSEST_TOLERANCE = 0.05


class ModelChanged(RuntimeError):
    """The model is no longer the one that a job began with. Going on would mix their values."""


def probes(max_model_len: int) -> list[Prefill]:
    """Returns the requests whose results `observed` takes."""
    prompt = _PROMPT[: max_model_len - 1]
    requests = (prompt, View()), (prompt[:1], View(top_k=1)), (prompt[:1], View(hidden=True))
    return [Prefill(ids, view, [index]) for index, (ids, view) in enumerate(requests)]


def observed(results: Iterable[Logits | Exception], weights: dict[str, Any]) -> Observed:
    """Collects the facts. `weights` has the checksum, if the engine could give one."""
    rows, top, states = results
    if isinstance(rows, Exception):
        raise rows
    facts: Observed = {"vocab_size": rows.vocab_size, "dtype": None, "head_id": None}
    # The engine's `allowed_views` may forbid either of these two views.
    if isinstance(top, Logits):
        facts["dtype"] = dtype_name(top.top_logits.dtype)
    if isinstance(states, Logits):
        facts |= {"dtype": dtype_name(states.hidden.dtype), "head_id": states.head_id}
        facts["hidden_size"] = states.hidden.shape[1]
    facts |= {name: weights.get(name) for name in ("weights_id", "weights_layout")}
    return facts | {"logits": rows.target_logits[:-1].nan_to_num().tolist()}


def changed(how: str) -> ModelChanged:
    return ModelChanged(
        f"The server no longer runs the model that this job began with: {how}. Serve the same "
        "weights in the same dtype, and resume the job."
    )


def check_same(earlier: Observed, now: Observed) -> None:
    if how := difference(earlier, now):
        raise changed(how)


def difference(earlier: Observed, now: Observed) -> str | None:
    """Says in words how the model has changed, or returns None if it has not."""
    names = ["vocab_size", "dtype", "head_id"]
    # The manifest of an older store has neither a `weights_layout` nor a `weights_id`.
    if earlier.get("weights_layout") == now.get("weights_layout"):
        names.append("weights_id")
    for name in names:
        if None not in (earlier.get(name), now.get(name)) and earlier[name] != now[name]:
            return f"its {name} is {now[name]}, and was {earlier[name]}"
    old, new = torch.tensor(earlier["logits"]), torch.tensor(now["logits"])
    return difference_in_values(old, new, now["dtype"])


def difference_in_values(earlier: torch.Tensor, now: torch.Tensor, dtype: str | None) -> str | None:
    count = min(len(earlier), len(now))
    change = float((earlier[:count] - now[:count]).abs().mean())
    spread = max(1.0, float(earlier.std(correction=0)))
    if change > _TOLERANCE.get(dtype or "", _COARSEST_TOLERANCE) * spread:
        return f"its logits for the same prompt differ by {change:.3g} on average"
    return None
