"""Refuses to go on with a store if its server now runs another model."""

from vllm_logits.client import identity
from vllm_logits.logits import Logits
from vllm_logits.store import StoreError


def check_same(earlier: identity.Observed, now: identity.Observed) -> None:
    _refuse_if(identity.difference(earlier, now))


def check_same_rows(stored: Logits, now: Logits, dtype: str | None) -> None:
    """For a store that has no record of the fixed prompt."""
    if stored.head_id != now.head_id:
        _refuse_if(f"its head_id is {now.head_id}, and was {stored.head_id}")
    for name in ("hidden", "target_logits"):
        if name in stored.arrays():
            old, new = (x.arrays()[name].float().nan_to_num().flatten() for x in (stored, now))
            _refuse_if(identity.difference_in_values(old, new, dtype))


def _refuse_if(difference: str | None) -> None:
    if difference is not None:
        raise StoreError(
            f"The server does not run the model that this store was begun with: {difference}. "
            "Serve the same weights in the same dtype, or use a new folder."
        )
