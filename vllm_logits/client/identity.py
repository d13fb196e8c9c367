"""Tells whether a server still runs the same model.

A server reports a checksum of its weights, `weights_id`, which is compared exactly. It is of the
values as the workers hold them, so it counts only between servers with the same `weights_layout`.
The logits for a fixed prompt are compared too. They show only large changes, but need no checksum,
and also depend on what is no weight, such as the RoPE settings.
"""

import contextlib
from typing import Any

import torch

from vllm_logits.client import errors
from vllm_logits.client.blocking import Client
from vllm_logits.logits import dtype_name

Observed = dict[str, Any]

_PROMPT = [(7 * i * i + i) % 97 for i in range(48)]
# The mean change in a logit, over the logits' spread, that rounding in another batch may cause.
_TOLERANCE = {"float32": 0.005, "float16": 0.02}
_COARSEST_TOLERANCE = 0.05


def instance(client: Client) -> str | None:
    """Returns a name that is new at each start of the server."""
    return _describe(client).get("instance")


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
    weights = _describe(client, weights=True)
    facts |= {name: weights.get(name) for name in ("weights_id", "weights_layout")}
    return facts | {"logits": rows.target_logits[:-1].nan_to_num().tolist()}


def difference(earlier: Observed, now: Observed) -> str | None:
    """How the model has changed, in words."""
    names = ["vocab_size", "dtype", "head_id"]
    # A manifest that an earlier release wrote has neither a layout nor a weights_id.
    if earlier.get("weights_layout") == now["weights_layout"]:
        names.append("weights_id")
    for name in names:
        if None not in (earlier.get(name), now[name]) and earlier[name] != now[name]:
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


def _describe(client: Client, weights: bool = False) -> dict[str, Any]:
    """Returns nothing behind a proxy that does not pass our route."""
    try:
        return client._describe(weights=weights)
    except errors.ServerError as error:
        if not errors.lacks_route(error):
            raise
        return {}
