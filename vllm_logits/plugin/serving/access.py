"""What a caller may have. Dense rows, hidden states and the head all disclose the model's weights.

A caller is trusted if it has the server's API key, or is on the server's machine. Any other gets
only narrow views, unless the operator has chosen `allowed_views`.
"""

import ipaddress
from http import HTTPStatus
from typing import Any

from starlette.requests import Request

from vllm_logits.checks import OptionError
from vllm_logits.plugin.serving.limits import Refused
from vllm_logits.request.options import View
from vllm_logits.request.settings import IDS_WITHOUT_DENSE, Settings, ids_in_a_row

SET_VIEWS = (
    "the views that anyone may have, as in --additional-config "
    """'{"logits": {"allowed_views": ["top_k", "gather", "dense", "hidden"]}}'"""
)
WAYS_OUT = f"Start the server with --api-key, or with {SET_VIEWS}."
# A proxy marks a request with one of these, or with a header that has "forwarded" in its name.
_PROXY_HEADERS = ("via", "x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip")


def is_trusted(request: Request) -> bool:
    """Refuses a wrong key. vLLM guards routes by their prefix, which leaves `/invocations` open."""
    from vllm import envs
    from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

    if not (keys := list(filter(None, request.app.state.args.api_key or [envs.VLLM_API_KEY]))):
        return is_local(request)
    if not AuthenticationMiddleware(None, keys).verify_token(request.headers):
        raise Refused(
            "logits needs this server's API key. Send it as a bearer token.",
            HTTPStatus.UNAUTHORIZED,
            "unauthorized",
        )
    return True


def is_local(request: Request) -> bool:
    """Only loopback and Unix sockets count. Some container runtimes make every caller seem to come
    from the server's own outer address.
    """
    if any("forwarded" in name or name in _PROXY_HEADERS for name in request.headers):
        return False
    if request.client is None:
        return bool(request.app.state.args.uds)
    try:
        address: Any = ipaddress.ip_address(request.client.host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def check_untrusted(view: View, settings: Settings, ways_out: str = WAYS_OUT) -> None:
    if settings.has_chosen_views:
        return
    whom = "a caller that has no API key and is not on the server's machine"
    for option in ("dense", "max_pool", "hidden"):
        if getattr(view, option):
            raise OptionError(option, f"would disclose the model to {whom}. {ways_out}")
    widths = ids_in_a_row(view)
    del widths["next_ids"]  # Each of those has a row of its own.
    if (total := sum(widths.values())) > IDS_WITHOUT_DENSE:
        raise OptionError(
            max(widths, key=widths.__getitem__),
            f"brings the view to {total:,} ids a row, and the limit is {IDS_WITHOUT_DENSE} for "
            f"{whom}. {ways_out}",
        )
