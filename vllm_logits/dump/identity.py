"""Tells whether a server still runs the model that a store was begun with.

A server reports only its model's name, so it is given a fixed prompt and its logits are compared.
"""

import contextlib
from typing import Any

import torch

from vllm_logits.client import Client
from vllm_logits.logits import Logits, dtype_name
from vllm_logits.store import StoreError

Observed = dict[str, Any]

_PROMPT = [(7 * i * i + i) % 97 for i in range(48)]
# The mean change in a logit, over the logits' spread, that rounding in another batch may cause.
_TOLERANCE = {"float32": 0.005, "float16": 0.02}
_COARSEST_TOLERANCE = 0.05


def observe(client: Client, max_model_len: int) -> Observed:
    prompt = _PROMPT[: max_model_len - 1]
    [rows] = client.score(prompt)
    facts: Observed = {"vocab_size": rows.vocab_size, "dtype": None, "head_id": None}
    # The server's allowed_views may forbid either.
    with contextlib.suppress(ValueError):
        facts["dtype"] = dtype_name(client.score(prompt[:1], top_k=1)[0].top_logits.dtype)
    with contextlib.suppress(ValueError):
        [states] = client.score(prompt[:1], hidden=True)
        facts |= {"dtype": dtype_name(states.hidden.dtype), "head_id": states.head_id}
    return facts | {"logits": rows.target_logits[:-1].nan_to_num().tolist()}


def check_same(earlier: Observed, now: Observed) -> None:
    for name in ("dtype", "head_id"):
        if None not in (earlier[name], now[name]) and earlier[name] != now[name]:
            raise _other_model(f"its {name} is {now[name]}, and was {earlier[name]}")
    _check_close(torch.tensor(earlier["logits"]), torch.tensor(now["logits"]), now["dtype"])


def check_same_rows(stored: Logits, now: Logits, dtype: str | None) -> None:
    """For a store that has no record of the fixed prompt."""
    if stored.head_id != now.head_id:
        raise _other_model(f"its head_id is {now.head_id}, and was {stored.head_id}")
    for name in ("hidden", "target_logits"):
        if name in stored.arrays():
            old, new = (x.arrays()[name].float().nan_to_num().flatten() for x in (stored, now))
            _check_close(old, new, dtype)


def _check_close(earlier: torch.Tensor, now: torch.Tensor, dtype: str | None) -> None:
    count = min(len(earlier), len(now))
    change = float((earlier[:count] - now[:count]).abs().mean())
    spread = max(1.0, float(earlier.std(correction=0)))
    if change > _TOLERANCE.get(dtype or "", _COARSEST_TOLERANCE) * spread:
        raise _other_model(f"its logits for the same prompt differ by {change:.3g} on average")


def _other_model(how: str) -> StoreError:
    return StoreError(
        f"The server does not run the model that this store was begun with: {how}. Serve the same "
        "weights in the same dtype, or use a new folder."
    )
