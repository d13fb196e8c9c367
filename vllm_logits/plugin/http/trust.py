"""Decides whether to trust a caller with the views that disclose the model's weights."""

import ipaddress
from http import HTTPStatus

from starlette.requests import Request

from vllm_logits.plugin.serving.limits import Refused

# A proxy marks a request with one of these, or with a header that has "forwarded" in its name.
_PROXY_HEADERS = ("via", "x-real-ip", "x-client-ip", "true-client-ip", "cf-connecting-ip")


def is_trusted(request: Request) -> bool:
    """Returns whether the caller has the API key or, on a server without a key, is local.

    Refuses a missing or wrong key, since vLLM's own check by path prefix skips `/invocations`.
    """
    from vllm import envs
    from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

    if not (keys := list(filter(None, request.app.state.args.api_key or [envs.VLLM_API_KEY]))):
        return is_local(request)
    if not AuthenticationMiddleware(None, keys).verify_token(request.headers):
        message = "logits needs this server's API key. Send it as a bearer token."
        raise Refused(message, HTTPStatus.UNAUTHORIZED, "unauthorized")
    return True


def is_local(request: Request) -> bool:
    """Returns whether the request came straight over loopback or a Unix socket. The server's other
    addresses do not count, since some container runtimes make all callers seem to come from those.
    """
    if any("forwarded" in name or name in _PROXY_HEADERS for name in request.headers):
        return False
    if request.client is None:
        return bool(request.app.state.args.uds)
    try:
        address = ipaddress.ip_address(request.client.host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
