"""Ends a prefix cache hit before the first wanted row, since a cached position is not computed.

There is one wrapper for each form of vLLM's lookup. `compat/versions.py` chooses among them.
"""

from typing import Any

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.request.spec import Spec


def limit_request(get_limit: Original, request: Any) -> int | None:
    """From 0.34, vLLM asks each request for the longest cache hit that it accepts."""
    return _limit(request, get_limit(request))


def limit_lookup(
    lookup: Original, manager: Any, request: Any, max_cache_hit_length: int | None = None
) -> Any:
    """In 0.33 the lookup takes the limit, which by default leaves out only the last token."""
    usual = request.num_tokens - 1 if max_cache_hit_length is None else max_cache_hit_length
    return lookup(manager, request, _limit(request, usual))


def shorten_request(lookup: Original, manager: Any, request: Any) -> Any:
    """Before 0.33 there is no limit, but the lookup leaves out the request's last token."""
    limit = _limit(request, None)
    if limit is not None and limit < request.num_tokens - 1:
        request = _ShortenedRequest(request, limit + 1)
    return lookup(manager, request)


def _limit(request: Any, stock_limit: int | None) -> int | None:
    spec = Spec.read(request.sampling_params)
    limits = (stock_limit, spec.first_prompt_position if spec else None)
    return min((limit for limit in limits if limit is not None), default=None)


class _ShortenedRequest:
    """A proxy for a request, which reports fewer tokens than it has."""

    def __init__(self, request: Any, num_tokens: int) -> None:
        self._request, self.num_tokens = request, num_tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)
