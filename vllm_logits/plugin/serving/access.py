"""Which views an untrusted caller may have. `http/trust.py` decides who is trusted.

The LM head can be worked out from dense rows or hidden states, and layers show more of the model.
So an untrusted caller gets only a few ids of each row, unless the operator has set `allowed_views`.
"""

from vllm_logits.arrays import WIDE_OPTIONS
from vllm_logits.checks import OptionError
from vllm_logits.request.options import View, needed_views
from vllm_logits.request.settings import IDS_WITHOUT_DENSE, Settings, ids_in_a_row

SET_VIEWS = (
    "the views that anyone may have, as in --additional-config "
    """'{"logits": {"allowed_views": ["top_k", "gather", "dense", "hidden", "layers"]}}'"""
)
_ADVICE = f"Start the server with --api-key, or with {SET_VIEWS}."


def check_untrusted(view: View, settings: Settings, advice: str = _ADVICE) -> None:
    """Refuses a view that would disclose the model. The error's message ends with `advice`."""
    if settings.has_chosen_views:
        return
    whom = "a caller that has no API key and is not on the server's machine"
    for option, name in needed_views(view).items():
        if name in WIDE_OPTIONS:
            raise OptionError(option, f"would disclose the model to {whom}. {advice}")
    widths = ids_in_a_row(view)
    del widths["next_ids"]  # Each of these ids gets a row of its own, and so widens no row.
    if (total := sum(widths.values())) > IDS_WITHOUT_DENSE:
        raise OptionError(
            max(widths, key=widths.__getitem__),
            f"brings the view to {total:,} ids a row, and the limit is {IDS_WITHOUT_DENSE} for "
            f"{whom}. {advice}",
        )
