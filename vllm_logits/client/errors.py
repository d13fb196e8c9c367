"""The errors that a client raises, and the checks of a reply that lead to them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm_logits.protocol import nvext
from vllm_logits.protocol.errors import Code, code_in

NO_PLUGIN = (
    "The server's reply has no {field}. Install vllm-logits where the server runs, check that "
    "VLLM_PLUGINS does not leave it out, and restart the server."
)
NO_ROUTE = (
    "It lacks the route /v1/{path}. Install this release of vllm-logits where it runs, check that "
    "VLLM_PLUGINS does not leave it out, and let any proxy pass that route. For NVIDIA Dynamo, "
    'make the client with frontend="dynamo".'
)
DAMAGED = (
    "The reply cannot be decompressed ({cause}). Check any proxy on the way: its Content-Encoding "
    "does not match the body that it sends."
)


class ServerError(RuntimeError):
    """The server refused a request, could not be reached, or returned no logits.

    Attributes:
        status: The HTTP status, if there was one.
        code: A short name for the cause, if it is one that callers may want to handle.
        completed: For a list of prompts, the results that had arrived, by index. If only some
            prompts were refused, that is all the others.
    """

    def __init__(self, message: str, status: int | None = None, code: Code | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.completed: dict[int, Any] = {}


class BadRequest(ServerError, ValueError):
    """The server answered 400. This is also a `ValueError`, as the same mistake is on an `LLM`."""


def from_reply(status: int | None, reply: Any, sent: dict[str, Any] | None = None) -> ServerError:
    """Returns the error for a failed request, with advice where the cause is a common one.

    `reply` is the parsed body or stream chunk, or else its text. `sent` is the request's body.
    """
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    is_vllms = isinstance(error, dict) and "type" in error and error.get("code") == status
    is_unknown_model = is_vllms and error["type"] == "NotFoundError"
    if isinstance(error, dict):
        own_status, details = error.get("code"), error.get("details")
        status = status or (own_status if isinstance(own_status, int) else None)
        error = f"{error.get('message', error)}" + (f" {details}" if details else "")
        status = nvext.status_in(error) or status
    message = f"The server answered {status}: {str(error)[:2000]}"
    code = Code.UNKNOWN_MODEL if is_unknown_model else code_in(str(error))
    # These only add advice. Two of them have nothing to go by but another program's words.
    if status == 401:
        message += " Pass the server's key as api_key."
    elif "Unsupported parameter(s)" in message and "`logits`" in message:
        message += ' If this is NVIDIA Dynamo, make the client with frontend="dynamo".'
    elif "max_tokens must be at least 1, got 0" in message:
        # Only the plugin allows a `max_tokens` of 0.
        message += " " + NO_PLUGIN.format(field="logits")
    elif status in (502, 504):
        message += " Check that the server behind the proxy is up, and the proxy's own timeout."
    elif status in (400, 500) and not is_vllms and code is None:
        message += proxy_hint(sent)
    return (BadRequest if status == 400 else ServerError)(message, status, code)


def proxy_hint(sent: dict[str, Any] | None) -> str:
    """Returns advice if the request was for a binary reply, which a proxy may have failed on."""
    if not sent or sent.get("logits", {}).get("encoding") != "binary":
        return ""
    return (
        " If a proxy reads the server's replies as JSON, as those for prefill do, make the client "
        'with encoding="base64".'
    )


@contextlib.contextmanager
def decoding(hint: str = "") -> Iterator[None]:
    """Turns a failure to read a reply, such as a missing field, into a `ServerError`."""
    try:
        yield
    except ServerError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as cause:
        raise ServerError(
            f"The server's reply cannot be read ({cause!r}). Check that base_url is a vLLM server."
            + hint
        ) from cause


def require_list(reply: Any, name: str, count: int | None = None) -> list[Any]:
    """Returns the list `name` of a reply. If `count` is given, it must have that many entries."""
    entries = reply.get(name) if isinstance(reply, dict) else None
    if not isinstance(entries, list):
        raise ServerError(f"The reply has no {name}. Check that base_url is a vLLM.")
    if count not in (None, len(entries)):
        raise ServerError(
            f"The reply has {len(entries):,} {name}, and not {count:,}. Check that base_url is a "
            "vLLM, or a proxy that passes a list of prompts on whole."
        )
    return entries


def check_not_aborted(choice: dict[str, Any]) -> None:
    """Refuses an aborted choice, since it has only the rows that were computed until then."""
    if choice.get("finish_reason") == "abort":
        raise ServerError("The server aborted the request, as it does to pause. Try again.")
